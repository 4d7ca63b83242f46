"""Bit operations by integer arithmetic, since TensorRT has none."""

from __future__ import annotations

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue, carrier
from tftrt_py.lowering.registry import dims, lowers
from tftrt_py.lowering.rules.arithmetic import ALL_INTEGERS, apply, clamp
from tftrt_py.lowering.rules.division import floor_divide

# And, Or and Xor look up one hexadecimal digit of each operand at a time.
_DIGIT_BITS = 4
_BASE = 1 << _DIGIT_BITS
_FUNCTIONS = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}
# They cost far more than TensorFlow's kernels, which pays only where it keeps an engine whole.
_MAX_ROW_ELEMENTS = 4096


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


@lowers(*_FUNCTIONS, dtypes=ALL_INTEGERS)
def bitwise(b: Builder, node: Node) -> OnnxValue:
    """For tensors whose static dimensions hold at most 4096 entries."""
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
