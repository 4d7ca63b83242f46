"""Bit operations by integer arithmetic, since TensorRT has none."""

from __future__ import annotations

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue, carrier
from tftrt_py.lowering.registry import dims, lowers
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import ALL_INTEGERS, apply, clamp
from tftrt_py.lowering.rules.division import floor_divide
from tftrt_py.lowering.rules.special import has_minus_sign

# And, Or and Xor look up one hexadecimal digit of each operand at a time.
_DIGIT_BITS = 4
_BASE = 1 << _DIGIT_BITS
_FUNCTIONS = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}
# They cost far more than TensorFlow's kernels, which pays only where it keeps an engine whole.
_MAX_ROW_ELEMENTS = 4096
_SIGN_BIT = -(1 << 31)
_IS_NEGATIVE = "tftrt.is_negative"


@lowers("Invert", dtypes=ALL_INTEGERS)
def invert(b: Builder, node: Node) -> OnnxValue:
    [x] = node.inputs
    return apply(b, "Sub", -1, b.value(x), dtype=carrier(x.dtype))


def _digits(b: Builder, value: Value) -> list[OnnxValue]:
    """In two's complement, lowest first."""
    dtype, rest, digits = carrier(value.dtype), b.value(value), []
    for _ in range(np.iinfo(value.dtype).bits // _DIGIT_BITS):
        digits.append(apply(b, "Mod", rest, _BASE, dtype=dtype))
        rest = apply(b, "Div", b.op("Sub", rest, digits[-1]), _BASE, dtype=dtype)
    return digits


def _sign_bit(b: Builder, node: Node) -> OnnxValue | None:
    """`x & lowest`. With a Bitcast before it, this is how Keras finds -0.0 for argmax and argmin."""
    x, mask = node.inputs
    if node.op != "BitwiseAnd" or x.dtype != "int32" or mask.shape != () or mask.constant != _SIGN_BIT:
        return None
    bits = b.value(x)
    is_negative = bits.meta.get(_IS_NEGATIVE) or apply(b, "Less", bits, 0, dtype="int32")
    return apply(b, "Where", is_negative, _SIGN_BIT, 0, dtype="int32")


@lowers(*_FUNCTIONS, dtypes=ALL_INTEGERS)
def bitwise(b: Builder, node: Node) -> OnnxValue:
    """For tensors whose static dimensions hold at most 4096 entries, or to take the sign bit."""
    if (sign := _sign_bit(b, node)) is not None:
        return sign
    if np.prod([size or 1 for size in dims(node.outputs[0])]) > _MAX_ROW_ELEMENTS:
        raise Unsupported("TensorRT has no bit operations, and the tensor is too large to do them by sums")
    dtype = carrier(node.attr("T"))
    table = _FUNCTIONS[node.op].outer(range(_BASE), range(_BASE)).ravel()
    signed_table = np.where(table < _BASE // 2, table, table - _BASE)
    result = None
    for x, y in reversed(list(zip(*(_digits(b, value) for value in node.inputs), strict=True))):
        pair = b.op("Add", apply(b, "Mul", x, _BASE, dtype=dtype), y)
        digit = b.op("Gather", b.constant(signed_table if result is None else table, dtype), pair)
        result = digit if result is None else b.op("Add", apply(b, "Mul", result, _BASE, dtype=dtype), digit)
    assert result is not None
    return result


@lowers("LeftShift", "RightShift", dtypes=ALL_INTEGERS)
def shift(b: Builder, node: Node) -> OnnxValue:
    x, count = b.values(node.inputs)
    bits, dtype = np.iinfo(node.attr("T")).bits, carrier(node.attr("T"))
    # TensorFlow clamps the count. The largest power of two does not fit, so it takes two steps.
    count = clamp(b, count, 0, bits - 1, dtype)
    first = apply(b, "Min", count, 1, dtype=dtype)
    powers = b.constant([1 << n for n in range(bits - 1)], dtype)
    for step in (first, b.op("Sub", count, first)):
        factor = b.op("Gather", powers, step)
        x = b.op("Mul", x, factor) if node.op == "LeftShift" else floor_divide(b, x, factor, dtype)
    return x


@lowers("Bitcast", dtypes=("float32",))
def bitcast(b: Builder, node: Node) -> OnnxValue:
    """Only to int32. A call with NaN runs in TensorFlow."""
    sym.require(b, node.attr("type") == "int32", "TensorRT cannot reinterpret bits")
    x = sym.floats(b, node.inputs[0])
    b.require(b.op("Equal", x.value, x.value))
    size, smallest = x.apply("Abs"), np.finfo(np.float32).tiny

    def significand(exponent: sym.Expr) -> sym.Expr:
        """Exact, and between 2 and 4 for the right exponent, which is counted from that of `smallest`."""
        scales = b.constant(2.0 ** (127 - np.arange(254)), "float32")
        return size * sym.Expr(b, b.op("Gather", scales, exponent.value), "float32")

    # The logarithm is inexact, so round it and step down where that was too far.
    estimate = (sym.maximum(size, smallest).apply("Log") / np.log(2) + 126.0).apply("Round")
    exponent = sym.astype(sym.clamp(estimate, 0.0, 253.0), "int64")
    exponent = sym.maximum(exponent - sym.astype(significand(exponent) < 2.0, "int64"), 0)
    # Infinity comes right after the largest number.
    fraction = sym.astype(sym.minimum(significand(exponent), 4.0) * 2.0**22, "int64")
    is_negative = sym.Expr(b, has_minus_sign(b, x.value), "bool")
    bits = b.cast((exponent * (1 << 23) + fraction + sym.where(is_negative, _SIGN_BIT, 0)).value, "int32")
    bits.meta[_IS_NEGATIVE] = is_negative.value
    return bits
