"""Small pieces of arithmetic, and checks on shapes, that several rules share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import INTEGERS, NARROW, NUMBERS, lowers
from tftrt_py.lowering.rules import symbolic as sym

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


def require_same_size(b: Builder, x: Value, x_axis: int, y: Value, y_axis: int) -> None:
    """For ops that raise in TensorFlow where ONNX would broadcast a size of 1."""
    sym.require_same_sizes(b, [sym.size_of(b, x, x_axis)], [sym.size_of(b, y, y_axis)])


def require_same_shape(b: Builder, x: Value, y: Value) -> None:
    sym.require_same_sizes(b, sym.sizes_of(b, x), sym.sizes_of(b, y))
