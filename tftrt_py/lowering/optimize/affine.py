"""Folds constant scales and shifts, such as a batch norm, into the op before them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor, rewrites
from tftrt_py.lowering.optimize.nodes import CONVOLUTIONS, VIEWS, operands, optional
from tftrt_py.lowering.optimize.sizes import Sizes, product, with_rank
from tftrt_py.precision.edit import attr

_LAYERS = (*CONVOLUTIONS, "MatMul", "LayerNormalization")


@rewrites("Add", "Sub", "Mul", "Div")
def fold_affine(g: Editor, node: ir.Node) -> ir.Value | None:
    x, constant = operands(node)
    if node.op_type in ("Add", "Mul") and g.is_fixed(x):
        x, constant = constant, x
    # In half precision, a scaled weight could overflow or vanish.
    if not g.is_fixed(constant) or g.is_fixed(x) or constant.dtype != ir.DataType.FLOAT:
        return None
    view = g.only_from(x, *VIEWS)
    source = operands(view)[0] if view else x
    layer, bias = _layer(g, source)
    inner, outer = g.shape(source), g.shape(x)
    if layer is None or inner is None or outer is None or not g.is_fixed(operands(layer)[1]):
        return None
    axis = 1 if layer.op_type in CONVOLUTIONS else len(inner) - 1
    shifts = node.op_type in ("Add", "Sub")
    is_plain_bias = layer.op_type == "MatMul" and not view and not bias and g.shape(constant) == inner[-1:]
    if (node.op_type == "Add" and x is node.inputs[0] and is_plain_bias) or not (
        shifts or _is_safe_scale(g, node, constant)
    ):
        return None
    vector = _per_channel(g, constant, outer, inner[axis:])
    if vector is None:
        return None

    weights = operands(layer)[1]
    if shifts:
        bias = g.like(node, bias, vector) if bias else g.op("Neg", vector) if node.op_type == "Sub" else vector
    else:
        if layer.op_type == "ConvTranspose" and attr(layer, "group", 1) > 1:
            return None
        trailing = len(inner) - 1 - (layer.op_type == "ConvTranspose") if layer.op_type in CONVOLUTIONS else 0
        weights = g.like(node, weights, g.op("Reshape", vector, g.constant([-1] + [1] * trailing)))
        bias = bias and g.like(node, bias, vector)
    if layer.op_type == "MatMul":
        y = g.like(layer, layer.inputs[0], weights)
        y = g.op("Add", y, bias) if bias else y
    else:
        y = g.like(layer, layer.inputs[0], weights, *([bias] if bias else []))
    return g.like(view, y, *view.inputs[1:]) if view else y


def _layer(g: Editor, value: ir.Value) -> tuple[ir.Node | None, ir.Value | None]:
    """The op with weights that gives this value to one reader, and its bias."""
    if add := g.only_from(value, "Add"):
        x, bias = operands(add)
        layer = g.only_from(x, "MatMul")
        if g.shape(bias) != (g.shape(x) or ())[-1:]:
            return None, None
    else:
        layer = g.only_from(value, *_LAYERS)
        bias = layer and optional(layer, 2)
    if layer is None or (bias and not g.is_fixed(bias)):
        return None, None
    weight_rank = {"MatMul": 2, "LayerNormalization": 1}.get(layer.op_type)
    return (layer, bias) if weight_rank in (None, g.rank(operands(layer)[1])) else (None, None)


def _is_safe_scale(g: Editor, node: ir.Node, constant: ir.Value) -> bool:
    """A sum of infinite products is NaN where the product of the sum is infinite."""
    array = g.array(constant)
    return array is not None and bool(np.isfinite(array).all() and (node.op_type == "Mul" or array.all()))


def _per_channel(g: Editor, constant: ir.Value, shape: Sizes, tail: Sizes) -> ir.Value | None:
    """The constant as a vector, if it varies only along the channels of a tensor of this shape.

    `tail` is the channel axis and those after it, before any reshape.
    """
    channels, own = tail[0], g.shape(constant)
    if own is None or len(own) > len(shape) or not isinstance(channels, int):
        return None
    if (number := g.number(constant)) is not None:
        return g.constant(np.full(channels, number), constant.dtype)
    own = with_rank(own, len(shape))
    varying = [axis for axis, size in enumerate(own) if size != 1]
    if not varying or product(own) != channels:
        return None
    start, stop = varying[0], varying[-1] + 1
    if own[start:stop] != shape[start:stop] or product(shape[stop:]) != product(tail[1:]):
        return None
    return g.reshape(constant, (channels,))


@rewrites("Add")
def fuse_batch_norm(g: Editor, node: ir.Node) -> ir.Value | None:
    """For one that follows no convolution. As one op, it can run in the layout of those around it."""
    scaled, shift = operands(node)
    mul, shape = g.only_from(scaled, "Mul"), g.shape(node.outputs[0])
    if mul is None or shape is None or len(shape) != 4 or shift.dtype != ir.DataType.FLOAT:
        return None
    x, scale = operands(mul)
    if (
        g.is_fixed(x)
        or g.shape(x) != shape
        or any(g.array(v) is None or g.number(v) is not None for v in (scale, shift))
    ):
        return None
    scale, shift = (_per_channel(g, vector, shape, shape[1:]) for vector in (scale, shift))
    if scale is None or shift is None or not isinstance(channels := shape[1], int):
        return None
    mean, variance = (g.constant(np.full(channels, n), shift.dtype) for n in (0, 1))
    return g.op("BatchNormalization", x, scale, shift, mean, variance, epsilon=0.0)
