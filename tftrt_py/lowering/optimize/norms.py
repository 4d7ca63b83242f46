"""Recognises LayerNorm and RMSNorm."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor, rewrites
from tftrt_py.lowering.optimize.nodes import operands
from tftrt_py.lowering.optimize.polynomial import expand, is_weight, sources, weighted
from tftrt_py.lowering.optimize.shapes import reduced_axes
from tftrt_py.precision.edit import attr

_CANONICAL = "tftrt.canonical"


class _Spread(NamedTuple):
    """A root mean square of x over its last axes, about `mean` or else about 0."""

    x: ir.Value
    mean: ir.Value | None
    sizes: tuple[int, ...]
    epsilon: float


@rewrites("Add", "Sub", "Mul", "Div")
def fuse_norm(g: Editor, node: ir.Node) -> ir.Value | None:
    [result] = node.outputs
    for sqrt in sources(g, node, "Sqrt"):
        spread = None if _CANONICAL in sqrt.meta else _spread(g, operands(sqrt)[0])
        if spread and g.rank(spread.x) == g.rank(result) and (y := _fuse(g, result, sqrt.outputs[0], spread)):
            return y
    return None


def _fuse(g: Editor, result: ir.Value, root: ir.Value, spread: _Spread) -> ir.Value | None:
    """For a result that is (x - mean) / root * scale + shift. The scale and shift are folded in later."""
    x, mean = spread.x, spread.mean
    terms = expand(g, result, (x, mean or x, root)) or {}
    leading = {(x, 1), (root, -1)}
    main = next((key for key in terms if key >= leading), None)
    if main is None:
        return None
    scale, factor = main - leading, terms.pop(main)
    if mean and terms.pop(scale | {(mean, 1), (root, -1)}, None) != -factor:
        return None
    if len(terms) > 1 or not all(is_weight(g, key) for key in (scale, *terms)):
        return None
    y = g.op("Mul", _layer_norm(g, spread) if mean else _rms_norm(g, spread), weighted(g, scale, factor))
    for shift, amount in terms.items():
        y = g.op("Add", y, weighted(g, shift, amount))
    return y


def _layer_norm(g: Editor, spread: _Spread) -> ir.Value:
    ones = g.constant(np.ones(spread.sizes), spread.x.dtype)
    return g.op("LayerNormalization", spread.x, ones, axis=-len(spread.sizes), epsilon=spread.epsilon)


def _rms_norm(g: Editor, spread: _Spread) -> ir.Value:
    """Opset 20 has no op for it. This is the sequence that TensorRT and ONNX Runtime fuse."""
    x, axes = spread.x, g.constant(range(-len(spread.sizes), 0))
    mean_square = g.op("ReduceMean", g.op("Pow", x, g.constant(2, x.dtype)), axes)
    root = g.op("Sqrt", g.op("Add", mean_square, g.constant(spread.epsilon, x.dtype)))
    g.visit.emitted[-1].meta[_CANONICAL] = True
    return g.op("Div", x, root)


def _spread(g: Editor, value: ir.Value) -> _Spread | None:
    variance, epsilon = _beside_number(g, value, "Add")
    if epsilon is None or not 0 < epsilon < math.inf:
        return None
    clamped, floor = _beside_number(g, variance, "Max")
    variance = clamped if floor == 0 else variance
    correction = None
    if difference := g.made_by(variance, "Sub"):
        variance, correction = operands(difference)[0], _square_root(g, operands(difference)[1])
    squares, sizes = _averaged(g, variance) or (None, ())
    x = squares and _square_root(g, squares)
    if x is None or (difference and (correction is None or _averaged(g, correction) != (x, sizes))):
        return None
    if (centring := g.made_by(x, "Sub")) and _averaged(g, operands(centring)[1]) == (
        centring.inputs[0],
        sizes,
    ):
        x, correction = operands(centring)
    return _Spread(x, correction, sizes, epsilon)


def _beside_number(g: Editor, value: ir.Value, op: str) -> tuple[ir.Value, float | None]:
    node = g.made_by(value, op)
    if node is None or len(node.inputs) != 2:
        return value, None
    x, other = operands(node)
    return (x, g.number(other)) if g.number(x) is None else (other, g.number(x))


def _square_root(g: Editor, value: ir.Value) -> ir.Value | None:
    node = g.made_by(value, "Mul", "Pow")
    if node is None:
        return None
    x, other = operands(node)
    return x if (other is x if node.op_type == "Mul" else g.number(other) == 2) else None


def _averaged(g: Editor, value: ir.Value) -> tuple[ir.Value, tuple[int, ...]] | None:
    """The tensor whose mean over some static last axes this is, and their sizes."""
    node = g.made_by(value, "ReduceMean")
    shape = node and g.shape(operands(node)[0])
    if node is None or not shape or not attr(node, "keepdims", 1):
        return None
    axes = reduced_axes(g, node, len(shape)) or []
    sizes = tuple(size for axis in axes if isinstance(size := shape[axis], int) and size)
    is_trailing = len(shape) > len(sizes) > 0 and axes == list(range(len(shape)))[-len(sizes) :]
    return (operands(node)[0], sizes) if is_trailing else None
