"""Recognises the hard sigmoid and hard swish of mobile networks, which fuse into a convolution."""

from __future__ import annotations

import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor, rewrites
from tftrt_py.lowering.optimize.nodes import operands, optional
from tftrt_py.lowering.optimize.polynomial import expand, is_close, sources, term


@rewrites("Mul", "Div")
def fuse_hard_sigmoid(g: Editor, node: ir.Node) -> ir.Value | None:
    """For relu6(x + 3) / 6, alone or times x."""
    [result] = node.outputs
    for clip in sources(g, node, "Clip"):
        if (g.number(optional(clip, 1)), g.number(optional(clip, 2))) != (0, 6):
            continue
        shift = g.made_by(operands(clip)[0], "Add")
        if shift is None or g.number(shift.inputs[1]) != 3 or g.rank(operands(shift)[0]) != g.rank(result):
            continue
        x, [ramp] = operands(shift)[0], clip.outputs
        found = expand(g, result, (x, ramp))
        if is_close(found, {term(x, ramp): 1 / 6}):
            return g.op("HardSwish", x)
        if is_close(found, {term(ramp): 1 / 6}):
            return g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)
    return None
