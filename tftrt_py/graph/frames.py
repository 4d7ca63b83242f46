"""TensorFlow 1 control flow: the loop frame that a node runs in, and the branches that it needs taken."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from tftrt_py.graph import ops
from tftrt_py.graph.ir import Graph, Node, Value, forward_predecessors


class Context(NamedTuple):
    """Nodes with equal contexts run equally often, and are dead together."""

    # Outermost first.
    frames: tuple[str, ...] = ()
    conditions: frozenset[Hashable] = frozenset()


ALWAYS = Context()


def has_dataflow_control(graph: Graph) -> bool:
    return any(node.op in ops.DATAFLOW_CONTROL for node in graph)


def contexts(graph: Graph) -> dict[Node, Context]:
    """The context of each node's outputs, leaving out nodes that always run. See `context_of`."""
    found: dict[Node, Context] = {}
    if not has_dataflow_control(graph):
        return found
    for node in graph.order():
        forward = set(forward_predecessors(node))
        data = [context_of(value, found) for value in node.inputs if value.producer in forward]
        control = [found.get(other, ALWAYS) for other in node.control_inputs]
        context = _merged(node, data, control) if node.op in ops.MERGES else _all_of(data + control)
        if node.op in ops.ENTERS:
            context = Context((*context.frames, node.attr("frame_name")), context.conditions)
            if not node.attr("is_constant"):
                # It delivers to the first iteration only.
                context = context._replace(conditions=context.conditions | {("first", context.frames)})
        elif node.op in ops.EXITS:
            inside = {c for c in context.conditions if _is_loop_condition(c, context.frames)}
            context = Context(context.frames[:-1], context.conditions - inside)
        elif node.op == "ControlTrigger":
            context = Context(context.frames)
        if context != ALWAYS:
            found[node] = context
    return found


def context_of(value: Value, found: dict[Node, Context]) -> Context:
    """A Switch's outputs differ from the Switch itself: each needs its own branch taken."""
    node = value.producer
    context = found.get(node, ALWAYS)
    if node.op not in ops.SWITCHES:
        return context
    predicate = node.inputs[1]
    while predicate.producer.op == "Identity":
        predicate = predicate.producer.inputs[0]
    branch = _Branch(predicate, value.index, len(node.outputs), context.frames)
    return context._replace(conditions=context.conditions | {branch})


class _Branch(NamedTuple):
    predicate: Value
    taken: int
    of: int
    frames: Hashable


def _is_loop_condition(condition: Hashable, frames: Hashable) -> bool:
    return (
        isinstance(condition, _Branch) and condition.frames == frames and condition.predicate.producer.op == "LoopCond"
    )


def _all_of(parts: list[Context]) -> Context:
    distinct = set(parts)
    if len(distinct) <= 1:
        return parts[0] if parts else ALWAYS
    frames = max((part.frames for part in parts), key=len)
    return Context(frames, frozenset().union(*(part.conditions for part in distinct)))


def _merged(node: Node, data: list[Context], control: list[Context]) -> Context:
    """A Merge is live if any data input is."""
    frames = _all_of(data + control).frames
    if len(data) < len(node.inputs):
        # A loop's Merge is live in every iteration.
        return Context(frames, _all_of(data).conditions - {("first", frames)})
    shared = frozenset.intersection(*(part.conditions for part in data))
    extras = [part.conditions - shared for part in data]
    branches = {c for extra in extras if len(extra) == 1 for c in extra if isinstance(c, _Branch)}
    covered = any(sum(b.predicate is other.predicate for other in branches) == b.of for b in branches)
    return Context(frames, shared if covered or not all(extras) else shared | {node})
