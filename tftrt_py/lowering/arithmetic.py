"""Small pieces of arithmetic, and checks on shapes, that several rules share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import INTEGERS, NARROW, NUMBERS, dims, lowers

ALL_INTEGERS = INTEGERS + NARROW
ALL_NUMBERS = NUMBERS + NARROW

Formula = Callable[..., OnnxValue]


def lowers_in_float32(*ops: str, dtypes: tuple[str, ...]) -> Callable[[Formula], Formula]:
    """Registers `formula(b, *inputs)`, whose steps would overflow or lose digits in 16 bits."""

    def register(formula: Formula) -> Formula:
        def rule(b: Builder, node: Node) -> OnnxValue:
            result = formula(b, *(as_float32(b, value) for value in node.inputs))
            return from_float32(b, result, node.outputs[0].dtype)

        rule.__doc__ = formula.__doc__
        lowers(*ops, dtypes=dtypes)(rule)
        return formula

    return register


def as_float32(b: Builder, value: Value) -> OnnxValue:
    return b.value(value) if value.dtype == "float32" else b.cast(b.value(value), "float32")


def from_float32(b: Builder, x: OnnxValue, dtype: str) -> OnnxValue:
    return x if dtype == "float32" else b.cast(x, dtype)


def apply(b: Builder, op: str, *operands: OnnxValue | float, dtype: str = "float32") -> OnnxValue:
    """Emits an op, some of whose operands are plain numbers of this type."""
    return b.op(op, *(x if isinstance(x, OnnxValue) else b.constant(x, dtype) for x in operands))


def polynomial(b: Builder, x: OnnxValue, coefficients: Sequence[float]) -> OnnxValue:
    """In float32, with the constant term first."""
    total = b.constant(coefficients[-1], "float32")
    for coefficient in reversed(coefficients[:-1]):
        total = apply(b, "Add", b.op("Mul", total, x), coefficient)
    return total


def choose(b: Builder, condition: OnnxValue, yes: OnnxValue, no: OnnxValue, dtype: str) -> OnnxValue:
    if dtype != "bool":
        return b.op("Where", condition, yes, no)
    # ONNX Runtime has no Where for bool.
    return b.op("Or", b.op("And", condition, yes), b.op("And", b.op("Not", condition), no))


def clamp(b: Builder, x: OnnxValue, low: OnnxValue | float, high: OnnxValue | float, dtype: str) -> OnnxValue:
    return apply(b, "Max", apply(b, "Min", x, high, dtype=dtype), low, dtype=dtype)


def unsqueeze(b: Builder, x: OnnxValue, axes: Iterable[int]) -> OnnxValue:
    axes = list(axes)
    return b.op("Unsqueeze", x, b.int64s(axes)) if axes else x


def positive_axis(axis: int | np.ndarray, rank: int) -> int:
    if np.size(axis) != 1 or not -rank <= (number := np.asarray(axis).item()) < rank:
        raise Unsupported("its axis is out of range")
    return int(number % rank)


def require_same_size(b: Builder, x: Value, x_axis: int, y: Value, y_axis: int) -> None:
    """For ops that raise in TensorFlow where ONNX would broadcast a size of 1."""
    sizes = dims(x)[x_axis], dims(y)[y_axis]
    if None not in sizes:
        if sizes[0] != sizes[1]:
            raise Unsupported("the shapes of its inputs do not agree")
    elif (x, x_axis) != (y, y_axis):
        b.require(b.op("Equal", b.dim(x, x_axis), b.dim(y, y_axis)))


def require_same_shape(b: Builder, x: Value, y: Value) -> None:
    if len(dims(x)) != len(dims(y)):
        raise Unsupported("the ranks of its inputs do not agree")
    for axis in range(len(dims(x))):
        require_same_size(b, x, axis, y, axis)
