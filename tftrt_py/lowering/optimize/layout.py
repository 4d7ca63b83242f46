"""Moves transposes down the graph, so that the one after a convolution meets the one before the next."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor, rewrites
from tftrt_py.lowering.optimize.nodes import ELEMENTWISE, REDUCTIONS, operands, optional
from tftrt_py.lowering.optimize.shapes import reduced_axes, sliced_axes
from tftrt_py.lowering.optimize.sizes import Sizes, with_rank
from tftrt_py.precision.edit import attr

Perm = Sequence[int]

_SETTLED = "tftrt.settled"
_FEW_CHANNELS = 4


def transpose(g: Editor, x: ir.Value, perm: Perm) -> ir.Value:
    return x if list(perm) == sorted(perm) else g.op("Transpose", x, perm=list(perm))


def settle(result: ir.Value) -> ir.Value:
    """Keeps transposes from passing the elementwise op that gives this result."""
    result.meta[_SETTLED] = True
    return result


def behind_transpose(g: Editor, value: ir.Value) -> tuple[ir.Value, list[int]] | None:
    node = g.made_by(value, "Transpose")
    perm = node and attr(node, "perm")
    return (operands(node)[0], list(perm)) if node and perm else None


def _movable(g: Editor, value: ir.Value) -> tuple[ir.Value, list[int]] | None:
    return None if g.is_fixed(value) else behind_transpose(g, value)


def _inverse(perm: Perm) -> list[int]:
    return np.argsort(perm).tolist()


def _moves_nothing(shape: Sizes | None, perm: Perm) -> bool:
    order = [axis for axis in perm if shape is None or shape[axis] != 1]
    return order == sorted(order)


def _without(perm: Perm, source_axes: Sequence[int]) -> list[int]:
    """The permutation once these axes of its input are gone."""
    kept = [axis for axis in perm if axis not in source_axes]
    return [sorted(kept).index(axis) for axis in kept]


@rewrites("Transpose")
def merge_transposes(g: Editor, node: ir.Node) -> ir.Value | None:
    perm, [x] = attr(node, "perm"), operands(node)
    if perm is None:
        return None
    if inner := behind_transpose(g, x):
        return transpose(g, inner[0], [inner[1][axis] for axis in perm])
    return x if list(perm) == sorted(perm) else None


@rewrites("Transpose")
def reshape_for_transpose(g: Editor, node: ir.Node) -> ir.Value | None:
    """Moving only axes of size 1 needs no copy."""
    perm, [x], shape = attr(node, "perm"), operands(node), g.shape(node.outputs[0])
    if perm is None or shape is None or g.is_fixed(x) or not _moves_nothing(g.shape(x), perm):
        return None
    return g.reshape(x, shape)


@rewrites(*ELEMENTWISE, "Concat")
def pass_join(g: Editor, node: ir.Node) -> ir.Value | None:
    if attr(node, "to") == ir.DataType.UINT8:
        return None  # TensorRT has uint8 only at the boundary.
    rank = g.rank(node.outputs[0])
    values = [x for x in node.inputs if x is not None]
    found = [pair for x in values if (pair := _movable(g, x)) and len(pair[1]) == rank]
    if not found or _SETTLED in node.outputs[0].meta or any(g.shape(x) is None for x in values):
        return None
    _, perm = min(found, key=lambda pair: _moves_nothing(g.shape(pair[0]), pair[1]))
    back = _inverse(perm)
    added = sum(not _is_free(g, x, back) for x in values)
    if added > (len(node.outputs[0].uses()) == 1 and _is_transposed_anyway(node.outputs[0], back)):
        return None
    axis = {"axis": perm[attr(node, "axis")]} if node.op_type == "Concat" else {}
    y = g.like(node, *(x and _untransposed(g, x, back) for x in node.inputs), **axis)
    # Or the transposes on its other inputs would pass it in turn, without end.
    return transpose(g, settle(y), perm)


@rewrites("Transpose")
def lift_over_scaling(g: Editor, node: ir.Node) -> ir.Value | None:
    """Scaling an image's few channels is many times faster once they come first."""
    perm, [x] = list(attr(node, "perm", ())), operands(node)
    scaling = None if g.is_fixed(x) else g.only_from(x, "Add", "Sub", "Mul", "Div")
    channels = (g.shape(x) or [None])[-1]
    if scaling is None or perm != [0, 3, 1, 2] or not (isinstance(channels, int) and channels <= _FEW_CHANNELS):
        return None
    if [g.rank(y) for y in operands(scaling) if not g.is_fixed(y)] != [4]:
        return None
    return g.like(scaling, *(_untransposed(g, y, perm) for y in operands(scaling)))


def _is_transposed_anyway(x: ir.Value, perm: Perm) -> bool:
    return any(user.op_type == "Transpose" and list(attr(user, "perm", ())) == perm for user, _ in x.uses())


def _is_free(g: Editor, x: ir.Value, back: Perm) -> bool:
    """Whether transposing it adds no work."""
    if g.is_fixed(x) or _moves_nothing(with_rank(g.shape(x) or (), len(back)), back):
        return True
    inner = behind_transpose(g, x)
    return (inner is not None and _inverse(inner[1]) == back) or _is_transposed_anyway(x, back)


def _untransposed(g: Editor, x: ir.Value, back: Perm) -> ir.Value:
    shape = g.shape(x) or ()
    missing = len(back) - len(shape)
    if missing and all(size == 1 for size in shape):
        return x
    return transpose(g, g.op("Unsqueeze", x, g.constant(range(missing))) if missing else x, back)


@rewrites(*REDUCTIONS, "ArgMax", "ArgMin", "Squeeze")
def pass_reduction(g: Editor, node: ir.Node) -> ir.Value | None:
    if (found := _movable(g, operands(node)[0])) is None:
        return None
    x, perm = found
    squeezes = node.op_type == "Squeeze"
    axes = g.axes(optional(node, 1), len(perm)) if squeezes else reduced_axes(g, node, len(perm))
    if not axes:
        return None
    moved = sorted(perm[axis] for axis in axes)
    y = g.like(node, x, axis=moved[0]) if node.op_type.startswith("Arg") else g.like(node, x, g.constant(moved))
    return transpose(g, y, perm if attr(node, "keepdims", not squeezes) else _without(perm, moved))


@rewrites("Unsqueeze")
def pass_unsqueeze(g: Editor, node: ir.Node) -> ir.Value | None:
    found, axes = _movable(g, operands(node)[0]), g.integers(node.inputs[1])
    if found is None or axes is None or len(axes) != 1:
        return None
    x, perm = found
    axis = axes[0] % (len(perm) + 1)
    # The new axis stays in front of the one that follows it.
    place = perm[axis] if axis < len(perm) else axis
    grown = [old + (old >= place) for old in perm]
    return transpose(g, g.like(node, x, g.constant([place])), [*grown[:axis], place, *grown[axis:]])


@rewrites("Slice")
def pass_slice(g: Editor, node: ir.Node) -> ir.Value | None:
    found = _movable(g, operands(node)[0])
    axes = found and sliced_axes(g, node, len(found[1]))
    if not found or not axes:
        return None
    x, perm = found
    y = g.like(node, x, *node.inputs[1:3], g.constant([perm[axis] for axis in axes]), *node.inputs[4:])
    return transpose(g, y, perm)


@rewrites("Split", "Gather", "Softmax", "LogSoftmax")
def pass_axis_op(g: Editor, node: ir.Node) -> Sequence[ir.Value] | None:
    if (found := _movable(g, operands(node)[0])) is None:
        return None
    x, perm = found
    normalizes = node.op_type.endswith("Softmax")
    axis = perm[attr(node, "axis", -1 if normalizes else 0)]
    index_rank = g.rank(operands(node)[1]) if node.op_type == "Gather" else 1
    # These are fast only along the last axis, and only along another.
    is_slow = axis != len(perm) - 1 if normalizes else node.op_type == "Gather" and axis == len(perm) - 1
    if is_slow or index_rank not in (0, 1):
        return None
    outputs = g.copy(node, x, *node.inputs[1:], axis=axis).outputs
    return [transpose(g, y, perm if index_rank else _without(perm, [axis])) for y in outputs]


@rewrites("Pad", "Tile", "Resize")
def pass_per_axis_op(g: Editor, node: ir.Node) -> ir.Value | None:
    """For ops whose other inputs are vectors with an entry, or two, for each axis."""
    found = _movable(g, operands(node)[0])
    if found is None or attr(node, "axes") or (node.op_type == "Pad" and optional(node, 3)):
        return None
    x, perm = found
    back, inputs = _inverse(perm), list(node.inputs[1:])
    if node.op_type == "Resize" and perm != [0, *range(2, len(perm)), 1]:
        return None  # Backends resize only some axes.
    if node.op_type == "Pad" and attr(node, "mode", "constant") != "constant" and perm[0] != 0:
        return None
    for slot, vector in enumerate(inputs[:1] if node.op_type == "Pad" else inputs):
        if vector is not None and g.shape(vector) != (0,):
            is_pairs = node.op_type == "Pad" or (node.op_type == "Resize" and slot == 0)
            order = back + [len(back) + axis for axis in back] if is_pairs else back
            inputs[slot] = g.op("Gather", vector, g.constant(order))
    return transpose(g, g.like(node, x, *inputs), perm)


@rewrites("Shape")
def pass_shape(g: Editor, node: ir.Node) -> ir.Value | None:
    if (found := _movable(g, operands(node)[0])) is None:
        return None
    x, perm = found
    axes = perm[attr(node, "start") : attr(node, "end")]
    if len(axes) == 1:
        return g.like(node, x, start=axes[0], end=axes[0] + 1)
    return g.op("Gather", g.like(node, x, start=None, end=None), g.constant(axes))
