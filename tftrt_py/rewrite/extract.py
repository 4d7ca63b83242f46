"""Copies a group of nodes out of its graph, as a function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tftrt_py.graph.ir import Graph, Node, Value
from tftrt_py.passes.infer import constant_behind


@dataclass(frozen=True)
class Boundary:
    """The edges of a group. It does not depend on facts, so it is the same in every copy of a graph."""

    inputs: list[Value]
    outputs: list[Value]
    # The outside tensors that are copied in, with the Const of each.
    constants: dict[Value, Node]
    waits_for: list[Node]


def boundary_of(graph: Graph, nodes: Sequence[Node]) -> Boundary:
    members, fed = set(nodes), set(graph.inputs)
    inputs: dict[Value, None] = {}
    constants: dict[Value, Node] = {}
    waits_for: dict[Node, None] = {}
    for node in nodes:
        waits_for.update(dict.fromkeys(node.control_inputs))
        for value in node.inputs:
            source = value.producer
            if source in members:
                continue
            constant = source if source.op == "Const" and value.is_constant else constant_behind(source)
            if constant is None or value in fed:
                inputs[value] = None
            else:
                constants[value] = constant
                waits_for.update(dict.fromkeys(constant.control_inputs))
    outputs = [v for node in nodes for v in node.outputs if any(user not in members for user, _ in v.uses)]
    return Boundary(list(inputs), outputs, constants, [node for node in waits_for if node not in members])


def extract(name: str, nodes: Sequence[Node], boundary: Boundary) -> Graph:
    """The group as a function, with the facts that its tensors have."""
    function = Graph(name, is_function=True)
    values: dict[Value, Value] = {}
    for value, constant in boundary.constants.items():
        values[value] = function.add_copy(constant).outputs[0]
    arguments = [function.add_argument(f"tftrt_input_{i}", v.dtype, v.shape) for i, v in enumerate(boundary.inputs)]
    for value, argument in zip(boundary.inputs, arguments, strict=True):
        argument.facts = value.facts
        values[value] = argument
    twins = function.add_copies(nodes, values)
    for index, value in enumerate(boundary.outputs):
        function.add_output(values[value], f"tftrt_output_{index}")
    function.targets = {twin: None for node, twin in twins.items() if node.has_side_effects}
    return function
