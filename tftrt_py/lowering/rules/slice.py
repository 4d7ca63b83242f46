"""Slices, and the reversals and rolls that are made of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import FAR, Builder, OnnxValue
from tftrt_py.lowering.registry import TENSORS, dims, lowers, rank, require_constant
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import unsqueeze
from tftrt_py.lowering.rules.shape import squeezed, transposed
from tftrt_py.lowering.rules.symbolic import Operand


class Cut(NamedTuple):
    axis: int
    start: Operand
    stop: Operand
    step: int = 1


def sliced(b: Builder, x: OnnxValue, cuts: Sequence[Cut]) -> OnnxValue:
    if not cuts:
        return x
    axes, starts, stops, steps = zip(*cuts, strict=True)
    return b.op("Slice", x, *(sym.vector(b, part) for part in (starts, stops, axes, steps)))


def taken(b: Builder, x: OnnxValue, indices: Operand, axis: int) -> OnnxValue:
    return b.op("Gather", x, sym.tensor(b, indices), axis=axis)


@lowers("Slice", dtypes=TENSORS)
def slice_(b: Builder, node: Node) -> OnnxValue:
    x = node.inputs[0]
    begins, counts = sym.entries(b, node.inputs[1]), sym.entries(b, node.inputs[2])
    if sym.is_tracked(b, x) and rank(x) and sym.is_known(*begins, *counts):
        return sym.from_entries(b, sym.entries(b, x)[begins[0] :][: dims(node.outputs[0])[0]], node.outputs[0])
    result, cuts = b.value(x), []
    for axis, (begin, count, size) in enumerate(zip(begins, counts, sym.sizes_of(b, x), strict=True)):
        if sym.is_exactly(begin, 0) and (sym.is_exactly(count, -1) or sym.equal(count, size) is True):
            continue
        begin = sym.natural(b, begin, "the start")
        count = sym.natural(b, sym.where(sym.equal(count, -1), size - begin, count), "the size")
        stop = begin + count
        sym.require(b, stop <= size, "the slice is out of range")
        if sym.is_known(count) and count and not sym.is_known(begin):
            # TensorRT then sees a static shape, and need not know the start before it runs.
            result = taken(b, result, sym.minimum(begin + sym.arange(b, count), size - 1), axis)
        else:
            cuts.append(Cut(axis, begin, stop))
    return sliced(b, result, cuts)


class _Index(NamedTuple):
    """One item between the brackets of `x[...]`. A masked bound is None."""

    kind: str
    start: Operand = None
    stop: Operand = None
    step: int = 1


def _indices(b: Builder, node: Node) -> Iterator[_Index]:
    """One index for each axis of the input and for each new axis."""
    masks = {name: node.attr(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
    bounds = [sym.entries(b, value) for value in node.inputs[1:3]]
    steps = require_constant(node.inputs[3], "the strides").tolist()
    written = []
    for i, (start, stop, step) in enumerate(zip(*bounds, steps, strict=True)):
        flags = {name for name, mask in masks.items() if mask >> i & 1}
        kind = next((name for name in ("ellipsis", "new_axis", "shrink_axis") if name in flags), "range")
        if kind == "range":
            start, stop = None if "begin" in flags else start, None if "end" in flags else stop
        written.append(_Index(kind, start, stop, step))
    if not any(index.kind == "ellipsis" for index in written):
        written.append(_Index("ellipsis"))
    skipped = rank(node.inputs[0]) - sum(index.kind in ("range", "shrink_axis") for index in written)
    for index in written:
        yield from [_Index("range")] * skipped if index.kind == "ellipsis" else [index]


def _range_cut(b: Builder, x: Value, axis: int, index: _Index) -> Cut | None:
    """None if it takes the whole axis."""
    _, start, stop, step = index
    size = dims(x)[axis]
    sym.require(b, step != 0, "a stride is zero")
    if size is not None and sym.is_known(start, stop):
        span = range(size)[start:stop:step]
        if span == range(size):
            return None
        return Cut(axis, span.start, span.stop if span.stop >= 0 else -FAR, step) if span else Cut(axis, 0, 0)
    if (start is None or sym.is_exactly(start, 0)) and stop is None and step == 1:
        return None
    if step > 0:
        return Cut(axis, 0 if start is None else start, FAR if stop is None else stop, step)
    start, stop = -1 if start is None else start, -FAR if stop is None else sym.minimum(stop, FAR)
    if (start >= -1) is not True:
        # Going backwards from before the front gives nothing, but ONNX would start at the front.
        stop = sym.where(start + sym.size_of(b, x, axis) >= 0, stop, 0)
    return Cut(axis, start, stop, step)


@lowers("StridedSlice", dtypes=TENSORS)
def strided_slice(b: Builder, node: Node) -> OnnxValue:
    """The strides must be constant."""
    x, indices = node.inputs[0], list(_indices(b, node))
    if sym.is_tracked(b, x) and rank(x) == len(indices) == 1 and sym.is_known(*indices[0]):
        kind, start, stop, step = indices[0]
        entries = sym.entries(b, x)
        picked = entries[start:stop:step] if kind == "range" else [entries[start]]
        return sym.from_entries(b, picked, node.outputs[0])

    result, cuts, dropped = b.value(x), [], []
    for axis, index in enumerate(index for index in indices if index.kind != "new_axis"):
        if index.kind == "range":
            cuts.append(_range_cut(b, x, axis, index))
            continue
        dropped.append(axis)
        sym.require(b, index.step > 0, "a single index has a stride that is not positive")
        if sym.is_known(index.start):
            # An index that is out of range leaves an empty axis, which Squeeze rejects.
            cuts.append(Cut(axis, index.start, index.start + 1 or FAR))
        else:
            size = sym.size_of(b, x, axis)
            position = sym.where(index.start >= 0, index.start, index.start + size)
            result = taken(b, result, sym.in_bounds(b, position, size), axis)
    result = squeezed(b, sliced(b, result, [cut for cut in cuts if cut]), dropped)
    kinds = [index.kind for index in indices if index.kind != "shrink_axis"]
    return unsqueeze(b, result, [axis for axis, kind in enumerate(kinds) if kind == "new_axis"])


def _reversed(b: Builder, x: Value, axes: Sequence[int]) -> OnnxValue:
    return sliced(b, b.value(x), [Cut(axis, -1, -FAR, -1) for axis in axes if dims(x)[axis] not in (0, 1)])


@lowers("ReverseV2", dtypes=TENSORS)
def reverse_v2(b: Builder, node: Node) -> OnnxValue:
    """The axes must be constant."""
    x, axes = node.inputs
    return _reversed(b, x, [axis % rank(x) for axis in require_constant(axes, "the axes").tolist() if rank(x)])


@lowers("Reverse", dtypes=TENSORS)
def reverse(b: Builder, node: Node) -> OnnxValue:
    """The axes must be constant."""
    return _reversed(b, node.inputs[0], np.flatnonzero(require_constant(node.inputs[1], "the axes")).tolist())


@lowers("ReverseSequence", dtypes=TENSORS)
def reverse_sequence(b: Builder, node: Node) -> OnnxValue:
    x, lengths = node.inputs
    front = [node.attr("batch_dim"), node.attr("seq_dim")]
    if min(front) < 0 or front[0] == front[1]:
        raise Unsupported("its axes are not valid")
    batch, steps = (sym.size_of(b, x, axis) for axis in front)
    sym.require_same_sizes(b, sym.sizes_of(b, lengths), [batch])
    length = sym.trailing(sym.in_bounds(b, sym.integers(b, lengths), steps + 1))
    step = sym.arange(b, steps)
    sources = sym.trailing(sym.where(step < length, length - 1 - step, step))
    perm = front + [axis for axis in range(rank(x)) if axis not in front]
    result = b.op("GatherND", transposed(b, b.value(x), perm), sym.tensor(b, sources), batch_dims=1)
    return transposed(b, result, np.argsort(perm).tolist())


@lowers("Roll", dtypes=TENSORS)
def roll(b: Builder, node: Node) -> OnnxValue:
    x = node.inputs[0]
    shifts, axes = sym.entries(b, node.inputs[1]), sym.entries(b, node.inputs[2])
    for axis in axes:
        sym.require(b, (axis >= -rank(x)) & (axis < rank(x)), "an axis is out of range")
    result = b.value(x)
    for axis, size in enumerate(sym.sizes_of(b, x)):
        pairs = zip(shifts, axes, strict=True)
        shift = sum(sym.where(sym.equal(named % rank(x), axis), n, 0) for n, named in pairs)
        period = sym.maximum(size, 1)
        if not sym.is_known(shift):
            result = taken(b, result, (sym.arange(b, size) - shift) % period, axis)
        elif shift and not sym.is_exactly(seam := -shift % period, 0):
            halves = (sliced(b, result, [cut]) for cut in (Cut(axis, seam, FAR), Cut(axis, 0, seam)))
            result = b.op("Concat", *halves, axis=axis)
    return result
