"""The one engine behind a signature, as a graph with the signature's own inputs and outputs."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from tftrt_py._proto.engine_pb2 import EngineRecord, TensorSpec
from tftrt_py.errors import InvalidModel, InvalidOption
from tftrt_py.graph import ops
from tftrt_py.graph.graphdef import find_value, read_graph
from tftrt_py.graph.ir import Node, Value, ancestors
from tftrt_py.options import Options
from tftrt_py.rewrite.grouping import counts
from tftrt_py.runtime.graphs import backend_graph, store_graph
from tftrt_py.runtime.pack import Blobs, BlobSet, digest_of
from tftrt_py.tf.graphdef_model import graph_signature
from tftrt_py.tf.meta_graph import choose_signatures, read_signatures
from tftrt_py.tools.stored import StoredModel

VALID = "tftrt_valid"


@dataclass
class Wiring:
    signature: str
    record: EngineRecord
    inputs: list[str]  # The signature's name for each input of the engine.
    outputs: Mapping[str, int]  # Each output of the signature, with the engine's output that it is.


def find_wiring(model: StoredModel, signature_name: str | None) -> Wiring:
    """Raises unless one engine does all of the signature's work."""
    graph = read_graph(model.graph_def)
    signatures = read_signatures(model.meta, graph) if model.meta else [graph_signature(graph, Options())[0]]
    if not signatures:
        raise InvalidModel(f"{model.path} has no signature to serve. Save it with `signatures=`.")
    signature = choose_signatures(signatures, [signature_name] if signature_name else [])[0]
    fed = {find_value(graph, spec.tensor): key for key, spec in signature.inputs.items()}
    results = {key: _source(find_value(graph, tensor), fed) for key, tensor in signature.outputs.items()}
    needed = ancestors((find_value(graph, tensor).producer for tensor in signature.outputs.values()), fed)
    engines = [node for node in needed if node.op == ops.ENGINE]

    def refusal(why: str) -> InvalidOption:
        return InvalidOption(
            f"Triton needs a fully converted model, but {why}. See `tftrt plan` on the "
            "original, convert with --minimum_segment_size=1 --require_full_conversion, or export a bundle."
        )

    if others := [node for node in needed if counts(node) and node not in engines and not _is_choice(node)]:
        raise refusal(f"{others[0].name!r} ({others[0].op}) runs in TensorFlow")
    if len(engines) != 1:
        raise refusal(f"there are {len(engines)} engines")
    sources = [_source(value, fed) for value in engines[0].inputs]
    for source in sources:
        if source not in fed:
            raise refusal(f"the engine reads {source.name!r}, which is not an input")
    for key, result in results.items():
        if not _is_choice(result.producer):
            raise refusal(f"the output {key!r} does not come from the engine")
    # A GraphDef's "y:0" is plain "y", as its inputs are.
    outputs = {key.removesuffix(":0"): result.index for key, result in results.items()}
    return Wiring(signature.name, model.records[engines[0].attr("key")], [fed[s] for s in sources], outputs)


def _is_choice(node: Node) -> bool:
    """The If that picks the engine's results or the fallback's."""
    return node.op in ops.IFS and node.inputs[0].producer.op == ops.ENGINE


def _source(value: Value, fed: Container[Value]) -> Value:
    while value not in fed and value.producer.op in ops.PASS_THROUGH and value.producer.inputs:
        value = value.producer.inputs[value.index]
    return value


def served_engine(wiring: Wiring, blobs: Blobs, batched: bool) -> tuple[EngineRecord, Blobs]:
    """Triton takes no scalars, so each has one element here, and the validity flag one for each example.

    The graph is the one that TensorRT is given, so its precision needs no recipe any more.
    """
    old = wiring.record
    names = [*wiring.inputs, *wiring.outputs, VALID]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InvalidModel(f"Two tensors of {wiring.signature!r} are named {repeated[0]!r}. Rename one.")
    model = backend_graph(old, blobs, "tensorrt")
    graph = model.graph
    made = (value for node in graph.all_nodes() for value in node.outputs)
    for value in [*graph.inputs, *graph.initializers.values(), *made]:
        if value.name in names:
            value.name = f"tftrt_inner/{value.name}"
    record = EngineRecord(
        format_version=old.format_version, name=old.name, build=old.build, precision={"precision": "fp32"}
    )

    def add(op: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        node = ir.node(op, inputs, attributes)  # type: ignore[arg-type]
        node.outputs[0].name = node.name = f"tftrt_edge/{len(graph)}"
        graph.append(node)
        return node.outputs[0]

    def declare(value: ir.Value, name: str, like: ir.Value, dtype: str, shape: list[int]) -> TensorSpec:
        value.name, value.type = name, like.type
        value.shape = ir.Shape([None if size < 0 else size for size in shape])
        return TensorSpec(name=name, dtype=dtype, shape=shape, source=name)

    for index, (name, spec) in enumerate(zip(wiring.inputs, old.inputs, strict=True)):
        value = graph.inputs[index]
        if not spec.shape:
            graph.inputs[index] = ir.Value()
            ir.convenience.replace_all_uses_with(value, add("Squeeze", graph.inputs[index]))
        record.inputs.append(declare(graph.inputs[index], name, value, spec.dtype, list(spec.shape) or [1]))

    results, outputs = list(graph.outputs), []
    for name, index in wiring.outputs.items():
        spec, result = old.outputs[index], results[index]
        outputs.append(
            add("Identity", result) if spec.shape else add("Unsqueeze", result, add("Constant", value_ints=[0]))
        )
        record.outputs.append(declare(outputs[-1], name, result, spec.dtype, list(spec.shape) or [1]))
    if old.has_validity_flag:
        shape = add("Constant", value_ints=[1])
        if batched:
            shape = add("Concat", add("Shape", graph.inputs[0], end=1), shape, axis=0)
        outputs.append(add("Expand", results[-1], shape))
        record.outputs.append(declare(outputs[-1], VALID, results[-1], "bool", [-1, 1] if batched else [1]))
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    graph.sort()

    serialized, weights = store_graph(model)
    record.onnx_digest = digest_of(serialized)
    return record, BlobSet({record.onnx_digest: serialized}, weights)
