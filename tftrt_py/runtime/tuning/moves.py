"""Steers transposes and broadcasts away from the kernels that handle one entry at a time."""

from __future__ import annotations

import math

import onnx_ir as ir

from tftrt_py.precision.edit import attr, operand
from tftrt_py.runtime.tuning.tuner import Tuner, dims, static_tail

# On a smaller tensor, an op's own cost is more than a rewrite saves.
_LARGE_ELEMENTS = 8192
_SHORTEST_ROW = 16


def split_transpose(t: Tuner, node: ir.Node) -> None:
    """Moving one axis is fast, and so is moving whole rows. Any transpose is one of each."""
    x, perm = operand(node), attr(node, "perm", [])
    tail = static_tail(x)
    if tail is None or math.prod(tail) < _LARGE_ELEMENTS or perm[:1] != [0] or perm[-1] == len(tail):
        return
    shape, last = [0, *tail], perm[-1]
    order = [axis for axis in perm if shape[axis] != 1]
    is_one_move = any(sorted(rest := [n for n in order if n != moved]) == rest for moved in order)
    if is_one_move or shape[last] < _SHORTEST_ROW:
        return
    # The reshapes also keep ONNX Runtime from joining the two again.
    y = t.reshape(node, x, [-1, shape[last], math.prod(shape[last + 1 :])])
    y = t.before(node, "Transpose", y, perm=[0, 2, 1])
    axes = [*range(last), *range(last + 1, len(shape)), last]
    y = t.reshape(node, y, [shape[axis] or -1 for axis in axes])
    t.substitute(node, t.before(node, "Transpose", y, perm=[axes.index(axis) for axis in perm]))


def drop_unit_axis(t: Tuner, node: ir.Node) -> None:
    """A broadcast works along the last axis, which in a grey image or a spectrogram has one entry."""
    shape, operands = dims(node.outputs[0]), [operand(node), operand(node, 1)]
    if len(shape) < 3 or shape[-1] != 1 or shape[-2] == 1 or any(x.shape is None for x in operands):
        return
    tail = static_tail(node.outputs[0])
    if dims(operands[0]) == dims(operands[1]) or (tail is not None and math.prod(tail) < _LARGE_ELEMENTS):
        return
    last = t.int64s([-1])
    y = t.before(node, node.op_type, *(t.before(node, "Squeeze", x, last) if dims(x) else x for x in operands))
    t.substitute(node, t.before(node, "Unsqueeze", y, last))
