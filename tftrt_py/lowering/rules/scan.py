"""Running sums and products."""

from __future__ import annotations

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import dims, lowers, rank
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import ALL_NUMBERS


@lowers("Cumsum", dtypes=ALL_NUMBERS)
def cumsum(b: Builder, node: Node) -> OnnxValue:
    """The axis must be constant."""
    x = node.inputs[0]
    axis = b.constant(sym.constant_axis(node.inputs[1], rank(x)), "int32")
    if 0 in dims(x):
        return b.value(x)
    exclusive, reverse = int(node.attr("exclusive")), int(node.attr("reverse"))
    return b.op("CumSum", b.value(x), axis, exclusive=exclusive, reverse=reverse)


@lowers("Cumprod", dtypes=ALL_NUMBERS)
def cumprod(b: Builder, node: Node) -> OnnxValue:
    """The axis must be constant, and its length static."""
    value = node.inputs[0]
    axis = sym.constant_axis(node.inputs[1], rank(value))
    length = dims(value)[axis]
    if length is None:
        raise Unsupported("the length of its axis must be static")
    if 0 in dims(value):
        return b.value(value)

    def shifted(x: OnnxValue, steps: int) -> OnnxValue:
        """Moved along the direction of the scan, with ones coming in."""
        pads = [0] * (2 * rank(value))
        pads[axis + rank(value) * node.attr("reverse")] = steps
        padded = b.op("Pad", x, b.int64s(pads), b.constant(1, value.dtype))
        start = steps * node.attr("reverse")
        return b.op("Slice", padded, b.int64s([start]), b.int64s([start + length]), b.int64s([axis]))

    result = shifted(b.value(value), 1) if node.attr("exclusive") else b.value(value)
    # Each round doubles the number of factors that an entry holds.
    for round_ in range((length - 1).bit_length()):
        result = b.op("Mul", result, shifted(result, 1 << round_))
    return result
