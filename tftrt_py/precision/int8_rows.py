"""A matrix product for ONNX Runtime that needs no calibrated range: each row gets its own scale as it runs.

The channels of both operands are first mixed by one rotation. That leaves the product alone, and spreads the
few large values that would use up a scale.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tftrt_py.precision.edit import CONTRIB, Editor, operand
from tftrt_py.precision.grids import SMALLEST_SCALE, quantize_array, weights_of

# Rotating more channels together is a little more accurate, and costs that many more products.
_ROTATED_CHANNELS = 32
_ZERO = 128


class Rows(NamedTuple):
    steps: ir.Value
    scales: ir.Value


@functools.cache
def _rotation(channels: int) -> np.ndarray:
    """A Hadamard matrix. Its rows' signs are mixed up, or an offset common to all channels would land in one."""
    size = math.gcd(channels, _ROTATED_CHANNELS)
    signs: np.ndarray = np.ones((1, 1))
    while len(signs) < size:
        signs = np.kron(signs, [[1, 1], [1, -1]])
    squares = {n * n % 37 for n in range(37)}
    flips = [[1 if n in squares else -1] for n in range(size)]
    return (signs * flips / math.sqrt(size)).astype(np.float32)


def quantize_rows(editor: Editor, layer: ir.Node) -> Rows:
    """The layer's input, for it and for any later layer that reads the same."""
    emit, x = functools.partial(editor.before, layer), operand(layer)
    if len(rotation := _rotation(len(weights_of(layer)))) > 1:
        groups = emit("Reshape", x, editor.constant([-1, len(rotation)], ir.DataType.INT64))
        x = emit("Reshape", emit("MatMul", groups, editor.constant(rotation)), emit("Shape", x), allowzero=1)
    last = editor.constant([-1], ir.DataType.INT64)
    lowest, highest = emit("ReduceMin", x, last), emit("ReduceMax", x, last)
    peaks = emit("Max", emit("Neg", lowest), highest, editor.constant(SMALLEST_SCALE))
    zero = editor.constant(_ZERO, ir.DataType.UINT8)
    return Rows(emit("QuantizeLinear", emit("Div", x, peaks), editor.constant(1 / 127), zero), peaks)


def multiply_rows(editor: Editor, layer: ir.Node, rows: Rows) -> ir.Value:
    weights = weights_of(layer)
    rotation = _rotation(len(weights))
    rotated = (rotation.T @ weights.reshape(-1, len(rotation), weights.shape[1])).reshape(weights.shape)
    steps, scales = quantize_array(rotated, 1, trained=False)
    product = editor.before(
        layer,
        f"{CONTRIB}.MatMulIntegerToFloat",
        *(rows.steps, editor.constant(steps, ir.DataType.INT8)),
        *(editor.constant(1 / 127), editor.constant(scales.ravel())),
        *(editor.constant(_ZERO, ir.DataType.UINT8), editor.constant(0, ir.DataType.INT8)),
    )
    return editor.before(layer, "Mul", product, rows.scales)
