"""What the rules of branches and loops share: emitting a body, and passing tensors and checks through one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from tftrt_py.errors import Unsupported
from tftrt_py.graph import ops
from tftrt_py.graph.ir import Graph, Node, Value, ancestors
from tftrt_py.graph.types import Shape
from tftrt_py.lowering.builder import Builder, Lowered, OnnxValue, describe
from tftrt_py.lowering.lower import check_tensors, lower_node


class Part(NamedTuple):
    """A tensor that enters or leaves an ONNX subgraph, which has to state its type."""

    value: OnnxValue
    dtype: str
    shape: Shape


@contextlib.contextmanager
def blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except Unsupported as refusal:
        raise Unsupported(f"{node.name} ({node.op}) in its body: {refusal}") from None


def lower_nodes(b: Builder, nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node.op != ops.ARGUMENT and not (node.op == "Const" and node.outputs[0].is_constant):
            with blaming(node):
                lower_node(b, node, in_body=True)


def needed_nodes(body: Graph, results: Sequence[Value], given: Collection[Value] = ()) -> list[Node]:
    """In order, the nodes that have effects or lead to the results, apart from those behind `given`."""
    roots = [value.producer for value in results if value not in given]
    needed = ancestors([*roots, *(node for node in body if node.has_side_effects)], given)
    return [node for node in body.order() if node in needed and not any(v in given for v in node.outputs)]


def lower_results(b: Builder, body: Graph, arguments: Sequence[Lowered], results: Sequence[Value]) -> list[Lowered]:
    """Emits as much of the body as these results need."""
    for value, lowered in zip(body.inputs, arguments, strict=True):
        b.bind(value, lowered)
    lower_nodes(b, needed_nodes(body, results))
    check_tensors(results)
    return b.values(results)


def arguments_of(b: Builder, operands: Sequence[Value]) -> list[Lowered]:
    """A constant is known inside the body too, and may be of a type that no engine has."""
    return [None if value.is_constant else b.value(value) for value in operands]


def truth(b: Builder, value: Value, lowered: OnnxValue) -> OnnxValue:
    if value.shape != ():
        raise Unsupported("its condition is not a scalar")
    return lowered if value.dtype == "bool" else b.cast(lowered, "bool")


def verdict(b: Builder) -> OnnxValue:
    return b.all_checks() or b.constant(True, "bool")


def checks_so_far(b: Builder) -> OnnxValue | None:
    """Whether every check has held up to here, in the enclosing graphs too."""
    verdicts = []
    scope: Builder | None = b
    while scope is not None:
        if (held := scope.all_checks()) is not None:
            scope.checks = [describe(held, "bool", ())]
            verdicts.append(held)
        scope = scope.parent
    return functools.reduce(lambda x, y: b.op("And", x, y), verdicts) if verdicts else None


def finish(b: Builder, name: str, inputs: Sequence[OnnxValue], parts: Sequence[Part]) -> ir.Graph:
    """The subgraph of a builder. ONNX wants each output to come from a node of its own in there."""
    unclaimed = {output for node in b.nodes for output in node.outputs}
    outputs = []
    for value, dtype, shape in parts:
        outputs.append(describe(value if value in unclaimed else b.op("Identity", value), dtype, shape))
        unclaimed.discard(value)
    return ir.Graph(inputs, outputs, nodes=b.nodes, name=name)
