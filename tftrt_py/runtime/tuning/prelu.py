"""Spells out PReLU, whose own kernel branches on each entry, on one thread."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_py.precision.edit import operand
from tftrt_py.runtime.tuning.tuner import Tuner, dims, float_array, per_channel


def spell_out_prelu(t: Tuner, prelu: ir.Node) -> None:
    """Where it can, it scales by depthwise convolutions, which keep to the blocked layout."""
    x, shape = operand(prelu), dims(prelu.outputs[0])
    if len(shape) < 3 or float_array(prelu.inputs[1]) is None:
        return
    channels = shape[1] if len(shape) == 4 and t.machine.block else None
    is_blocked = channels and channels % t.machine.block == 0
    slopes = per_channel(float_array(prelu.inputs[1]), channels) if channels and is_blocked else None

    def scaled(y: ir.Value, factors: np.ndarray) -> ir.Value:
        return t.before(prelu, "Conv", y, t.constant(factors.reshape(-1, 1, 1, 1)), group=channels)

    if slopes is None:
        below = t.before(prelu, "Mul", t.before(prelu, "Clip", x, t.constant(-np.inf), t.constant(0)), prelu.inputs[1])
    else:
        below = scaled(t.before(prelu, "Relu", scaled(x, -np.ones_like(slopes))), -slopes)
    t.substitute(prelu, t.before(prelu, "Add", below, t.before(prelu, "Relu", x)))
