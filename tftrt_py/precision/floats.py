"""Finds the fp32 tensors of a graph, in which not every tensor has a stated type."""

from __future__ import annotations

import functools

import onnx
import onnx_ir as ir

from tftrt_py.precision.edit import bodies, walk

_FLOAT = ir.DataType.FLOAT


def float_values(graph: ir.Graph) -> set[ir.Value]:
    found: set[ir.Value] = set()
    for node in walk(graph):
        found.update(x for x in node.inputs if x is not None and x.dtype == _FLOAT)
        for index, value in enumerate(node.outputs):
            if value.dtype == _FLOAT or (value.dtype is None and _gives_float(node, index, found, graph)):
                found.add(value)
    return found


def _gives_float(node: ir.Node, index: int, found: set[ir.Value], graph: ir.Graph) -> bool:
    if inner := bodies(node):
        # A loop's body gives its condition first.
        result = inner[0].outputs[index - len(node.outputs)]
        return result in found or result.dtype == _FLOAT
    attributes = node.attributes
    if (named := attributes.get("to") or attributes.get("dtype")) is not None:
        return bool(named.value == _FLOAT)
    if node.op_type in ("Constant", "ConstantOfShape"):
        return "value" not in attributes or attributes["value"].value.dtype == _FLOAT
    slots = _slots_typed_like(node.op_type, graph.opset_imports[""], index)
    return any(node.inputs[slot] in found for slot in slots if slot < len(node.inputs))


@functools.cache
def _slots_typed_like(op: str, opset: int, output: int) -> list[int]:
    schema = onnx.defs.get_schema(op, opset)
    wanted = schema.outputs[min(output, len(schema.outputs) - 1)].type_str
    return [slot for slot, formal in enumerate(schema.inputs) if formal.type_str == wanted]
