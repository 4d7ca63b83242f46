"""Turns SpaceToBatch, Conv, BatchToSpace back into the dilated convolution that TensorFlow wrote that way."""

from __future__ import annotations

import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor, rewrites
from tftrt_py.lowering.optimize.layout import behind_transpose, transpose
from tftrt_py.lowering.optimize.nodes import operands
from tftrt_py.precision.edit import attr


@rewrites("Reshape")
def dilate(g: Editor, node: ir.Node) -> ir.Value | None:
    merge = g.mark(node.outputs[0], "BatchToSpace")
    if merge is None or not all(isinstance(block, int) for block in merge.settings):
        return None
    # A 1-D convolution is a 2-D one on an image of one row.
    squeeze = g.made_by(merge.input, "Squeeze")
    after = behind_transpose(g, operands(squeeze)[0] if squeeze else merge.input)
    conv = after and g.only_from(after[0], "Conv")
    before = conv and behind_transpose(g, operands(conv)[0])
    if not (after and conv and before) or attr(conv, "auto_pad") or any(attr(conv, "pads", ())):
        return None
    unsqueeze = g.made_by(before[0], "Unsqueeze")
    split = g.mark(operands(unsqueeze)[0] if unsqueeze else before[0], "SpaceToBatch")
    if split is None or split.settings != merge.settings or {*attr(conv, "strides"), *attr(conv, "dilations")} != {1}:
        return None
    rank = len(before[1])
    rows = [view and g.axes(view.inputs[1], rank) for view in (squeeze, unsqueeze)]
    dilations = [1] * bool(squeeze) + list(merge.settings)
    is_channels_last = (before[1], after[1]) == ([0, rank - 1, *range(1, rank - 1)], [0, *range(2, rank), 1])
    if rows not in ([None, None], [[1], [1]]) or len(dilations) != rank - 2 or not is_channels_last:
        return None
    if not _require_whole_blocks(g, split.input, split.settings):
        return None
    x = g.like(unsqueeze, split.input, unsqueeze.inputs[1]) if unsqueeze else split.input
    y = transpose(g, g.like(conv, transpose(g, x, before[1]), *conv.inputs[1:], dilations=dilations), after[1])
    return g.like(squeeze, y, squeeze.inputs[1]) if squeeze else y


def _require_whole_blocks(g: Editor, x: ir.Value, blocks: tuple[int, ...]) -> bool:
    """TensorFlow raises otherwise. False if that cannot be checked here."""
    sizes = (g.shape(x) or ())[1 : 1 + len(blocks)]
    if sizes and all(isinstance(n, int) and n % block == 0 for n, block in zip(sizes, blocks, strict=True)):
        return True
    if g.visit.node.graph is not g.graph:
        return False
    left = g.op("Mod", g.op("Shape", x, start=1, end=1 + len(blocks)), g.constant(blocks))
    g.require(g.op("Equal", g.op("ReduceSum", left, keepdims=0), g.constant(0)))
    return True
