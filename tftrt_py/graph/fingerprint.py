"""Keys that are equal for nodes, or graphs, that compute the same thing whatever their names."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tftrt_py.graph import ops
from tftrt_py.graph.bodies import behind_identities
from tftrt_py.graph.ir import Graph, Node, Value
from tftrt_py.segment import execution_order

# Constants up to this many elements are told apart by value, and larger ones by identity or not at all.
SMALL_ELEMENTS = 64


def is_small_constant(value: Value) -> bool:
    constant = value.facts.constant
    return constant is not None and constant.size <= SMALL_ELEMENTS and constant.dtype != "string"


def attrs_key(node: Node) -> Hashable:
    attrs = node.attrs
    # Attributes with a leading underscore are hints, and a body is compared as a graph.
    names = (name for name in sorted(attrs) if name[0] != "_" and not _names_a_body(node, name))
    return tuple((name, attrs[name].SerializeToString()) for name in names)


def _names_a_body(node: Node, attr: str) -> bool:
    return bool(node.bodies) and (attr in node.bodies or attr == "branches")


def facts_key(value: Value) -> Hashable:
    """Everything known of a tensor, except the numbers in a large constant."""
    facts = value.facts
    content: Hashable = value.is_constant
    if facts.constant is not None and is_small_constant(value):
        content = facts.constant.array.tobytes()
    return value.dtype, facts.shape, content, facts.partial, facts.element


def node_key(node: Node) -> Hashable:
    return node.op, attrs_key(node), tuple(map(facts_key, node.inputs))


def graph_key(graph: Graph) -> Hashable:
    """Equal only for graphs with the same data flow, facts and weights. Identities and waits are ignored."""
    numbers: dict[Node, int] = {}

    def edges(values: Sequence[Value]) -> Hashable:
        return tuple((numbers[value.producer], value.index) for value in map(behind_identities, values))

    def sources(node: Node) -> list[Node]:
        return [behind_identities(value).producer for value in node.inputs if node.op not in ops.MERGES]

    roots = [behind_identities(value).producer for value in (*graph.inputs, *graph.outputs)]
    roots += [node for node in graph if node.has_side_effects or node.op in ops.DATAFLOW_CONTROL]
    rows: list[Hashable] = []
    for node in execution_order(roots, sources):
        numbers[node] = len(numbers)
        what: Hashable
        if node.op == "Const":
            [value] = node.outputs
            # A string can only be the message of a check, which stays in the native segment.
            what = None if is_small_constant(value) or value.dtype == "string" else value.facts.constant or node
        else:
            what = attrs_key(node), tuple(graph_key(body) for body in node.bodies.values())
        reads = node if node.op in ops.MERGES else edges(node.inputs)
        rows.append((node.op, what, reads, tuple(map(facts_key, node.outputs))))
    return tuple(rows), len(graph.inputs), edges(graph.outputs)
