"""Runs samples through a model before anything is written, to learn shapes and to check the engines."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import re
import uuid
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from tftrt_py.conversion.engines import BlobStore, externalize_all, set_keys
from tftrt_py.conversion.samples import Sample
from tftrt_py.errors import InvalidOption, TftrtError
from tftrt_py.graph import ops
from tftrt_py.graph.attrs import type_attr, types_attr
from tftrt_py.graph.ir import Graph, with_inner_nodes
from tftrt_py.rewrite.views import SeenShapes, lacks_rank
from tftrt_py.runtime.engine import Allocate
from tftrt_py.tf import registry
from tftrt_py.tf.model import Model, Program, Rewritten
from tftrt_py.tf.python_op import release_deleted_kernels

Outputs = dict[str, np.ndarray]

MAX_CHECKED_SAMPLES = 16


class CannotRun(TftrtError):
    """This machine lacks a kernel, a device or a file that the model needs, so samples cannot be tried."""


def spread(samples: Sequence[Sample], limit: int = MAX_CHECKED_SAMPLES) -> list[Sample]:
    """At most `limit` samples for each signature, with distinct shapes first, in the order given."""
    ranked: dict[str, list[tuple[int, int]]] = {}
    repeats: dict[str, int] = {}
    for index, sample in enumerate(samples):
        key = repr((sample.signature.name, sample.shapes))
        repeats[key] = repeats.get(key, 0) + 1
        ranked.setdefault(sample.signature.name, []).append((repeats[key], index))
    return [samples[index] for index in sorted(i for found in ranked.values() for _, i in sorted(found)[:limit])]


def gist(error: Exception) -> str:
    """The line of TensorFlow's message that says what went wrong."""
    lines = [
        line.strip() for line in str(getattr(error, "message", error)).split("Original stack trace")[0].splitlines()
    ]
    lines = [
        line for line in lines if line and not re.match(r"File |Detected at|Graph execution|Node: |\[\[|<stack", line)
    ]
    return lines[-1][:400] if lines else type(error).__name__


def run_samples(
    program: Program, samples: Sequence[Sample], before_each: Callable[[], None] = lambda: None
) -> Iterator[Outputs]:
    with contextlib.ExitStack() as stack:
        try:
            call = stack.enter_context(program.running())
        except (tf.errors.OpError, ValueError) as error:
            raise CannotRun(f"TensorFlow cannot start the model here: {gist(error)}") from error
        for sample in samples:
            before_each()
            try:
                yield call(sample.signature, sample.feed)
            except (tf.errors.OpError, ValueError) as error:
                why = gist(error)
                lacks_support = re.search("OpKernel|only support|not implemented", str(error))
                if isinstance(error, tf.errors.InvalidArgumentError | ValueError) and not lacks_support:
                    raise InvalidOption(f"The model rejects sample {sample.number}: {why}") from error
                raise CannotRun(f"TensorFlow cannot run the model here: {why}") from error


def release_memory() -> None:
    """Frees closed sessions, which are cyclic, and hands back to the system what they held."""
    gc.collect(1)
    release_deleted_kernels()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class _ShapeTap:
    def __init__(self, report: Callable[[tuple[int, ...]], None]) -> None:
        self._report = report

    def run(self, inputs: list[np.ndarray], allocate: Allocate | None = None) -> list[np.ndarray]:
        self._report(tuple(inputs[0].tolist()))
        return []


def observe_shapes(model: Model, view: Graph, samples: Sequence[Sample], store: BlobStore, seen: SeenShapes) -> bool:
    """Runs the samples with a tap on each tensor that lacks a rank in this view of the top-level graph."""
    entry = model.entries[0]
    needed = entry.audiences(view)
    outputs = (value for node in with_inner_nodes(needed) for value in node.outputs)
    wanted = {value for value in outputs if lacks_rank(value) and value.dtype != "string"}
    if not wanted:
        return False
    graph = entry.graph.copy()
    tapped = [
        (inner, value)
        for viewed, inner in zip(view.walk(), graph.walk(), strict=True)
        for twin, node in zip(viewed, inner, strict=True)
        for value in node.outputs
        if twin.outputs[value.index] in wanted and node.op not in ops.NEXT_ITERATIONS
    ]
    taps: dict[str, registry.Runner] = {}
    for inner, value in tapped:
        key = uuid.uuid4().hex
        taps[key] = _ShapeTap(functools.partial(seen.add, inner, value))
        consumers = [node for node in value.consumers if node is not inner.sink and node.op not in ops.MERGES]
        shape = inner.add(
            "tftrt/shape", "Shape", [value], {"T": type_attr(value.dtype), "out_type": type_attr("int64")}
        )
        attrs = {
            "Tin": types_attr(["int64"]),
            "Tout": types_attr([]),
            "key": AttrValue(s=key.encode()),
            "engine_name": AttrValue(s=b"tap"),
        }
        tap = inner.add("tftrt/tap", ops.ENGINE, shape.outputs, attrs)
        for consumer in consumers:
            consumer.run_after([tap])
    externalize_all(entry, graph, store.add_weight)
    with registry.on_trial(taps, store.blobs):
        for _ in run_samples(model.program(graph), spread(samples, 1)):
            pass
    return True


def run_converted(
    model: Model,
    rewritten: Rewritten,
    runners: Sequence[registry.Runner],
    samples: Sequence[Sample],
    before_each: Callable[[], None] = lambda: None,
) -> Iterator[Outputs]:
    """Runs the rewritten model with one of `runners` in the place of each engine."""
    keys = [uuid.uuid4().hex for _ in runners]
    set_keys(rewritten, keys)
    assert rewritten.graphs[0] is not None
    with registry.on_trial(dict(zip(keys, runners, strict=True)), rewritten.blobs):
        yield from run_samples(model.program(rewritten.graphs[0]), samples, before_each)
