"""Writes fp16 or bf16 into a graph, as types or as roundings."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from tftrt_py.precision.edit import Editor, array_of, operand
from tftrt_py.precision.half_choice import choose_half

_FLOAT = ir.DataType.FLOAT
_BFLOAT16_OPSET = 22  # The first whose convolutions and pools take the type.


def to_half(model: ir.Model, dtype: ir.DataType, kept: Collection[str], simulate: bool) -> None:
    editor, choice = Editor(model), choose_half(model.graph, dtype, kept)
    lowered: dict[ir.Value, ir.Value] = {}

    def widen(x: ir.Value) -> ir.Value:
        return editor.apply("Cast", x, to=int(_FLOAT))

    def narrow(x: ir.Value) -> ir.Value:
        if (array := array_of(x)) is not None:
            return editor.constant(array.astype(dtype.numpy()), _FLOAT if simulate else dtype)
        result = editor.apply("Cast", x, to=int(dtype))
        return widen(result) if simulate else result

    for node, slots in choice.slots.items():
        for slot in slots:
            x = operand(node, slot)
            if x not in lowered:
                lowered[x] = narrow(x)
            node.replace_input_with(slot, lowered[x])
            editor.release(x)
        for y in node.outputs:
            uses = [use for use in y.uses() if use.node.op_type != "Shape"]
            wide = narrow(y) if simulate else widen(y)
            editor.replace(y, wide, uses)
            lowered[wide] = wide if simulate else y
            if not simulate:
                y.type = ir.TensorType(dtype)
    if dtype == ir.DataType.BFLOAT16 and not simulate:
        model.opset_imports[""] = max(model.opset_imports[""], _BFLOAT16_OPSET)
    editor.finish()
