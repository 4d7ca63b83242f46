"""Fills the block of a convolution that has few output channels with those of its next positions."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from tftrt_py.precision.edit import array_of, attr, operand
from tftrt_py.runtime.tuning.tuner import Tuner, dense_kernel, static_tail

# In multiply-adds: the ops that are added, and each entry that they check or put back in order.
_FIXED_COST = 1_500_000
_ENTRY_COST = 100
# A kernel that fills one block loads an input for each product, and so is slower at each.
_ONE_BLOCK_COST = 1.4


def compute_positions_together(t: Tuner, conv: ir.Node) -> None:
    """Each position has its own copy of the kernel, shifted along one axis, and the stride grows to match."""
    kernel, block = dense_kernel(conv), t.machine.block
    x, shape = operand(conv), static_tail(conv.outputs[0])
    if kernel is None or shape is None or 2 * len(kernel) > block:
        return
    if attr(conv, "auto_pad", "NOTSET") != "NOTSET" or set(attr(conv, "dilations", [1])) != {1}:
        return
    strides, pads = attr(conv, "strides", [1, 1]), attr(conv, "pads", [0] * 4)
    channels, *sizes = shape

    def cost(axis: int, count: int) -> float:
        blocks, span = math.ceil(count * channels / block), kernel.shape[2 + axis]
        taps = kernel[0].size * (span + (count - 1) * strides[axis]) / span
        products = math.ceil(sizes[axis] / count) * sizes[1 - axis] * taps * blocks * block
        entries = math.prod(sizes) * (channels + kernel.shape[1] * math.prod(strides) / 2)
        extra = _FIXED_COST + _ENTRY_COST * entries if count > 1 else 0
        return products * (_ONE_BLOCK_COST if blocks == 1 else 1) + extra

    counts = sorted({1, 2, 4, block // channels, 2 * block // channels})
    axis, count = min(((axis, count) for count in counts for axis in (0, 1)), key=lambda choice: cost(*choice))
    if count == 1:
        return

    reach = (count - 1) * strides[axis]
    copies = []
    for shift in range(0, reach + 1, strides[axis]):
        copies.append(np.pad(kernel, [(shift, reach - shift) if n == 2 + axis else (0, 0) for n in range(4)]))
    biases = [t.constant(np.tile(bias, count)) for bias in map(array_of, conv.inputs[2:]) if bias is not None]
    whole = list(shape)
    whole[1 + axis] = math.ceil(sizes[axis] / count) * count
    pads[2 + axis] += (whole[1 + axis] - sizes[axis]) * strides[axis]
    strides[axis] *= count
    y = t.before(conv, "Conv", x, t.constant(np.concatenate(copies)), *biases, strides=strides, pads=pads)

    inner = math.prod(whole[2 + axis :])
    split = [0, count, math.prod(whole) // count // inner, inner][: 3 + (inner > 1)]  # A last 1 would slow it down.
    y = t.before(conv, "Transpose", t.reshape(conv, y, split), perm=[0, 2, 1, 3][: len(split)])
    y = t.reshape(conv, y, [0, *whole])
    if whole != shape:
        y = t.before(conv, "Slice", y, *(t.int64s([n]) for n in (0, sizes[axis], 2 + axis)))
    t.require_finite(x)
    t.substitute(conv, y)
