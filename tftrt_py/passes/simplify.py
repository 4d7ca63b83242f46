"""Removes nodes and edges that do nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from tftrt_py.graph import ops
from tftrt_py.graph.attrs import shapes_attr, types_attr
from tftrt_py.graph.bodies import first_operand, operands
from tftrt_py.graph.ir import Graph, Node, ancestors

T = TypeVar("T")


def prune(graph: Graph) -> bool:
    """Drops what no output or target needs. A function also runs its side effects unasked."""
    roots = [*(value.producer for value in (*graph.outputs, *graph.inputs)), *graph.targets]
    if graph.is_function:
        roots += [node for node in graph if node.has_side_effects]
    needed = ancestors(roots)
    unused = [node for node in graph if node not in needed]
    graph.remove(unused)
    return bool(unused)


def remove_identities(graph: Graph) -> bool:
    """Bypasses Identity and NoOp nodes, and drops waits for constants and arguments."""
    changed = False
    fed = {value.producer for value in graph.inputs}
    for node in graph.order():
        for source in [other for other in node.control_inputs if _is_always_ready(other)]:
            node.drop_control_input(source)
            changed = True
        if node not in fed and (graph.is_function or node not in graph.targets) and _is_idle(node):
            graph.replace_node(node, node.inputs, node.predecessors)
            changed = True
    if graph.is_function:
        graph.targets = {node: None for node in graph.targets if not _is_always_ready(node)}
    return changed


def _is_always_ready(node: Node) -> bool:
    return node.op in ("Const", ops.ARGUMENT) and not node.control_inputs


def _is_idle(node: Node) -> bool:
    if node.op == "NoOp":
        # Bypassing it must not multiply the edges.
        fan_in, fan_out = len(node.control_inputs), len(node.control_users)
        orders_merge = any(user.op in ops.MERGES for user in node.control_users)
        return fan_in * fan_out <= fan_in + fan_out and not orders_merge
    if node.op != "Identity" or node.control_inputs:
        return False
    [source] = node.inputs
    # Control edges hang on it, including those that Grappler adds later.
    picks_a_branch = source.producer.op in ops.SWITCHES
    moves_data = node.device not in ("", source.producer.device) and source.producer.op != "Const"
    # Waiting for a call is not waiting for its results.
    waits_for_result = source.producer.op in ops.CALLS and bool(node.control_users)
    return not (picks_a_branch or waits_for_result or moves_data or source.is_ref)


def drop_unused_operands(graph: Graph) -> bool:
    """Stops passing an If, Case or While what its bodies do not read."""
    changed = False
    for node in graph:
        # Callers fetch the results of a top-level While by their positions.
        if not node.bodies or (node.op in ops.WHILES and f"{node.name}:0" in graph.output_names):
            continue
        unused = {index for index in range(len(operands(node))) if _is_unused(node, index)}
        if unused:
            _drop_operands(graph, node, unused)
            changed = True
    return changed


def _is_unused(node: Node, index: int) -> bool:
    for key, body in node.bodies.items():
        argument = body.inputs[index]
        passed_on = {(body.sink, index)} if key == "body" else set()
        if set(argument.uses) != passed_on or argument.producer.control_users:
            return False
    return True


def _drop_operands(graph: Graph, node: Node, unused: set[int]) -> None:
    def kept(items: Sequence[T]) -> list[T]:
        return [item for index, item in enumerate(items) if index not in unused]

    if node.op in ops.WHILES:
        for index in unused:
            graph.replace_uses(node.outputs[index], node.inputs[index])
        node.outputs = kept(node.outputs)
        for index, value in enumerate(node.outputs):
            value.index = index
        body = node.bodies["body"]
        body.sink.set_inputs(kept(body.outputs))
        body.output_names = kept(body.output_names)
        for name in ("output_shapes", "_output_shapes"):
            if node.attr(name):
                node.set_attr(name, shapes_attr(kept(node.attr(name))))
    for body in node.bodies.values():
        dropped = [body.inputs[index].producer for index in unused]
        body.inputs = kept(body.inputs)
        body.remove(dropped)
    node.set_inputs([*node.inputs[: first_operand(node)], *kept(operands(node))])
    node.set_attr("T" if node.op in ops.WHILES else "Tin", types_attr(v.dtype for v in operands(node)))
    for name in ("_read_only_resource_inputs", "_num_original_outputs"):
        node.set_attr(name, None)
