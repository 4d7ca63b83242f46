"""Reductions over constant axes."""

from __future__ import annotations

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.arithmetic import ALL_NUMBERS, apply, as_float32, from_float32, positive_axis
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import FLOATS, INTEGERS, dims, lowers, rank, require_constant

# These can make an empty tensor from one that is not. An engine's own inputs are never empty.
_MAY_EMPTY = frozenset(
    ("Slice", "StridedSlice", "SplitV", "Range", "Fill", "Tile", "BroadcastTo", "Where", "OneHot", "TopKV2")
    + (
        "ScatterNd",
        "DynamicPartition",
        "Bincount",
        "BatchToSpaceND",
        "If",
        "StatelessIf",
        "While",
        "StatelessWhile",
    )
)
_MAY_EMPTY_FAMILIES = ("NonMaxSuppression", "TensorList", "TensorArray", "UnsortedSegment")


def _may_be_empty(value: Value) -> bool:
    pending, seen = [value], {value}
    while pending:
        node = pending.pop().producer
        if node.op in _MAY_EMPTY or node.op.startswith(_MAY_EMPTY_FAMILIES):
            return True
        sources = {x for x in node.inputs if x not in seen and (x.shape is None or None in x.shape)}
        seen |= sources
        pending += sources
    return False


def require_entries(b: Builder, value: Value, axes: list[int]) -> None:
    """TensorFlow and the engines disagree on what a reduction of nothing gives."""
    sizes = dims(value)
    if any(sizes[axis] == 0 for axis in axes):
        raise Unsupported("it reduces an empty axis")
    dynamic = [axis for axis in axes if sizes[axis] is None]
    if dynamic and _may_be_empty(value):
        b.require(apply(b, "Greater", b.vector([b.dim(value, axis) for axis in dynamic]), 0, dtype="int64"))


def _axes(node: Node) -> list[int]:
    x, axes = node.inputs
    listed = [positive_axis(axis, rank(x)) for axis in require_constant(axes, "the axes").ravel()]
    if len(set(listed)) < len(listed):
        raise Unsupported("an axis is listed twice")
    return sorted(listed)


def _reduce(b: Builder, node: Node, op: str, x: OnnxValue) -> OnnxValue:
    axes = _axes(node)
    return b.op(op, x, b.int64s(axes), keepdims=int(node.attr("keep_dims"))) if axes else x


def _filled(b: Builder, node: Node, number: float) -> OnnxValue:
    """The result of reducing a tensor that is known to be empty."""
    x, axes = node.inputs[0], _axes(node)
    kept = [axis for axis in range(rank(x)) if node.attr("keep_dims") or axis not in axes]
    shape = b.vector([1 if axis in axes else b.dim(x, axis) for axis in kept])
    fill = b.constant(number, x.dtype)
    return b.op("Expand", fill, shape) if kept else fill


def _of_nothing(op: str, dtype: str) -> float:
    if op in ("Max", "Min"):
        low, high = (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return low if op == "Max" else high
    if op == "Mean" and dtype in FLOATS:
        return np.nan
    return op in ("Prod", "All")


@lowers("Sum", "Prod", "Max", "Min", dtypes=ALL_NUMBERS)
@lowers("Mean", dtypes=FLOATS + INTEGERS)
def reduction(b: Builder, node: Node) -> OnnxValue:
    """The axes must be constant."""
    value = node.inputs[0]
    x, axes = b.value(value), _axes(node)
    if 0 in dims(value):
        return _filled(b, node, _of_nothing(node.op, value.dtype))
    if node.op not in ("Sum", "Prod"):
        require_entries(b, value, axes)
    return _reduce(b, node, f"Reduce{node.op}", x)


@lowers("All", "Any", dtypes=None)
def logical_reduction(b: Builder, node: Node) -> OnnxValue:
    """The axes must be constant."""
    value = node.inputs[0]
    if 0 in dims(value):
        return _filled(b, node, node.op == "All")
    # Neither engine reduces bool, and a count is right for an empty tensor too.
    x = b.value(value) if node.op == "Any" else b.op("Not", b.value(value))
    count = _reduce(b, node, "ReduceSum", b.cast(x, "int32"))
    return apply(b, "Greater" if node.op == "Any" else "Equal", count, 0, dtype="int32")


@lowers("EuclideanNorm", dtypes=FLOATS)
def euclidean_norm(b: Builder, node: Node) -> OnnxValue:
    """The axes must be constant."""
    x = as_float32(b, node.inputs[0])
    return from_float32(b, b.op("Sqrt", _reduce(b, node, "ReduceSum", b.op("Mul", x, x))), node.attr("T"))


@lowers("L2Loss", dtypes=FLOATS)
def l2_loss(b: Builder, node: Node) -> OnnxValue:
    x = as_float32(b, node.inputs[0])
    squares = b.op("Mul", x, x)
    total = b.op("ReduceSum", squares, keepdims=0) if rank(node.inputs[0]) else squares
    return from_float32(b, apply(b, "Mul", total, 0.5), node.attr("T"))
