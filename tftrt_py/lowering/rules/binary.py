"""Elementwise arithmetic on two or more tensors, other than division."""

from __future__ import annotations

import functools

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import FLOATS, NUMBERS, dims, lowers, rank
from tftrt_py.lowering.rules.arithmetic import (
    ALL_NUMBERS,
    apply,
    clamp,
    require_same_shape,
    require_same_size,
    unsqueeze,
)

_ONNX_NAMES = {"Add": "Add", "AddV2": "Add", "Sub": "Sub", "Mul": "Mul", "Maximum": "Max", "Minimum": "Min"}
# Any larger power of an integer other than 0, 1 and -1 overflows.
_EXPONENT_BITS = 6


@lowers(*_ONNX_NAMES, dtypes=ALL_NUMBERS)
def plain(b: Builder, node: Node) -> OnnxValue:
    return b.op(_ONNX_NAMES[node.op], *b.values(node.inputs))


@lowers("SquaredDifference", dtypes=NUMBERS)
def squared_difference(b: Builder, node: Node) -> OnnxValue:
    difference = b.op("Sub", *b.values(node.inputs))
    return b.op("Mul", difference, difference)


@lowers("MulNoNan", dtypes=FLOATS)
def mul_no_nan(b: Builder, node: Node) -> OnnxValue:
    x, y = b.values(node.inputs)
    zero = b.constant(0, node.attr("T"))
    return b.op("Where", b.op("Equal", y, zero), zero, b.op("Mul", x, y))


@lowers("Pow", dtypes=NUMBERS)
def power(b: Builder, node: Node) -> OnnxValue:
    """An integer exponent over 63 runs in TensorFlow."""
    x, y = b.values(node.inputs)
    dtype = node.attr("T")
    if dtype in FLOATS:
        return b.op("Pow", x, y)
    # Both engines' own Pow goes through floats, so square and multiply.
    b.require(b.op("Equal", y, clamp(b, y, 0, 2**_EXPONENT_BITS - 1, dtype)))
    result = one = b.constant(1, dtype)
    for bit in range(_EXPONENT_BITS):
        if bit:
            x, y = b.op("Mul", x, x), apply(b, "Div", y, 2, dtype=dtype)
        is_odd = b.op("Equal", apply(b, "Mod", y, 2, dtype=dtype), one)
        result = b.op("Mul", result, b.op("Where", is_odd, x, one))
    return result


@lowers("AddN", "AccumulateNV2", dtypes=ALL_NUMBERS)
def add_n(b: Builder, node: Node) -> OnnxValue:
    for other in node.inputs[1:]:
        require_same_shape(b, node.inputs[0], other)
    return functools.reduce(functools.partial(b.op, "Add"), b.values(node.inputs))


@lowers("BiasAdd", "BiasAddV1", dtypes=ALL_NUMBERS)
def bias_add(b: Builder, node: Node) -> OnnxValue:
    x, bias = node.inputs
    if rank(x) < 2 or rank(bias) != 1:
        raise Unsupported("it needs a vector of biases and an input of rank 2 or more")
    axis = 1 if node.attr("data_format") == "NCHW" else rank(x) - 1
    require_same_size(b, x, axis, bias, 0)
    return b.op("Add", b.value(x), unsqueeze(b, b.value(bias), range(1, rank(x) - axis)))


@lowers("ClipByValue", dtypes=ALL_NUMBERS)
def clip_by_value(b: Builder, node: Node) -> OnnxValue:
    x, *limits = node.inputs
    for limit in limits:
        if rank(limit):
            require_same_shape(b, x, limit)
    low, high = b.values(limits)
    return clamp(b, b.value(x), low, high, x.dtype)


@lowers("Cross", dtypes=ALL_NUMBERS)
def cross(b: Builder, node: Node) -> OnnxValue:
    if dims(node.inputs[0])[-1:] != (3,):
        raise Unsupported("the last dimension must be known to be 3")
    require_same_shape(b, *node.inputs)
    x, y = b.values(node.inputs)

    def product(first: OnnxValue, second: OnnxValue) -> OnnxValue:
        turned = b.op("Gather", first, b.int64s([1, 2, 0]), axis=-1)
        return b.op("Mul", turned, b.op("Gather", second, b.int64s([2, 0, 1]), axis=-1))

    return b.op("Sub", product(x, y), product(y, x))
