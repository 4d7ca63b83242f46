"""The functions that the package exports."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorflow.core.framework.graph_pb2 import GraphDef

from tftrt_py.conversion.engines import BlobStore, rewrite
from tftrt_py.conversion.report import Report
from tftrt_py.conversion.steps import Conversion, Progress
from tftrt_py.errors import InvalidModel
from tftrt_py.graph.graphdef import collector_paused
from tftrt_py.options import Options
from tftrt_py.passes.pipeline import tidy
from tftrt_py.runtime.build import warm_builder
from tftrt_py.tf.engine_op import register
from tftrt_py.tf.files import absolute, locate, read_graph_def, read_saved_model
from tftrt_py.tf.graphdef_model import GraphDefModel
from tftrt_py.tf.known_ops import load_op_libraries
from tftrt_py.tf.meta_graph import require_one_converted_meta_graph
from tftrt_py.tf.model import Model
from tftrt_py.tf.output import check_destination, staged
from tftrt_py.tf.saved_model import SavedModel

PathLike = str | os.PathLike[str]
Names = str | Iterable[str] | None


def silent(doing: str) -> None:
    pass


def open_model(source: PathLike | GraphDef, options: Options, freezes: bool = True) -> Model:
    register()
    load_op_libraries(options.op_library)
    if isinstance(source, GraphDef):
        return GraphDefModel(GraphDef.FromString(source.SerializeToString()), options)
    path = locate(absolute(source))
    return SavedModel(path, options, freezes) if path.is_dir() else GraphDefModel(read_graph_def(path), options)


@contextlib.contextmanager
def converting(
    source: PathLike | GraphDef,
    options: Options,
    samples: Any = None,
    progress: Progress | None = None,
    shape_samples: Any = None,
) -> Iterator[Conversion]:
    """Yields a conversion that has yet to run. Its scratch files last as long as the block."""
    progress = progress or silent
    with tempfile.TemporaryDirectory(prefix="tftrt-") as scratch, collector_paused():
        progress("Reading the model")
        yield Conversion(open_model(source, options), options, samples, Path(scratch), progress, shape_samples)


def convert(
    input: PathLike,
    output: PathLike,
    inputs: Names = None,
    outputs: Names = None,
    tags: Names = None,
    signatures: Names = None,
    samples: Any = None,
    shapes: Mapping[str, Sequence[Sequence[int]]] | None = None,
    precision: str = "fp32",
    minimum_segment_size: int | None = None,
    exclude_nodes: Names = (),
    exclude_ops: Names = (),
    backend: str = "auto",
    *,
    shape_samples: Any = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **more_options: Any,
) -> Report:
    """Writes a copy of a SavedModel or GraphDef whose heavy parts are in engines. See docs/reference.md."""
    options = Options.of(
        inputs=inputs,
        outputs=outputs,
        tags=tags,
        signatures=signatures,
        shapes=shapes,
        precision=precision,
        minimum_segment_size=minimum_segment_size,
        exclude_nodes=exclude_nodes,
        exclude_ops=exclude_ops,
        backend=backend,
        **more_options,
    )
    source, target = locate(absolute(input)), absolute(output)
    check_destination(target, source, overwrite)
    if options.backend != "cpu":
        warm_builder()
    with converting(source, options, samples, progress, shape_samples) as conversion:
        rewritten = conversion.convert()
        with conversion.step("writing", "Writing the model"), staged(target, source, overwrite) as draft:
            conversion.model.write(draft, rewritten)
        return conversion.report


def convert_graph_def(graph_def: GraphDef, samples: Any = None, **options: Any) -> tuple[GraphDef, Report]:
    """Converts a GraphDef in memory, with the options of `convert`."""
    with converting(graph_def, Options.of(**options), samples) as conversion:
        assert isinstance(conversion.model, GraphDefModel)
        return conversion.model.to_graph_def(conversion.convert()), conversion.report


def plan(input: PathLike | GraphDef, samples: Any = None, progress: Progress | None = None, **options: Any) -> Report:
    """A dry run of `convert`: what would go into engines, and why the rest would not."""
    with converting(input, Options.of(**options), samples, progress) as conversion:
        conversion.plan()
        conversion.require_full_conversion()
        return conversion.report


def restore(
    input: PathLike,
    output: PathLike,
    *,
    tags: Names = None,
    op_library: Names = None,
    overwrite: bool = False,
) -> None:
    """Turns a model converted by tftrt, or by the old TF-TRT, into one that stock TensorFlow loads."""
    source, target = locate(absolute(input)), absolute(output)
    check_destination(target, source, overwrite)
    if tags is None and source.is_dir():
        require_one_converted_meta_graph(read_saved_model(source))
    with collector_paused():
        model = open_model(source, Options.of(tags=tags, op_library=op_library), freezes=False)
        if not model.had_engines:
            raise InvalidModel(f"{source} has no engines, so stock TensorFlow loads it as it is.")
        for entry in model.entries:
            tidy(entry.graph)
        with staged(target, source, overwrite) as draft:
            model.write(draft, rewrite(model.entries, [], BlobStore(draft.parent)))
