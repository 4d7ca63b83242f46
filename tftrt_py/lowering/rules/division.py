"""Quotients and remainders. ONNX's integer Div truncates, and its integer Mod has the divisor's sign."""

from __future__ import annotations

import numpy as np

from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import FLOATS, lowers
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import ALL_NUMBERS, apply


def _operands(b: Builder, node: Node) -> tuple[OnnxValue, OnnxValue]:
    """Integers are checked for the two divisions that trap: by 0, and of the lowest value by -1."""
    x, y = b.values(node.inputs)
    dtype = node.attr("T")
    if dtype in FLOATS:
        return x, y
    divisor = node.inputs[1].constant
    if divisor is not None and not np.isin(divisor, (0, -1)).any():
        return x, y
    traps = apply(b, "Equal", y, 0, dtype=dtype)
    if lowest := np.iinfo(dtype).min:
        is_lowest = apply(b, "Equal", x, lowest, dtype=dtype)
        traps = b.op("Or", traps, b.op("And", is_lowest, apply(b, "Equal", y, -1, dtype=dtype)))
    b.require(b.op("Not", traps))
    return x, apply(b, "Where", traps, 1, y, dtype=dtype)


def _truncated_remainder(b: Builder, x: OnnxValue, y: OnnxValue, dtype: str) -> OnnxValue:
    if dtype in FLOATS:
        return b.op("Mod", x, y, fmod=1)
    return b.op("Sub", x, b.op("Mul", b.op("Div", x, y), y))


def _was_rounded_up(b: Builder, remainder: OnnxValue, y: OnnxValue, dtype: str) -> OnnxValue:
    """Where the truncated quotient is above the floored one."""
    zero = b.constant(0, dtype)
    signs_differ = b.op("Xor", b.op("Less", remainder, zero), b.op("Less", y, zero))
    return b.op("And", signs_differ, b.op("Not", b.op("Equal", remainder, zero)))


def floor_divide(b: Builder, x: OnnxValue, y: OnnxValue, dtype: str) -> OnnxValue:
    quotient = b.op("Div", x, y)
    if dtype in FLOATS:
        return b.op("Floor", quotient)
    remainder = b.op("Sub", x, b.op("Mul", quotient, y))
    return b.op("Sub", quotient, b.cast(_was_rounded_up(b, remainder, y, dtype), dtype))


def truncate(b: Builder, x: OnnxValue, dtype: str) -> OnnxValue:
    return b.op("Where", apply(b, "Less", x, 0, dtype=dtype), b.op("Ceil", x), b.op("Floor", x))


@lowers("Div", dtypes=ALL_NUMBERS)
@lowers("RealDiv", dtypes=FLOATS)
def divide(b: Builder, node: Node) -> OnnxValue:
    return b.op("Div", *_operands(b, node))


@lowers("TruncateDiv", dtypes=ALL_NUMBERS)
def truncate_div(b: Builder, node: Node) -> OnnxValue:
    quotient, dtype = divide(b, node), node.attr("T")
    return truncate(b, quotient, dtype) if dtype in FLOATS else quotient


@lowers("FloorDiv", dtypes=ALL_NUMBERS)
def floor_div(b: Builder, node: Node) -> OnnxValue:
    x, y = _operands(b, node)
    if all(sym.is_tracked(b, v) and all(map(sym.is_natural, sym.entries(b, v))) for v in node.inputs):
        return b.op("Div", x, y)
    return floor_divide(b, x, y, node.attr("T"))


@lowers("Mod", "TruncateMod", dtypes=("float32", "int32", "int64"))
def truncate_mod(b: Builder, node: Node) -> OnnxValue:
    return _truncated_remainder(b, *_operands(b, node), node.attr("T"))


@lowers("FloorMod", dtypes=ALL_NUMBERS)
def floor_mod(b: Builder, node: Node) -> OnnxValue:
    (x, y), dtype = _operands(b, node), node.attr("T")
    if dtype not in FLOATS:
        return b.op("Mod", x, y)
    remainder = _truncated_remainder(b, x, y, dtype)
    return b.op("Where", _was_rounded_up(b, remainder, y, dtype), b.op("Add", remainder, y), remainder)


@lowers("DivNoNan", dtypes=FLOATS)
def div_no_nan(b: Builder, node: Node) -> OnnxValue:
    x, y = b.values(node.inputs)
    zero = b.constant(0, node.attr("T"))
    return b.op("Where", b.op("Equal", y, zero), zero, b.op("Div", x, y))
