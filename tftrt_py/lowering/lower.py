"""Lowers a node or a segment. Asking whether a node converts is lowering it into a scratch builder."""

from __future__ import annotations

import re
from collections.abc import Sequence

import onnx_ir as ir

from tftrt_py.errors import Unsupported
from tftrt_py.graph import ops
from tftrt_py.graph.ir import Graph, Node, Value
from tftrt_py.graph.types import Shape
from tftrt_py.lowering.builder import (
    OPSET,
    VALIDITY_OUTPUT,
    Builder,
    Complex,
    Flavour,
    Lowered,
    describe,
    stored_dtype,
)
from tftrt_py.lowering.optimize import optimize
from tftrt_py.lowering.registry import MAX_RANK, RULES, TENSORS
from tftrt_py.lowering.tensor_list import stand_in

# Ops whose names start so can make an empty tensor from one that is not. An engine's inputs never are.
_MAY_EMPTY = re.compile(
    "Slice|StridedSlice|SplitV|Range|Fill|Tile|BroadcastTo|Where|OneHot|TopK|ScatterNd|DynamicPartition"
    "|.*Bincount|BatchToSpace|(Stateless)?(If|Case|While)|NonMaxSuppression|TensorList|UnsortedSegment"
)


def why_not_boundary(value: Value) -> str | None:
    """Why the tensor cannot be an input or output of an engine."""
    if value.dtype == "variant":
        return "its TensorList is shared with a node that stays in TensorFlow"
    if value.dtype in ("int16", "uint16"):
        return f"TensorRT has no {value.dtype} inputs or outputs"
    return _why_not_tensor(value.dtype, value.shape)


def _why_not_tensor(dtype: str, shape: Shape) -> str | None:
    if dtype not in TENSORS:
        return f"TensorRT has no {dtype} tensors"
    if shape is None:
        return "the rank of a tensor is unknown (samples would supply it)"
    if len(shape) > MAX_RANK:
        return f"TensorRT takes at most {MAX_RANK} dimensions"
    return None


def check_tensors(values: Sequence[Value], takes_complex: bool = False) -> None:
    for value in values:
        dtype = "float32" if takes_complex and value.dtype == "complex64" else value.dtype
        # A constant may only be read by the rule, and a variant is the rule's own business.
        if dtype != "variant" and (reason := _why_not_tensor(dtype, value.shape)):
            raise Unsupported(reason)


def lower_node(b: Builder, node: Node, in_body: bool = False) -> None:
    """Emits the node and binds its outputs, or raises Unsupported.

    What a body emits is named after the node of the segment that holds the body.
    """
    _load_rules()
    used = [value for value in node.outputs if value.uses]
    if node.outputs and all(value.is_constant for value in node.outputs) and not node.has_side_effects:
        check_tensors([value for value in node.inputs if not value.is_constant] + used)
        return
    rule = RULES.get(node.op)
    if rule is None:
        raise Unsupported("no lowering rule for this op")
    dtype = node.attr("T") or node.attr("dtype")
    if rule.dtypes is not None and dtype not in rule.dtypes:
        raise Unsupported(f"{dtype} is not supported for this op")
    check_tensors([value for value in node.inputs if not value.is_constant] + used, rule.takes_complex)
    if any(value.facts.guessed for value in used):
        raise Unsupported("the rank of its result depends on the data")

    if not in_body:
        b.source = node.name
    result = rule.function(b, node)
    results = list(result) if isinstance(result, Sequence) else [result]
    for value, lowered in zip(node.outputs, results, strict=True):
        if lowered is None and value.uses:
            raise Unsupported(f"its output {value.index} is used, and has no lowering")
        if isinstance(lowered, ir.Value) and lowered.producer() is not None and value.dtype in TENSORS:
            if rule.computes:
                lowered = b.confine(lowered, value.dtype)
            describe(lowered, value.dtype, value.shape)
        b.bind(value, lowered)
    if not _MAY_EMPTY.match(node.op) and not any(map(b.may_become_empty, node.inputs)):
        b.never_empty.update(node.outputs)


def lower_body(b: Builder, graph: Graph, arguments: Sequence[Lowered]) -> list[Lowered]:
    """Emits a function graph on these arguments, and returns its results."""
    for value, lowered in zip(graph.inputs, arguments, strict=True):
        b.bind(value, lowered)
    for node in graph.order():
        if node.op != ops.ARGUMENT and not (node.op == "Const" and node.outputs[0].is_constant):
            lower_node(b, node)
    return b.values(graph.outputs)


def why_not(node: Node, flavour: Flavour) -> str | None:
    _load_rules()
    b = Builder(flavour)
    try:
        if rule := RULES.get(node.op):
            check_tensors([value for value in node.inputs if not value.is_constant], rule.takes_complex)
        for value in node.inputs:
            if value.dtype == "variant" and node.op in RULES:
                b.bind(value, stand_in(b, value))
            elif value.dtype == "complex64":
                b.bind(value, Complex(b.input("float32", value.shape), b.input("float32", value.shape)))
            elif not value.is_constant:
                b.bind(value, b.input(value.dtype, value.shape) if value.dtype in TENSORS else None)
        lower_node(b, node)
    except Unsupported as refusal:
        return str(refusal)
    return None


def lower_segment(graph: Graph, flavour: Flavour) -> ir.Model:
    """The ONNX model of a segment. Its outputs are the graph's, and then VALIDITY_OUTPUT if it has checks."""
    b = Builder(flavour)
    b.never_empty.update(graph.inputs)
    inputs = [b.input(value.dtype, value.shape, f"input_{i}") for i, value in enumerate(graph.inputs)]
    arguments = [_argument(b, value, x) for value, x in zip(graph.inputs, inputs, strict=True)]
    results = lower_body(b, graph, arguments)
    outputs = [
        _named_output(b, result, f"output_{i}", value.dtype, value.shape)
        for i, (value, result) in enumerate(zip(graph.outputs, results, strict=True))
    ]
    if (valid := b.all_checks()) is not None:
        outputs.append(_named_output(b, valid, VALIDITY_OUTPUT, "bool", ()))
    onnx_graph = ir.Graph(
        inputs,
        outputs,
        nodes=b.nodes,
        initializers=[value for value in b.initializers.values() if value.uses()],
        opset_imports={"": OPSET},
        name="segment",
    )
    model = ir.Model(onnx_graph, ir_version=10, producer_name="tftrt")
    optimize(model)
    return model


def _named_output(b: Builder, x: ir.Value, name: str, dtype: str, shape: tuple[int | None, ...] | None) -> ir.Value:
    # TensorRT renames an input that is also an output, and collapses an output that is listed twice.
    output = describe(b.store(x, dtype), dtype, shape)
    output.name, output.dtype = name, stored_dtype(dtype)
    return output


def _argument(b: Builder, value: Value, x: ir.Value) -> ir.Value:
    """What is known of an input's values may rest on a guess. Rules rely on it, so the engine checks it."""
    b.source = value.producer.name
    x.dtype = stored_dtype(value.dtype)
    x = b.load(x, value.dtype)
    partial = value.facts.partial
    if value.is_constant:
        b.require(b.op("Equal", x, b.value(value)))
    elif partial is not None:
        known = b.constant([n is not None for n in partial], "bool")
        expected = b.constant([n or 0 for n in partial], value.dtype)
        flat = b.op("Reshape", x, b.int64s([-1]))
        filled = b.op("Where", known, expected, flat)
        b.require(b.op("Equal", flat, filled))
        return describe(b.op("Reshape", filled, b.shape(value)), value.dtype, value.shape)
    return x


def _load_rules() -> None:
    # On first use, since the control-flow rules import this module.
    import tftrt_py.lowering.rules  # noqa: F401
