"""Ops that write entries at given indices. They combine duplicates first, since TensorRT cannot."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import INTEGERS, NUMBERS, TENSORS, dims, lowers, rank
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.fill import chosen, expanded
from tftrt_py.lowering.rules.gather import coordinates_in_bounds, index_depth
from tftrt_py.lowering.rules.join import joined
from tftrt_py.lowering.rules.shape import reshaped
from tftrt_py.lowering.rules.slice import taken
from tftrt_py.lowering.rules.symbolic import Expr, Operand

# Comparing every update with every other is quadratic, so it is done only up to this many entries.
_MAX_PAIRWISE_ENTRIES = 1 << 20
_REDUCTIONS = {"Add": "ReduceSum", "Sub": "ReduceSum", "Min": "ReduceMin", "Max": "ReduceMax"}


def _written(b: Builder, base: OnnxValue, rows: Operand, updates: OnnxValue) -> OnnxValue:
    return b.op("ScatterND", base, sym.tensor(b, sym.trailing(rows)), updates)


def inverted(b: Builder, rows: Operand, count: Operand, size: Operand) -> Expr:
    """For each of `size` rows, a position among the `count` at which `rows` names it, or else 0."""
    zeros = expanded(b, b.constant(0, "int64"), [size])
    return Expr(b, _written(b, zeros, rows, sym.tensor(b, sym.arange(b, count))))


def _distinct_inverse(b: Builder, rows: Operand, count: Operand, size: Operand) -> Expr:
    inverse = inverted(b, rows, count, size)
    b.require(sym.equal(Expr(b, taken(b, inverse.value, rows, 0)), sym.arange(b, count)).value)
    return inverse


def _merged(b: Builder, rows: Operand, updates: OnnxValue, count: int, op: str, dtype: str) -> OnnxValue:
    """Gives all updates of one row the same value, so that it does not matter which is written."""
    same = sym.equal(sym.trailing(rows), rows)
    if op not in _REDUCTIONS:
        last = sym.tensor(b, sym.where(same, sym.arange(b, count), 0))
        return b.op("Gather", updates, b.op("ReduceMax", last, b.int64s([1]), keepdims=0))
    own = b.op("Unsqueeze", updates, b.int64s([1]))
    neutral = b.constant(0, dtype) if _REDUCTIONS[op] == "ReduceSum" else own
    peers = chosen(b, sym.trailing(same), updates, neutral, dtype)
    return b.op(_REDUCTIONS[op], peers, b.int64s([1]), keepdims=0)


def _scatter(
    b: Builder, base: OnnxValue, sizes: Sequence[Operand], indices: Value, updates: Value, op: str
) -> OnnxValue:
    depth, outer = index_depth(indices), sym.sizes_of(b, indices)[:-1]
    sym.require(b, 0 < depth <= len(sizes), "the indices do not fit the shape")
    sym.require_same_sizes(b, sym.sizes_of(b, updates), [*outer, *sizes[depth:]])
    count, height, width = (sym.product(part) for part in (outer, sizes[:depth], sizes[depth:]))
    if sym.is_exactly(count, 0):
        return base
    coordinates = coordinates_in_bounds(b, indices, sizes[:depth])
    if sym.is_known(coordinates):
        columns = list(coordinates.reshape(-1, depth).T)
    else:
        matrix = reshaped(b, coordinates.value, [-1, depth])
        columns = [Expr(b, taken(b, matrix, axis, 1)) for axis in range(depth)]
    rows = sum(column * sym.product(sizes[axis + 1 : depth]) for axis, column in enumerate(columns))

    table, values = reshaped(b, base, [height, width]), reshaped(b, b.value(updates), [count, width])
    if op in ("Min", "Max") and updates.dtype not in INTEGERS:
        b.require(b.op("Equal", values, values))  # Which of a NaN and a number wins depends on their order.
    if not sym.is_known(rows) or len(np.unique(rows)) < count:
        if sym.is_known(count, width) and count * count * width <= _MAX_PAIRWISE_ENTRIES:
            values = _merged(b, rows, values, count, op, updates.dtype)
        else:
            sym.require(b, not sym.is_known(rows), "it has too many indices, with duplicates among them")
            _distinct_inverse(b, rows, count, height)
    if op in _REDUCTIONS:
        values = b.op(op, taken(b, table, rows, 0), values)
    return reshaped(b, _written(b, table, rows, values), sizes)


@lowers("ScatterNd", dtypes=NUMBERS)
def scatter_nd(b: Builder, node: Node) -> OnnxValue:
    """With many updates, or a dynamic number of them, a call with duplicate indices runs in TensorFlow."""
    indices, updates, shape = node.inputs
    sizes = [sym.natural(b, n, "a size") for n in sym.entries(b, shape)]
    return _scatter(b, expanded(b, b.constant(0, updates.dtype), sizes), sizes, indices, updates, "Add")


@lowers("TensorScatterUpdate", dtypes=TENSORS)
@lowers(*(f"TensorScatter{op}" for op in _REDUCTIONS), dtypes=NUMBERS)
def tensor_scatter(b: Builder, node: Node) -> OnnxValue:
    """With many updates, or a dynamic number of them, a call with duplicate indices runs in TensorFlow."""
    x, indices, updates = node.inputs
    return _scatter(b, b.value(x), sym.sizes_of(b, x), indices, updates, node.op.removeprefix("TensorScatter"))


@lowers("XlaDynamicUpdateSlice", dtypes=TENSORS)
def update_slice(b: Builder, node: Node) -> OnnxValue:
    # Masks and gathers, so that no shape depends on where the update goes.
    x, update, starts = node.inputs
    sym.require(b, rank(x) == rank(update) and dims(starts) == (rank(x),), "the ranks of its inputs do not match")
    spread, inside = b.value(update), True
    for axis, start in enumerate(sym.entries(b, starts)):
        size, length = sym.size_of(b, x, axis), sym.size_of(b, update, axis)
        sym.require(b, (length > 0) & (length <= size), "the update is empty or does not fit")
        if sym.equal(size, length) is True:
            continue
        position = sym.arange(b, size) - sym.clamp(start, 0, size - length)
        nearest = sym.clamp(position, 0, length - 1)
        inside = inside & sym.trailing(sym.equal(nearest, position), rank(x) - 1 - axis)
        if not sym.is_exactly(length, 1):
            spread = taken(b, spread, nearest, axis)
    return chosen(b, inside, spread, b.value(x), x.dtype)


@lowers("SparseTensorDenseAdd", dtypes=NUMBERS)
def sparse_tensor_dense_add(b: Builder, node: Node) -> OnnxValue:
    indices, values, shape, dense = node.inputs
    sizes = sym.sizes_of(b, dense)
    sym.require(b, dims(indices)[1:] == (rank(dense),), "the indices do not fit the shape")
    sym.require_same_sizes(b, sym.entries(b, shape), sizes)
    return _scatter(b, b.value(dense), sizes, indices, values, "Add")


@lowers("InvertPermutation", dtypes=INTEGERS)
def invert_permutation(b: Builder, node: Node) -> OnnxValue:
    [x] = node.inputs
    size = sym.size_of(b, x, 0)
    return b.cast(_distinct_inverse(b, sym.in_bounds(b, sym.integers(b, x), size), size, size).value, x.dtype)


@lowers("DynamicStitch", "ParallelDynamicStitch", dtypes=TENSORS)
def dynamic_stitch(b: Builder, node: Node) -> OnnxValue:
    """Unless the indices are constant, a call in which they are not a permutation runs in TensorFlow."""
    half = len(node.inputs) // 2
    indices, parts = node.inputs[:half], node.inputs[half:]
    counts, pieces = [], []
    for index, part in zip(indices, parts, strict=True):
        outer, sizes = sym.sizes_of(b, index), sym.sizes_of(b, part)
        sym.require_same_sizes(b, outer, sizes[: len(outer)])
        counts.append(sym.product(outer))
        pieces.append(reshaped(b, b.value(part), [counts[-1], *sizes[len(outer) :]]))
    if all(index.is_constant for index in indices):
        rows = [row for index in indices for row in sym.entries(b, index)]
        last = {row: position for position, row in enumerate(rows)}
        sym.require(b, sorted(last) == list(range(len(last))), "its indices leave gaps")
        sources: Operand = np.array([last[row] for row in range(len(last))])
    else:
        flat = Expr(b, joined(b, [reshaped(b, b.indices(index), [-1]) for index in indices], 0))
        total = sum(counts)
        sources = _distinct_inverse(b, sym.in_bounds(b, flat, total), total, total)
    return taken(b, joined(b, pieces, 0), sources, 0)
