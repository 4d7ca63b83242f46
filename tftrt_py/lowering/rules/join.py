"""Ops that join tensors along an axis, or take one apart."""

from __future__ import annotations

from collections.abc import Sequence

from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import INTEGERS, TENSORS, dims, lowers, rank
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import unsqueeze
from tftrt_py.lowering.rules.shape import squeezed
from tftrt_py.lowering.rules.symbolic import Operand


def joined(b: Builder, parts: Sequence[OnnxValue], axis: int) -> OnnxValue:
    return b.op("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]


def _joined_entries(b: Builder, parts: Sequence[Value], result: Value) -> OnnxValue:
    return sym.from_entries(b, [entry for part in parts for entry in sym.entries(b, part)], result)


@lowers("Pack", dtypes=TENSORS)
def pack(b: Builder, node: Node) -> OnnxValue:
    [result] = node.outputs
    if rank(result) == 1 and result.dtype in INTEGERS:
        return _joined_entries(b, node.inputs, result)
    axis = node.attr("axis") % rank(result)
    return joined(b, [unsqueeze(b, x, [axis]) for x in b.values(node.inputs)], axis)


@lowers("ConcatV2", "Concat", dtypes=TENSORS)
def concat(b: Builder, node: Node) -> OnnxValue:
    """The axis must be constant."""
    parts = list(node.inputs)
    axis = sym.constant_axis(parts.pop(0 if node.op == "Concat" else -1), rank(node.outputs[0]))
    if all(sym.is_tracked(b, part) for part in parts):
        return _joined_entries(b, parts, node.outputs[0])
    filled = [part for part in parts if dims(part)[axis] != 0] or parts[:1]
    for empty in (part for part in parts if part not in filled):
        first, second = sym.sizes_of(b, empty), sym.sizes_of(b, filled[0])
        del first[axis], second[axis]
        sym.require_same_sizes(b, first, second)
    return joined(b, b.values(filled), axis)


@lowers("ParallelConcat", dtypes=TENSORS)
def parallel_concat(b: Builder, node: Node) -> OnnxValue:
    return joined(b, b.values(node.inputs), 0)


def _pieces(b: Builder, x: Value, axis: int, sizes: Sequence[Operand]) -> Sequence[OnnxValue]:
    sym.require(b, sym.equal(sum(sizes), sym.size_of(b, x, axis)), "the sizes do not add up")
    if len(sizes) == 1:
        return [b.op("Identity", b.value(x))]
    return b.ops("Split", b.value(x), sym.vector(b, sizes), outputs=len(sizes), axis=axis)


@lowers("Unpack", dtypes=TENSORS)
def unpack(b: Builder, node: Node) -> list[OnnxValue]:
    [x] = node.inputs
    if sym.is_tracked(b, x):
        return [sym.from_entries(b, [n], y) for n, y in zip(sym.entries(b, x), node.outputs, strict=True)]
    axis = node.attr("axis") % rank(x)
    sym.require(b, bool(node.outputs), "it has no outputs")
    return [squeezed(b, piece, [axis]) for piece in _pieces(b, x, axis, [1] * len(node.outputs))]


@lowers("Split", dtypes=TENSORS)
def split(b: Builder, node: Node) -> Sequence[OnnxValue]:
    """The axis must be constant."""
    x, count = node.inputs[1], len(node.outputs)
    axis = sym.constant_axis(node.inputs[0], rank(x))
    return _pieces(b, x, axis, [sym.size_of(b, x, axis) // count] * count)


@lowers("SplitV", dtypes=TENSORS)
def split_v(b: Builder, node: Node) -> Sequence[OnnxValue]:
    """The axis must be constant."""
    x, given = node.inputs[0], sym.entries(b, node.inputs[1])
    axis = sym.constant_axis(node.inputs[2], rank(x))
    rest = sym.size_of(b, x, axis) - sum(given) - 1
    sizes = [sym.natural(b, sym.where(sym.equal(n, -1), rest, n), "a size") for n in given]
    return _pieces(b, x, axis, sizes)
