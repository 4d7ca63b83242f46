"""Padding."""

from __future__ import annotations

from collections.abc import Sequence

from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import TENSORS, lowers
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.slice import taken
from tftrt_py.lowering.rules.symbolic import Operand

Margins = Sequence[tuple[Operand, Operand]]


def margins_of(b: Builder, paddings: Value) -> Margins:
    """TensorFlow's matrix of (before, after) for each axis."""
    amounts = [sym.natural(b, n, "a padding") for n in sym.entries(b, paddings)]
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def _is_nothing(margin: tuple[Operand, Operand]) -> bool:
    return all(sym.is_exactly(n, 0) for n in margin)


def padded(
    b: Builder, x: OnnxValue, margins: Margins, filler: OnnxValue | None = None, mode: str | None = None
) -> OnnxValue:
    if all(map(_is_nothing, margins)):
        return x
    befores, afters = zip(*margins, strict=True)
    return b.op("Pad", x, sym.vector(b, befores + afters), *([filler] if filler is not None else []), mode=mode)


@lowers("Pad", "PadV2", dtypes=TENSORS)
def pad(b: Builder, node: Node) -> OnnxValue:
    x, paddings, *fillers = node.inputs
    # Bytes, so that -0.0 stays what it is.
    needed = [v for v in fillers if v.constant is None or any(v.constant.tobytes())]
    return padded(b, b.value(x), margins_of(b, paddings), *b.values(needed))


@lowers("MirrorPad", dtypes=TENSORS)
def mirror_pad(b: Builder, node: Node) -> OnnxValue:
    x, margins = node.inputs[0], margins_of(b, node.inputs[1])
    reflects = node.attr("mode") == "REFLECT"
    result = b.value(x)
    for axis, margin in enumerate(margins):
        if _is_nothing(margin):
            continue
        size = sym.size_of(b, x, axis)
        widest = sym.maximum(*margin)
        sym.require(b, widest < size if reflects else widest <= size, "a padding is wider than the input")
        if not reflects:
            position = sym.arange(b, size + sum(margin)) - margin[0]
            mirrored = sym.minimum(sym.maximum(position, -1 - position), 2 * size - 1 - position)
            result = taken(b, result, sym.clamp(mirrored, 0, size - 1), axis)
    return padded(b, result, margins, mode="reflect") if reflects else result
