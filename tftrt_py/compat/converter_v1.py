"""TrtGraphConverter and create_inference_graph, for TensorFlow 1 scripts."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

from tftrt_py import api
from tftrt_py.api import PathLike
from tftrt_py.compat.converter_v2 import Recording, may_replace
from tftrt_py.compat.parameters import (
    DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES,
    TrtPrecisionMode,
    show_detailed_report,
    to_options,
)
from tftrt_py.conversion.report import Report
from tftrt_py.errors import InvalidOption
from tftrt_py.graph import ops
from tftrt_py.options import Options, name_list
from tftrt_py.tf.files import absolute
from tftrt_py.tf.saved_model import SavedModel

_log = logging.getLogger("tftrt")


def _names(nodes: Iterable[Any] | None) -> list[str]:
    """Scripts pass names, tensors and operations."""
    return list(name_list(nodes if isinstance(nodes, str) else [getattr(node, "name", node) for node in nodes or ()]))


class TrtGraphConverter:
    """Converts a GraphDef or a SavedModel. docs/migration.md says what each parameter does now."""

    def __init__(
        self,
        input_saved_model_dir: PathLike | None = None,
        input_saved_model_tags: Iterable[str] | None = None,
        input_saved_model_signature_key: str | None = None,
        input_graph_def: GraphDef | None = None,
        nodes_denylist: Iterable[Any] | None = None,
        max_batch_size: int | None = 1,
        max_workspace_size_bytes: int = DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES,
        precision_mode: str = TrtPrecisionMode.FP32,
        minimum_segment_size: int = 3,
        is_dynamic_op: bool = False,
        maximum_cached_engines: int = 1,
        use_calibration: bool = True,
    ) -> None:
        if (input_graph_def is None) == (input_saved_model_dir is None):
            raise InvalidOption("Give exactly one of input_graph_def and input_saved_model_dir.")
        self._graph_def, self._folder = input_graph_def, input_saved_model_dir
        self._which: dict[str, Any] = {
            "tags": input_saved_model_tags,
            "signatures": [input_saved_model_signature_key or "serving_default"],
        }
        self._denylist = _names(nodes_denylist)
        self._options = to_options(
            {
                # A dynamic op took any batch size.
                "max_batch_size": None if is_dynamic_op else max_batch_size,
                "max_workspace_size_bytes": max_workspace_size_bytes,
                "precision_mode": precision_mode,
                "minimum_segment_size": minimum_segment_size,
                "maximum_cached_engines": maximum_cached_engines,
            }
        )
        self._awaits_calibration = use_calibration and Options.of(**self._options).precision == "int8"
        self._calibration = Recording()
        self._is_converted = False
        self.report = Report()

    def _convert(self, fetches: Iterable[str] = (), **overrides: Any) -> GraphDef:
        graph_def, outputs, inputs = self._graph_def, [*self._denylist, *fetches], []
        if graph_def is None:
            assert self._folder is not None
            model = api.open_model(self._folder, Options.of(**self._which))
            if not isinstance(model, SavedModel):
                raise InvalidOption(f"{self._folder} is not a SavedModel. Pass a GraphDef as input_graph_def.")
            [signature] = model.signatures
            graph_def = model.frozen_graph_def()
            if any(node.op in ops.VARIABLES or "Table" in node.op for node in graph_def.node):
                _log.warning("The returned GraphDef has tables or variables that nothing fills. Use save() instead.")
            inputs, outputs = (
                [spec.tensor for spec in signature.inputs.values()],
                [*signature.outputs.values(), *outputs],
            )
        options = self._options | {"inputs": inputs, "outputs": outputs, "exclude_nodes": self._denylist} | overrides
        converted, self.report = api.convert_graph_def(graph_def, self._calibration or None, **options)
        show_detailed_report(self.report)
        self._is_converted = True
        return converted

    def convert(self) -> GraphDef:
        """For INT8 with calibration, the result is in fp32 until `calibrate` is called."""
        return self._convert(precision="fp32", backend="cpu") if self._awaits_calibration else self._convert()

    def calibrate(
        self,
        fetch_names: Iterable[str],
        num_runs: int,
        feed_dict_fn: Callable[[], Mapping[str, Any]] | None = None,
        input_map_fn: Callable[[], Mapping[str, Any]] | None = None,
    ) -> GraphDef:
        if not self._is_converted or not self._awaits_calibration:
            raise RuntimeError("Call calibrate() once, after convert(), with precision_mode INT8 and use_calibration.")
        if feed_dict_fn is not None and input_map_fn is None:
            self._calibration = Recording(feed_dict_fn() for _ in range(num_runs))
        elif input_map_fn is not None and feed_dict_fn is None:
            self._calibration = Recording(_evaluated(input_map_fn, num_runs))
        else:
            raise InvalidOption("Give exactly one of feed_dict_fn and input_map_fn.")
        converted = self._convert(_names(fetch_names))
        self._awaits_calibration = False
        return converted

    def save(self, output_saved_model_dir: PathLike) -> None:
        if self._folder is None:
            raise InvalidOption("Only a SavedModel can be saved as one. Write the GraphDef that convert() returns.")
        if not self._is_converted or self._awaits_calibration:
            raise RuntimeError("Call convert(), and for INT8 calibrate(), before save().")
        target = absolute(output_saved_model_dir)
        options: dict[str, Any] = (
            self._options | self._which | {"exclude_nodes": self._denylist, "outputs": self._denylist}
        )
        self.report = api.convert(
            self._folder, target, samples=self._calibration or None, overwrite=may_replace(target), **options
        )


def _evaluated(input_map_fn: Callable[[], Mapping[str, Any]], runs: int) -> Iterator[Any]:
    with tf.Graph().as_default() as graph:
        tensors = dict(input_map_fn())
    session = tf.compat.v1.Session(graph=graph)
    try:
        for _ in range(runs):
            yield session.run(tensors)
    finally:
        session.close()


def create_inference_graph(
    input_graph_def: GraphDef | None,
    outputs: Iterable[Any] | None,
    max_batch_size: int = 1,
    max_workspace_size_bytes: int = DEFAULT_TRT_MAX_WORKSPACE_SIZE_BYTES,
    precision_mode: str = TrtPrecisionMode.FP32,
    minimum_segment_size: int = 3,
    is_dynamic_op: bool = False,
    maximum_cached_engines: int = 1,
    input_saved_model_dir: PathLike | None = None,
    input_saved_model_tags: Iterable[str] | None = None,
    input_saved_model_signature_key: str | None = None,
    output_saved_model_dir: PathLike | None = None,
) -> GraphDef:
    """As in TF-TRT, it does not calibrate: INT8 needs fake-quant ops, or else `TrtGraphConverter.calibrate`."""
    converter = TrtGraphConverter(
        input_saved_model_dir,
        input_saved_model_tags,
        input_saved_model_signature_key,
        input_graph_def,
        outputs,
        max_batch_size,
        max_workspace_size_bytes,
        precision_mode,
        minimum_segment_size,
        is_dynamic_op,
        maximum_cached_engines,
        use_calibration=False,
    )
    converted = converter.convert()
    if output_saved_model_dir is not None:
        converter.save(output_saved_model_dir)
    return converted
