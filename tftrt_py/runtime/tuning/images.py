"""Lets the first convolution read an image as TensorFlow holds it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_py.precision.edit import attr, operand
from tftrt_py.runtime.tuning.tuner import Tuner, dense_kernel, dims, float_array, maker, per_channel

_FEW_CHANNELS = 4


def read_channels_last(t: Tuner, conv: ir.Node) -> None:
    """A row of W pixels with C channels is a row of W x C pixels with one, under a kernel C times as wide."""
    kernel = dense_kernel(conv)
    if kernel is None or not t.machine.block or not 1 < (channels := kernel.shape[1]) <= _FEW_CHANNELS:
        return
    if attr(conv, "auto_pad", "NOTSET") != "NOTSET" or attr(conv, "dilations", [1, 1])[1] != 1:
        return
    x, scalings = operand(conv), []
    while node := _only_from(x, "Add", "Sub", "Mul", "Div"):
        if (vector := per_channel(float_array(node.inputs[1]), channels)) is None:
            return
        scalings.append((node.op_type, vector[0] if dims(operand(node, 1))[-3:-2] != (channels,) else vector))
        x = operand(node)
    transpose = _only_from(x, "Transpose")
    if transpose is None or attr(transpose, "perm") != [0, 3, 1, 2] or dims(x)[1:2] != (channels,):
        return
    width = dims(x)[3]
    if not width and any(vector.ndim for _, vector in scalings):
        return

    image = operand(transpose)
    if width:
        rows = t.reshape(conv, image, [0, 0, width * channels])
    else:  # A -1 would fail on an empty batch.
        sizes = t.before(conv, "Mul", t.before(conv, "Shape", image, end=3), t.int64s([1, 1, channels]))
        rows = t.before(conv, "Reshape", image, sizes, allowzero=1)
    for op, vector in reversed(scalings):
        rows = t.before(conv, op, rows, t.constant(np.tile(vector, width or 1) if vector.ndim else vector))
    flat = kernel.transpose(0, 2, 3, 1).reshape(len(kernel), 1, kernel.shape[2], -1)
    down, across = attr(conv, "strides", [1, 1])
    top, left, bottom, right = attr(conv, "pads", [0] * 4)
    result = t.before(
        conv,
        "Conv",
        *(t.before(conv, "Unsqueeze", rows, t.int64s([1])), t.constant(flat), *conv.inputs[2:]),
        strides=[down, across * channels],
        pads=[top, left * channels, bottom, right * channels],
        dilations=attr(conv, "dilations", [1, 1]),
    )
    t.substitute(conv, result)


def _only_from(value: ir.Value, *ops: str) -> ir.Node | None:
    node = maker(value, *ops)
    return node if len(value.uses()) == 1 else None
