"""Keeps tensors in the blocked layout of ONNX Runtime's convolutions, which costs a copy to leave or enter."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_py.precision.edit import operand
from tftrt_py.runtime.tuning.tuner import Tuner, attr, dense_kernel, dims, float_array, per_channel

_POOLS = ("MaxPool", "AveragePool")


def fill_blocks(t: Tuner, conv: ir.Node) -> None:
    """Pools and PReLUs stay in that layout only on whole blocks, so the channels between two layers get zeros."""
    kernel, block = dense_kernel(conv), t.machine.block
    if kernel is None or 2 * len(kernel) <= block or not block or not (missing := -len(kernel) % block):
        return
    values, between, ends = [conv.outputs[0]], [], []
    for value in values:
        if value.is_graph_output():
            return
        for reader, slot in value.uses():
            if slot or reader.graph is not t.graph or len(reader.outputs) > 1:
                return
            if reader.op_type == "Shape" and 1 not in range(4)[attr(reader, "start") : attr(reader, "end")]:
                continue
            if dense_kernel(reader) is not None:
                ends.append(reader)
            elif reader.op_type in ("Relu", "LeakyRelu", *_POOLS) or _slopes(reader, len(kernel)) is not None:
                between.append(reader)
                values.append(reader.outputs[0])
            else:
                return
    if not any(node.op_type in ("PRelu", *_POOLS) for node in between):
        return

    def pad(node: ir.Node, slot: int, array: np.ndarray | None, axis: int) -> None:
        assert array is not None
        t.set_weights(node, slot, np.pad(array, [(0, missing * (n == axis)) for n in range(array.ndim)]))

    for slot in range(1, len(conv.inputs)):
        pad(conv, slot, float_array(conv.inputs[slot]), 0)
    for node in between:
        if (slopes := _slopes(node, len(kernel))) is not None:
            pad(node, 1, slopes.reshape(-1, 1, 1), 0)
    for node in ends:
        pad(node, 1, dense_kernel(node), 1)
    for value in values:
        batch, _, *sizes = dims(value) or (None,) * 4
        value.shape = ir.Shape([batch, len(kernel) + missing, *sizes])


def _slopes(node: ir.Node, channels: int) -> np.ndarray | None:
    return per_channel(float_array(node.inputs[1]), channels) if node.op_type == "PRelu" else None


def spell_out_prelu(t: Tuner, prelu: ir.Node) -> None:
    """Its own kernel branches on each entry, on one thread. Depthwise convolutions scale in the blocked layout."""
    x, shape = operand(prelu), dims(prelu.outputs[0])
    if len(shape) < 3 or float_array(prelu.inputs[1]) is None:
        return
    channels = shape[1] if len(shape) == 4 and t.machine.block else None
    slopes = _slopes(prelu, channels) if channels and channels % t.machine.block == 0 else None

    def scaled(y: ir.Value, factors: np.ndarray) -> ir.Value:
        return t.before(prelu, "Conv", y, t.constant(factors.reshape(-1, 1, 1, 1)), group=channels)

    if slopes is None:
        below = t.before(prelu, "Mul", t.before(prelu, "Clip", x, None, t.constant(0)), prelu.inputs[1])
    else:
        below = scaled(t.before(prelu, "Relu", scaled(x, -np.ones_like(slopes))), -slopes)
    t.substitute(prelu, t.before(prelu, "Add", below, t.before(prelu, "Relu", x)))
