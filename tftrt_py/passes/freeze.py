"""Turns variables that are only read into constants."""

from __future__ import annotations

from collections.abc import Container, Mapping

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from tftrt_py.graph import ops
from tftrt_py.graph.attrs import type_attr
from tftrt_py.graph.bodies import first_operand, is_invariant
from tftrt_py.graph.ir import Graph, Node, Value
from tftrt_py.graph.types import Constant
from tftrt_py.passes.pipeline import tidy

_READS = ops.VARIABLE_READS | {"DisableCopyOnRead"}
_FORWARDS = frozenset({"Identity", "Enter"})


def is_only_read(variable: Value, ignoring: Container[Node] = ()) -> bool:
    """Whether every use of a resource handle or a reference, other than those ignored, is a plain read."""
    pending = [variable]
    while pending:
        value = pending.pop()
        for user, slot in value.uses:
            if user in ignoring:
                continue
            if value.is_ref:
                if not _reads_reference(user):
                    return False
            elif user.op in _FORWARDS:
                pending += user.outputs
            elif user.bodies and is_invariant(user, index := slot - first_operand(user)):
                if user.op in ops.WHILES:
                    pending.append(user.outputs[index])
                if not all(_body_only_reads(key, body, index) for key, body in user.bodies.items()):
                    return False
            elif user.op not in _READS or (user.op == "ResourceGather" and user.attr("batch_dims") < 0):
                return False
    return True


def _body_only_reads(key: str, body: Graph, index: int) -> bool:
    argument = body.inputs[index]
    aliases = [argument]
    for value in aliases:
        aliases += [user.outputs[0] for user in value.consumers if user.op in _FORWARDS]
    returned_at = {slot for value in aliases for user, slot in value.uses if user is body.sink}
    return returned_at <= ({index} if key == "body" else set()) and is_only_read(argument, {body.sink})


def _reads_reference(user: Node) -> bool:
    definition = ops.op_def(user.op)
    if user.op == "_Outputs":
        return True
    return definition is not None and not any(arg.is_ref for arg in definition.input_arg)


def freeze_variable(graph: Graph, variable: Value, constant: Constant) -> None:
    """Replaces the reads of a variable, of which `is_only_read` holds. Pruning then drops the variable."""
    if variable.dtype != "resource":
        graph.replace_uses(variable, graph.add_constant(variable.producer.name, constant))
        return
    # Each alias of the handle, with the tensor that stands for its value there.
    pending = [(variable, graph.add_constant(variable.producer.name, constant))]
    while pending:
        handle, tensor = pending.pop()
        for user, slot in list(handle.uses):
            if user.op in _FORWARDS:
                attrs = {**user.attrs, "T": type_attr(tensor.dtype)}
                attrs.pop("_output_shapes", None)
                twin = graph.add(user.name, user.op, [tensor], attrs)
                twin.run_after(user.control_inputs)
                pending.append((user.outputs[0], twin.outputs[0]))
            elif user.bodies:
                index = slot - first_operand(user)
                for body in user.bodies.values():
                    freeze_variable(body, body.inputs[index], constant)
                if user.op in ops.WHILES:
                    pending.append((user.outputs[index], tensor))
            elif user is not graph.sink:
                results = _read(graph, user, tensor, constant)
                finish = results[0].producer if results else graph.add(user.name, "NoOp")
                finish.run_after(user.control_inputs)
                graph.replace_node(user, results, [finish])


def _read(graph: Graph, node: Node, tensor: Value, constant: Constant) -> list[Value]:
    if node.op == "DisableCopyOnRead":
        return []
    if node.op == "ReadVariableOp":
        return [graph.add_identity(node.name, tensor)]
    if node.op == "VarIsInitializedOp":
        true = graph.add_constant(node.name, Constant.of(np.array(True)))
        true.producer.run_after([tensor.producer])
        return [true]
    if node.op == "VariableShape":
        attrs = {"T": type_attr(constant.dtype), "out_type": type_attr(node.outputs[0].dtype)}
        return graph.add(node.name, "Shape", [tensor], attrs, node.device).outputs
    indices = node.inputs[1]
    attrs = {"Tparams": type_attr(constant.dtype), "Tindices": type_attr(indices.dtype)}
    if node.op == "ResourceGatherNd":
        return graph.add(node.name, "GatherNd", [tensor, indices], attrs, node.device).outputs
    batch_dims = node.attr("batch_dims")
    axis = graph.add_constant(f"{node.name}/axis", Constant.of(np.array(batch_dims, np.int32)))
    axis.producer.run_after([tensor.producer])
    attrs |= {"Taxis": type_attr("int32"), "batch_dims": AttrValue(i=batch_dims)}
    return graph.add(node.name, "GatherV2", [tensor, indices, axis], attrs, node.device).outputs


def freeze_arguments(graph: Graph, constants: Mapping[Value, Constant | None]) -> None:
    """Replaces arguments of a function, variables or plain tensors, by their values. None drops an unread one."""
    for argument, constant in constants.items():
        if constant is not None:
            freeze_variable(graph, argument, constant)
    tidy(graph)
    graph.inputs = [value for value in graph.inputs if value not in constants]
    graph.remove([argument.producer for argument in constants])
