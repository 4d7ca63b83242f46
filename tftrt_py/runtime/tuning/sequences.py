"""Gives every thread work in a convolution over a sequence, which is an image of one row."""

from __future__ import annotations

import math

import onnx_ir as ir

from tftrt_py.precision.edit import attr, operand
from tftrt_py.runtime.tuning.tuner import Tuner, dense_kernel, dims

# The blocked kernel gives a thread a row of this many blocks of channels.
_BLOCKS_FOR_A_THREAD = 4
_FEWEST_PRODUCTS = 2_000_000
_ASSUMED_LENGTH = 256


def share_among_threads(t: Tuner, conv: ir.Node) -> None:
    """As a 1-D convolution it is a matrix product, which is split along the sequence."""
    kernel, x, shape = dense_kernel(conv), operand(conv), dims(conv.outputs[0])
    if kernel is None or not t.machine.block or dims(x)[2:3] != (1,) or shape[2:3] != (1,) or kernel.shape[2] != 1:
        return
    tasks = math.ceil(len(kernel) / (_BLOCKS_FOR_A_THREAD * t.machine.block)) * (shape[0] or 1)
    if tasks >= t.machine.threads or kernel.size * (shape[3] or _ASSUMED_LENGTH) < _FEWEST_PRODUCTS:
        return
    pads = attr(conv, "pads")
    if pads and any(pads[::2]):
        return
    settings = {name: attr(conv, name, [1, 1])[1:] for name in ("strides", "dilations")}
    settings |= {"pads": pads[1::2]} if pads else {"auto_pad": attr(conv, "auto_pad", "NOTSET")}
    rows = t.int64s([2])
    operands = t.before(conv, "Squeeze", x, rows), t.constant(kernel[:, :, 0]), *conv.inputs[2:]
    t.substitute(conv, t.before(conv, "Unsqueeze", t.before(conv, "Conv", *operands, **settings), rows))
