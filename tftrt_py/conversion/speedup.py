"""Times an engine against its TensorFlow ops on this machine, both called through TensorFlow."""

from __future__ import annotations

import statistics
import time
import uuid

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef

from tftrt_py.conversion.engines import BlobStore, Draft
from tftrt_py.graph import ops
from tftrt_py.graph.attrs import type_attr
from tftrt_py.graph.ir import Graph, Node
from tftrt_py.graph.library import Library
from tftrt_py.passes.simplify import prune
from tftrt_py.rewrite.replace import externalize_weights, is_weight, replace_segment
from tftrt_py.runtime.engine import Engine
from tftrt_py.tf import registry
from tftrt_py.tf.model import Input, Program, Signature

_WARM_UP_ROUNDS = 3
_MIN_ROUNDS, _MAX_ROUNDS = 5, 200
_SECONDS = 1.0
# Larger weights would not fit in a GraphDef together.
_MAX_CONSTANT_BYTES = 16 << 20


def _standalone(segment: Graph) -> tuple[Graph, list[Node], Signature]:
    graph = Graph()
    values = {}
    for argument in segment.inputs:
        [values[argument]] = graph.add("input", "Placeholder", attrs={"dtype": type_attr(argument.dtype)}).outputs
    graph.inputs = list(values.values())
    twins = graph.add_copies((node for node in segment if node.op != ops.ARGUMENT), values)
    for result in segment.outputs:
        output = graph.add_identity("output", values[result])
        graph.add_output(output, output.name)
    inputs = {value.name: Input(value.name, value.dtype, None) for value in graph.inputs}
    signature = Signature("segment", inputs, {name: name for name in graph.output_names})
    return graph, [node for node in twins.values() if node.op != "Const"], signature


def measure_speedup(draft: Draft, store: BlobStore) -> float:
    """On the first call that the samples caused."""
    native, _, signature = _standalone(draft.segment.graph)
    large = [node for node in native if is_weight(node, _MAX_CONSTANT_BYTES)]
    externalize_weights(native, large, store.add_weight)
    converted, nodes, _ = _standalone(draft.segment.graph)
    key = uuid.uuid4().hex
    replace_segment(converted, nodes, draft.record.name, store.add_weight).set_attr("key", AttrValue(s=key.encode()))
    prune(converted)
    programs = [Program(Library(GraphDef()).write_graph(graph)) for graph in (native, converted)]
    feed = dict(zip(signature.inputs, draft.seen_inputs[0], strict=True))

    with (
        registry.on_trial({key: Engine(draft.record, store.blobs, registry.host())}, store.blobs),
        programs[0].running(for_checking=False) as run_native,
        programs[1].running(for_checking=False) as run_converted,
    ):
        times: list[list[float]] = [[], []]
        for rounds in range(_WARM_UP_ROUNDS + _MAX_ROUNDS):
            if rounds >= _WARM_UP_ROUNDS + _MIN_ROUNDS and sum(times[0][_WARM_UP_ROUNDS:]) > _SECONDS:
                break
            for run, taken in zip((run_native, run_converted), times, strict=True):
                started = time.perf_counter()
                run(signature, feed)
                taken.append(time.perf_counter() - started)
    before, after = (statistics.median(taken[_WARM_UP_ROUNDS:]) for taken in times)
    return before / after
