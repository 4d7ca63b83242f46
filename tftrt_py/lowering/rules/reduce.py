"""Reductions over constant axes."""

from __future__ import annotations

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue, carrier
from tftrt_py.lowering.registry import FLOATS, INTEGERS, dims, lowers, rank, require_constant
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import ALL_NUMBERS, apply, as_float32, from_float32

# ONNX Runtime sums and multiplies integers in float64, and saturates where TensorFlow wraps.
_EXACT_BELOW = {"int32": 2**31 - 1, "int64": 2**52}


def require_entries(b: Builder, value: Value, axes: list[int]) -> None:
    """TensorFlow and the engines disagree on what a reduction of nothing gives."""
    sizes = dims(value)
    if any(sizes[axis] == 0 for axis in axes):
        raise Unsupported("it reduces an empty axis")
    dynamic = [axis for axis in axes if sizes[axis] is None]
    if dynamic and b.may_become_empty(value):
        b.require(apply(b, "Greater", b.vector([b.dim(value, axis) for axis in dynamic]), 0, dtype="int64"))


def require_no_nan(b: Builder, x: OnnxValue, axes: list[int], dtype: str) -> None:
    """For ops that compare entries, where the engines and TensorFlow each treat NaN in their own way."""
    if dtype in FLOATS and axes:
        total = b.op("ReduceSum", x, b.int64s(axes), keepdims=1)
        b.require(b.op("Not", b.op("IsNaN", total)))


def reduced(b: Builder, kind: str, x: OnnxValue, axes: list[int], dtype: str, keep: bool = False) -> OnnxValue:
    """TensorFlow's Sum, Prod, Max or Min, or its Mean of floats."""
    if not axes:
        return x

    def reduce(operand: OnnxValue) -> OnnxValue:
        return b.op(f"Reduce{kind}", operand, b.int64s(axes), keepdims=int(keep))

    if kind in ("Max", "Min"):
        require_no_nan(b, x, axes, dtype)
        return reduce(x)
    if dtype in FLOATS:
        return reduce(x)
    limit = _EXACT_BELOW[carrier(dtype)]
    if kind == "Sum" and dtype != "int64":
        return b.cast(reduce(b.cast(x, "int64")), dtype)
    # The margin covers the rounding of the estimate.
    b.require(apply(b, "Less", reduce(b.op("Abs", b.cast(x, "float32"))), 0.999 * limit))
    return reduce(x)


def _axes(node: Node) -> list[int]:
    count = rank(node.inputs[0])
    listed = require_constant(node.inputs[1], "the axes").ravel().tolist()
    axes = sorted({axis % count for axis in listed if -count <= axis < count})
    if len(axes) < len(listed):
        raise Unsupported("an axis is out of range or listed twice")
    return axes


def _reduce(b: Builder, node: Node, kind: str, x: OnnxValue, dtype: str) -> OnnxValue:
    return reduced(b, kind, x, _axes(node), dtype, node.attr("keep_dims"))


def _filled(b: Builder, node: Node, number: float) -> OnnxValue:
    """The result of reducing a tensor that is known to be empty."""
    x, axes = node.inputs[0], _axes(node)
    kept = [axis for axis in range(rank(x)) if node.attr("keep_dims") or axis not in axes]
    shape = b.vector([1 if axis in axes else b.dim(x, axis) for axis in kept])
    fill = b.constant(number, x.dtype)
    return b.op("Expand", fill, shape) if kept else fill


def of_nothing(op: str, dtype: str) -> float:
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
        return _filled(b, node, of_nothing(node.op, value.dtype))
    if node.op not in ("Sum", "Prod"):
        require_entries(b, value, axes)
    if node.op == "Prod" and axes and not node.attr("keep_dims") and sym.is_tracked(b, value):
        return sym.from_entries(b, [sym.product(sym.entries(b, value))], node.outputs[0])
    if node.op == "Mean" and value.dtype in INTEGERS:
        count = sym.maximum(sym.product([sym.size_of(b, value, axis) for axis in axes]), 1)
        total = _reduce(b, node, "Sum", b.cast(x, "int64"), "int64")
        return b.cast(b.op("Div", total, sym.scalar(b, count)), value.dtype)
    return _reduce(b, node, node.op, x, value.dtype)


@lowers("All", "Any", dtypes=None)
def logical_reduction(b: Builder, node: Node) -> OnnxValue:
    """The axes must be constant."""
    value = node.inputs[0]
    if 0 in dims(value):
        return _filled(b, node, node.op == "All")
    # Neither engine reduces bool, and a count is right for an empty tensor too.
    x = b.value(value) if node.op == "Any" else b.op("Not", b.value(value))
    count = _reduce(b, node, "Sum", b.cast(x, "float32"), "float32")
    return apply(b, "Greater" if node.op == "Any" else "Equal", count, 0)


@lowers("EuclideanNorm", dtypes=FLOATS)
def euclidean_norm(b: Builder, node: Node) -> OnnxValue:
    """The axes must be constant."""
    x = as_float32(b, node.inputs[0])
    total = _reduce(b, node, "Sum", b.op("Mul", x, x), "float32")
    return from_float32(b, b.op("Sqrt", total), node.attr("T"))


@lowers("L2Loss", dtypes=FLOATS)
def l2_loss(b: Builder, node: Node) -> OnnxValue:
    x = as_float32(b, node.inputs[0])
    total = reduced(b, "Sum", b.op("Mul", x, x), list(range(rank(node.inputs[0]))), "float32")
    return from_float32(b, apply(b, "Mul", total, 0.5), node.attr("T"))
