"""Simulated quantization, in the same float32 steps as TensorFlow's kernels, so that ties round alike."""

from __future__ import annotations

import numpy as np

from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import lowers, rank, require_constant
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.reduce import reduced, require_entries
from tftrt_py.lowering.rules.symbolic import Expr, Operand

_ZERO, _HALF, _ONE = np.array([0, 0.5, 1], np.float32)
_LARGEST = np.finfo(np.float32).max


def _floats(b: Builder, value: Value) -> Operand:
    return sym.floats(b, value) if value.constant is None else value.constant


def _range(b: Builder, node: Node, axis: int | None) -> list[Operand]:
    """The op's minimum and maximum, which are scalars or lie along this axis of its input."""
    x, *ends = node.inputs[:3]
    for end in ends:
        sym.require_same_sizes(b, sym.sizes_of(b, end), [] if axis is None else [sym.size_of(b, x, axis)])
    return [sym.trailing(_floats(b, end), 0 if axis is None else rank(x) - 1 - axis) for end in ends]


def _round_half_up(x: Operand) -> Operand:
    below = sym.unary("Floor", x)
    return sym.where(x - below < _HALF, below, below + _ONE)


@lowers("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel", dtypes=None)
@np.errstate(all="ignore")
def fake_quant(b: Builder, node: Node) -> OnnxValue:
    x, bits = node.inputs[0], node.attr("num_bits")
    sym.require(b, 2 <= bits <= 16, "num_bits is out of range")
    if node.op.endswith("Args"):
        low, high = np.array([node.attr("min"), node.attr("max")], np.float32)
        sym.require(b, low < high, "its range is empty")
    else:
        sym.require(b, rank(x) > 0 or node.op.endswith("Vars"), "its input has no channels")
        low, high = _range(b, node, None if node.op.endswith("Vars") else rank(x) - 1)
    is_unset = sym.equal(low, _ZERO) & sym.equal(high, _ZERO)
    sym.require(b, (low < high) | is_unset, "its range is empty")
    high = sym.where(is_unset, _ONE, high)

    first, last = np.array([node.attr("narrow_range"), 2**bits - 1], np.float32)
    step, per_unit = (high - low) / (last - first), (last - first) / (high - low)
    zero_point = _round_half_up(sym.clamp(first - low / step, first, last))
    low, high = (first - zero_point) * step, (last - zero_point) * step
    zero = sym.unary("Floor", _HALF - low * per_unit)

    shifted = sym.clamp(sym.floats(b, x), low, high) - low
    levels = shifted / step if node.op.endswith("Vars") else shifted * per_unit
    return (sym.unary("Floor", levels - zero + _HALF) * sym.where(is_unset, _ZERO, step)).value


def _quantized_range(b: Builder, node: Node) -> list[Operand]:
    x, axis = node.inputs[0], node.attr("axis", -1)
    sym.require(b, -1 <= axis < rank(x), "the axis is out of range")
    if not node.attr("range_given"):
        axes = [other for other in range(rank(x)) if other != axis]
        require_entries(b, x, axes)
        ends = [reduced(b, kind, b.value(x), axes, "float32", keep=True) for kind in ("Min", "Max")]
        return [Expr(b, end, "float32") for end in ends]
    if node.op == "QuantizeAndDequantize":
        low, high = np.array([node.attr("input_min"), node.attr("input_max")], np.float32)
    else:
        low, high = _range(b, node, None if axis == -1 else axis)
    sym.require(b, low <= high, "its range is empty")
    return [low, high]


@lowers(*(f"QuantizeAndDequantize{version}" for version in ("", "V2", "V3", "V4")), dtypes=("float32",))
@np.errstate(all="ignore")
def quantize_and_dequantize(b: Builder, node: Node) -> OnnxValue:
    """num_bits must be constant."""
    is_signed = node.attr("signed_input")
    bits = node.attr("num_bits") or int(require_constant(node.inputs[3], "num_bits").item())
    sym.require(b, 1 + is_signed <= bits <= 32, "num_bits is out of range")
    size = 2 ** (bits - is_signed)
    first, last = np.array([node.attr("narrow_range", False) - size if is_signed else 0, size - 1], np.float32)
    low, high = _quantized_range(b, node)

    # The end that gives the coarser scale decides, and the other end moves to fit.
    from_low = sym.where(first * low > _ZERO, first / low, _LARGEST)
    from_high = sym.where(last * high > _ZERO, last / high, _LARGEST)
    low_decides = from_low < from_high
    step = sym.where(low_decides, low / first, high / last)
    x = sym.floats(b, node.inputs[0])
    if node.attr("range_given"):
        x = sym.clamp(x, sym.where(low_decides, low, first * step), sym.where(low_decides, last * step, high))
    levels = x * sym.minimum(from_low, from_high)
    is_half_up = node.attr("round_mode") == "HALF_UP"
    return ((_round_half_up(levels) if is_half_up else sym.unary("Round", levels)) * step).value
