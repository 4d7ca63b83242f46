"""Functions that ONNX lacks, by formulas that keep their digits near zero and in the tails."""

from __future__ import annotations

import math

import numpy as np

from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import Builder, Mark, OnnxValue
from tftrt_py.lowering.registry import FLOATS, lowers
from tftrt_py.lowering.rules.arithmetic import apply, as_float32, from_float32, lowers_in_float32, polynomial

# Below this size a series takes over from the plain formula.
_NEAR_ZERO = 0.25


def _fit_erfc() -> list[float]:
    """The polynomial p for which erfc(x) = t * exp(p(t) - x * x), where t = 2 / (2 + x) and 0 <= x <= 11."""
    t = np.linspace(2 / 13, 1, 200)
    x = 2 / t - 2
    exponent = np.log([math.erfc(point) for point in x]) + x * x - np.log(t)
    return np.polynomial.polynomial.polyfit(t, exponent, 9).round(9).tolist()


_ERFC = _fit_erfc()


@lowers("Erfc", dtypes=FLOATS)
def erfc(b: Builder, node: Node) -> OnnxValue:
    [value] = node.inputs
    x = as_float32(b, value)
    t = apply(b, "Div", 2, apply(b, "Add", b.op("Abs", x), 2))
    tail = b.op("Mul", t, b.op("Exp", b.op("Sub", polynomial(b, t, _ERFC), b.op("Mul", x, x))))
    both_sides = b.op("Where", apply(b, "Less", x, 0), apply(b, "Sub", 2, tail), tail)
    return Mark("Erfc", b.value(value)).on(from_float32(b, both_sides, value.dtype))


def _near_zero(b: Builder, x: OnnxValue, series: OnnxValue, elsewhere: OnnxValue) -> OnnxValue:
    return b.op("Where", apply(b, "Less", b.op("Abs", x), _NEAR_ZERO), series, elsewhere)


@lowers_in_float32("Log1p", dtypes=FLOATS)
def log1p(b: Builder, x: OnnxValue) -> OnnxValue:
    # log(1 + x) is 2 * atanh(s).
    s = b.op("Div", x, apply(b, "Add", x, 2))
    series = b.op("Mul", s, polynomial(b, b.op("Mul", s, s), [2, 2 / 3, 2 / 5, 2 / 7]))
    return _near_zero(b, x, series, b.op("Log", apply(b, "Add", x, 1)))


@lowers_in_float32("Expm1", dtypes=FLOATS)
def expm1(b: Builder, x: OnnxValue) -> OnnxValue:
    series = b.op("Mul", x, polynomial(b, x, [1 / math.factorial(n) for n in range(1, 8)]))
    return _near_zero(b, x, series, apply(b, "Sub", b.op("Exp", x), 1))


def has_minus_sign(b: Builder, x: OnnxValue) -> OnnxValue:
    """True for -0.0 too, whose reciprocal is negative."""
    return apply(b, "Less", b.op("Add", x, b.op("Reciprocal", x)), 0)


@lowers_in_float32("Atan2", dtypes=FLOATS)
def atan2(b: Builder, y: OnnxValue, x: OnnxValue) -> OnnxValue:
    height, width = b.op("Abs", y), b.op("Abs", x)
    # The quotient of two zeros or of two infinities is not a number.
    diagonal = b.op("Where", b.op("Equal", height, width), b.op("Sign", height), b.op("Div", height, width))
    angle = b.op("Atan", diagonal)
    angle = b.op("Where", has_minus_sign(b, x), apply(b, "Sub", math.pi, angle), angle)
    return b.op("Mul", angle, apply(b, "Where", has_minus_sign(b, y), -1, 1))


def _times_or_zero(b: Builder, op: str, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    return apply(b, "Where", apply(b, "Equal", x, 0), 0, b.op(op, x, y))


@lowers_in_float32("Xdivy", dtypes=FLOATS)
def xdivy(b: Builder, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    return _times_or_zero(b, "Div", x, y)


@lowers_in_float32("Xlogy", dtypes=FLOATS)
def xlogy(b: Builder, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    return _times_or_zero(b, "Mul", x, b.op("Log", y))


@lowers_in_float32("Xlog1py", dtypes=FLOATS)
def xlog1py(b: Builder, x: OnnxValue, y: OnnxValue) -> OnnxValue:
    return _times_or_zero(b, "Mul", x, log1p(b, y))


def _reflected(b: Builder, x: OnnxValue) -> tuple[OnnxValue, OnnxValue, OnnxValue]:
    """Where x is negative; x, or 1 - x there; and pi times the distance of x from the nearest integer."""
    # The poles are left to TensorFlow, with infinities and NaN.
    offset = b.op("Sub", x, b.op("Round", x))
    is_positive = b.op("And", apply(b, "Greater", x, 0), apply(b, "Less", x, np.inf))
    b.require(b.op("Or", is_positive, apply(b, "Greater", b.op("Abs", offset), 0)))
    z = b.op("Where", is_positive, x, apply(b, "Sub", 1, x))
    return b.op("Not", is_positive), z, apply(b, "Mul", offset, math.pi)


def _steps_up(b: Builder, z: OnnxValue) -> list[OnnxValue]:
    """z, z + 1 and so on. The asymptotic series are exact in float32 at the last of them."""
    return [z, *(apply(b, "Add", z, step) for step in range(1, 5))]


@lowers_in_float32("Lgamma", dtypes=FLOATS)
def lgamma(b: Builder, x: OnnxValue) -> OnnxValue:
    """At a pole the call runs in TensorFlow."""
    is_negative, z, angle = _reflected(b, x)
    *steps, far = _steps_up(b, z)
    inverse = b.op("Reciprocal", far)
    series = polynomial(b, b.op("Mul", inverse, inverse), [1 / 12, -1 / 360, 1 / 1260])
    total = b.op("Sub", b.op("Mul", apply(b, "Sub", far, 0.5), b.op("Log", far)), far)
    total = b.op("Add", total, apply(b, "Add", b.op("Mul", series, inverse), math.log(2 * math.pi) / 2))
    for step in steps:
        total = b.op("Sub", total, b.op("Log", step))
    mirror = b.op("Log", apply(b, "Div", math.pi, b.op("Abs", b.op("Sin", angle))))
    return b.op("Where", is_negative, b.op("Sub", mirror, total), total)


@lowers_in_float32("Digamma", dtypes=FLOATS)
def digamma(b: Builder, x: OnnxValue) -> OnnxValue:
    """At a pole the call runs in TensorFlow."""
    is_negative, z, angle = _reflected(b, x)
    *steps, far = _steps_up(b, z)
    series = polynomial(b, b.op("Reciprocal", far), [0, 1 / 2, 1 / 12, 0, -1 / 120, 0, 1 / 252])
    total = b.op("Sub", b.op("Log", far), series)
    for step in steps:
        total = b.op("Sub", total, b.op("Reciprocal", step))
    return b.op("Where", is_negative, b.op("Sub", total, apply(b, "Div", math.pi, b.op("Tan", angle))), total)
