"""Q/DQ pairs where TensorRT fuses them: signed, symmetric, and on the inputs of layers only."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from tftrt_py.precision.edit import Editor, operand, sole_reader
from tftrt_py.precision.grids import Ranges, channel_axis, int8_layers, quantize_weights, signed_scale

_INT8 = ir.DataType.INT8


def tensorrt_sites(layers: list[ir.Node]) -> list[tuple[ir.Node, int]]:
    """The inputs to quantize: each layer's, and the skip input of a residual sum after a convolution."""
    sites = [(layer, 0) for layer in layers]
    quantized = {operand(layer) for layer in layers}
    results = {layer.outputs[0] for layer in layers if layer.op_type == "Conv"}
    for add in dict.fromkeys(sole_reader(layer.outputs[0]) for layer in layers if layer.op_type == "Conv"):
        if add is not None and add.op_type == "Add":
            skip = 1 if add.inputs[0] in results and sole_reader(operand(add)) else 0
            if add.inputs[skip] in quantized or add.inputs[skip] in results:
                sites.append((add, skip))
    return sites


def quantize_for_tensorrt(model: ir.Model, kept: Collection[str], ranges: Ranges, simulate: bool) -> None:
    editor = Editor(model)
    layers = [layer for layer in int8_layers(model.graph, kept) if operand(layer).name in ranges]
    sites = [(node, slot) for node, slot in tensorrt_sites(layers) if node.name not in kept]
    weights: dict[tuple[ir.Value, int], ir.Value] = {}
    for layer in layers:
        original, axis = key = operand(layer, 1), channel_axis(layer)
        if key not in weights:
            steps, scales = quantize_weights(layer, bool(ranges[operand(layer).name].step))
            if simulate:
                weights[key] = editor.constant(steps * scales)
            else:
                grid = editor.constant(scales.ravel()), editor.constant(np.zeros(scales.size), _INT8)
                stored = editor.constant(steps, _INT8)
                weights[key] = editor.before(layer, "DequantizeLinear", stored, *grid, axis=axis)
        layer.replace_input_with(1, weights[key])
        editor.release(original)
    rounded: dict[ir.Value, ir.Value] = {}
    for node, slot in sites:
        x = operand(node, slot)
        if x.name in ranges:
            if x not in rounded:
                rounded[x] = _round(editor, x, signed_scale(ranges[x.name]), simulate)
            node.replace_input_with(slot, rounded[x])
    editor.finish()


def _round(editor: Editor, x: ir.Value, step: float, simulate: bool) -> ir.Value:
    scale, zero = editor.constant(step), editor.constant(0, _INT8)
    steps = editor.apply("QuantizeLinear", x, scale, zero)
    if simulate:  # ONNX Runtime would move and fuse a DequantizeLinear by rules of its own.
        return editor.apply("Mul", editor.apply("Cast", steps, to=int(ir.DataType.FLOAT)), scale)
    return editor.apply("DequantizeLinear", steps, scale, zero)
