"""Elementwise ops of one tensor that ONNX has, or nearly has."""

from __future__ import annotations

import numpy as np

from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import FLOATS, lowers
from tftrt_py.lowering.rules.arithmetic import ALL_NUMBERS, apply, as_float32, lowers_in_float32


@lowers("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan", dtypes=FLOATS)
@lowers("Ceil", "Erf", "Exp", "Floor", "Log", "Reciprocal", "Sigmoid", "Sqrt", "Tanh", dtypes=FLOATS)
@lowers("Abs", "Neg", "Sign", dtypes=ALL_NUMBERS)
def same_name(b: Builder, node: Node) -> OnnxValue:
    return b.op(node.op, b.value(node.inputs[0]))


@lowers("Inv", dtypes=FLOATS)
def inv(b: Builder, node: Node) -> OnnxValue:
    return b.op("Reciprocal", b.value(node.inputs[0]))


@lowers("Rsqrt", dtypes=FLOATS)
def rsqrt(b: Builder, node: Node) -> OnnxValue:
    return b.op("Reciprocal", b.op("Sqrt", b.value(node.inputs[0])))


@lowers("Square", dtypes=ALL_NUMBERS)
def square(b: Builder, node: Node) -> OnnxValue:
    x = b.value(node.inputs[0])
    return b.op("Mul", x, x)


@lowers("Round", "Rint", dtypes=ALL_NUMBERS)
def round_to_even(b: Builder, node: Node) -> OnnxValue:
    [x] = node.inputs
    return b.op("Round", b.value(x)) if x.dtype in FLOATS else b.value(x)


@lowers("IsNan", dtypes=FLOATS)
def is_nan(b: Builder, node: Node) -> OnnxValue:
    return b.op("IsNaN", as_float32(b, node.inputs[0]))


@lowers_in_float32("IsInf", dtypes=FLOATS)
def is_inf(b: Builder, x: OnnxValue) -> OnnxValue:
    return b.op("IsInf", x)


@lowers_in_float32("IsFinite", dtypes=FLOATS)
def is_finite(b: Builder, x: OnnxValue) -> OnnxValue:
    return apply(b, "Less", b.op("Abs", x), np.inf)
