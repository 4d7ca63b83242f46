"""Folds a Pad of zeros into the convolution or pool that reads it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor, rewrites
from tftrt_py.lowering.optimize.layout import behind_transpose, transpose
from tftrt_py.lowering.optimize.nodes import operands, optional
from tftrt_py.precision.edit import attr


@rewrites("Conv", "MaxPool")
def fold_pad(g: Editor, node: ir.Node) -> ir.Value | None:
    x, kernel = operands(node)[0], attr(node, "kernel_shape")
    if not kernel or attr(node, "auto_pad"):
        return None
    rank = len(kernel) + 2
    x, perm = behind_transpose(g, x) or (x, list(range(rank)))
    pad = g.made_by(x, "Pad")
    if pad is None or attr(pad, "mode", "constant") != "constant" or optional(pad, 3) is not None:
        return None
    amounts = g.integers(pad.inputs[1])
    if not amounts or min(amounts) < 0 or (optional(pad, 2) is not None and g.number(pad.inputs[2]) != 0):
        return None
    if any(amounts[side + axis] for side in (0, rank) for axis in perm[:2]):
        return None
    added = [amounts[side + axis] for side in (0, rank) for axis in perm[2:]]
    pads = [old + new for old, new in zip(attr(node, "pads", [0] * len(added)), added, strict=True)]
    source = operands(pad)[0]
    if node.op_type == "MaxPool":
        # A pool ignores its own padding, which is the same as zeros if no entry is below 0.
        fits = all(amount < size for amount, size in zip(pads, [*kernel, *kernel], strict=True))
        if not (fits and g.made_by(source, "Relu")):
            return None
    return g.like(node, transpose(g, source, perm), *node.inputs[1:], pads=pads)


@rewrites("Slice")
def fold_crop(g: Editor, node: ir.Node) -> ir.Value | None:
    """Cutting off the last rows of a convolution's result is padding its input less."""
    conv = g.only_from(operands(node)[0], "Conv")
    whole, kept = g.shape(operands(node)[0]), g.shape(node.outputs[0])
    if not (conv and whole and kept and attr(conv, "pads")) or whole[:2] != kept[:2] or 0 in kept:
        return None
    steps = [1] if optional(node, 4) is None else g.integers(node.inputs[4])
    if set(g.integers(node.inputs[1]) or ()) != {0} or {*(steps or [0]), *attr(conv, "strides", ())} != {1}:
        return None
    pads = list(attr(conv, "pads"))
    for index, (had, has) in enumerate(zip(whole[2:], kept[2:], strict=True), len(whole) - 2):
        if isinstance(had, int) and isinstance(has, int):
            pads[index] -= had - has
        elif had != has:
            return None
    return g.like(conv, *conv.inputs, pads=pads) if min(pads) >= 0 else None


@rewrites("Shape")
def measure_before_pad(g: Editor, node: ir.Node) -> ir.Value | None:
    """Or a Pad that was folded would still run, only to have its size read."""
    pad = g.made_by(operands(node)[0], "Pad")
    amounts = pad and optional(pad, 3) is None and g.integers(pad.inputs[1])
    if not pad or not amounts:
        return None
    growth = np.reshape(amounts, (2, -1)).sum(axis=0)[attr(node, "start") : attr(node, "end")]
    return g.op("Add", g.like(node, pad.inputs[0]), g.constant(growth))
