"""Turns what inference found to be constant into Const nodes, and takes the branches that it decides."""

from __future__ import annotations

from tftrt_py.graph import ops
from tftrt_py.graph.attrs import type_attr
from tftrt_py.graph.bodies import operands
from tftrt_py.graph.frames import contexts, has_dataflow_control
from tftrt_py.graph.ir import Graph, Node, Value
from tftrt_py.passes.infer import constant_behind
from tftrt_py.passes.inline import splice


def fold_constants(graph: Graph) -> bool:
    changed = False
    conditional = contexts(graph)
    for node in graph.order():
        if node.op == "Const" or node in conditional or not any(v.is_constant for v in node.outputs):
            continue
        if node.op == ops.ARGUMENT or node.bodies:
            changed |= _bypass_constant_results(graph, node)
        elif all(value.is_constant for value in node.outputs):
            # It still waits for whatever the ops that it replaces waited for.
            sources = [value.producer for value in node.inputs if value.producer.op == "Const"]
            waits = [other for source in (node, *sources) for other in source.control_inputs]
            values = [_constant_for(graph, value) for value in node.outputs]
            for value in values:
                value.producer.run_after(waits)
            graph.replace_node(node, values, [values[0].producer])
            changed = True
    return changed


def _constant_for(graph: Graph, value: Value) -> Value:
    assert value.facts.constant is not None
    return graph.add_constant(value.producer.name, value.facts.constant)


def _bypass_constant_results(graph: Graph, node: Node) -> bool:
    """For a body's argument, or a loop's invariant. The node itself stays."""
    changed = False
    for value in node.outputs:
        # A loop's body goes on handing its invariant to the next iteration.
        position = graph.inputs.index(value) if node.op == ops.ARGUMENT else None
        uses = [use for use in value.uses if use != (graph.sink, position)]
        if value.is_constant and uses:
            constant = _constant_for(graph, value)
            for user, slot in uses:
                user.set_input(slot, constant)
            changed = True
    return changed


def move_constants_into_branches(graph: Graph) -> bool:
    """A TensorFlow 1 cond passes each weight through a Switch. A copy inside the branch can join an engine."""
    changed = False
    pivots: dict[tuple[Value, int], Node] = {}
    fed = set(graph.inputs)
    for node in graph:
        if node.op != "Switch" or node.control_inputs or not fed.isdisjoint([*node.inputs, *node.outputs]):
            continue
        data, predicate = node.inputs
        is_plain = data.producer.op == "Const" and not data.producer.control_inputs
        if any(graph.sink in value.consumers for value in node.outputs):
            continue
        if data is predicate or not data.is_constant or not (is_plain or constant_behind(data.producer)):
            continue
        for branch in (value for value in node.outputs if value.uses):
            if (predicate, branch.index) not in pivots:
                switch = graph.add("tftrt/switch", "Switch", [predicate, predicate], {"T": type_attr("bool")})
                pivot = graph.add_identity("tftrt/pivot", switch.outputs[branch.index])
                pivots[predicate, branch.index] = pivot.producer
            constant = _constant_for(graph, data)
            constant.producer.run_after([pivots[predicate, branch.index]])
            graph.replace_uses(branch, constant)
            changed = True
    return changed


def take_known_branches(graph: Graph) -> bool:
    """Inlines the branch that an If or Case with a constant selector takes."""
    changed = False
    in_frames = has_dataflow_control(graph)
    for node in graph:
        selector = node.inputs[0].constant if node.bodies and node.op not in ops.WHILES else None
        if selector is None or selector.ndim or selector.dtype == object:
            continue
        branches = list(node.bodies.values())
        index = int(not selector) if node.op in ops.IFS else int(selector)
        node.run_after(node.inputs[0].producer.control_inputs)
        splice(graph, node, branches[index if 0 <= index < len(branches) else -1], operands(node), in_frames)
        changed = True
    return changed


def take_known_switches(graph: Graph) -> bool:
    """Removes the dead side of each TensorFlow 1 cond whose predicate is constant, with its Switches and Merges."""
    decided = {}
    for node in graph:
        if node.op == "Switch" and node.inputs[1].producer.op == "Const" and node.inputs[1].shape == ():
            taken = node.inputs[1].constant
            if taken is not None:
                decided[node] = int(taken)
    if not decided:
        return False
    dead_values = {node.outputs[1 - taken] for node, taken in decided.items()}
    dead: dict[Node, None] = {}
    for node in graph.order():
        if node.op in ops.MERGES:
            live = [v for v in node.inputs if v not in dead_values and v.producer.op not in ops.NEXT_ITERATIONS]
            is_dead = not live
        else:
            is_dead = any(v in dead_values for v in node.inputs) or any(n in dead for n in node.control_inputs)
        if is_dead:
            dead[node] = None
            dead_values.update(node.outputs)
    merges = [n for n in graph if n not in dead and any(v in dead_values for v in n.inputs)]
    named = [*graph.inputs, *graph.outputs]
    if (
        any(value in dead_values or value.producer in decided for value in named)
        or any(node in graph.targets or node.op == "ControlTrigger" for node in dead)
        or any(user not in dead for node in dead for user in node.control_users)
        or any(
            len(n.inputs) != 2 or n.outputs[1].uses or n.outputs[0] in graph.inputs or n.op != "Merge" for n in merges
        )
    ):
        return False
    for node in merges:
        [live_input] = [value for value in node.inputs if value not in dead_values]
        identity = graph.add_identity(node.name, live_input)
        identity.producer.run_after(node.control_inputs)
        graph.replace_node(node, [identity, identity], [identity.producer])
    for node in decided:
        if node not in dead:
            waits = [*node.control_inputs, *node.inputs[1].producer.control_inputs]
            identity = graph.add_identity(node.name, node.inputs[0])
            identity.producer.run_after(waits)
            graph.replace_node(node, [identity, identity], [identity.producer])
    graph.remove(list(dead))
    return True
