"""Ops that read entries at given indices. An index that is out of range hands the call back."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import dims, lowers, rank
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.fill import expanded
from tftrt_py.lowering.rules.shape import transposed
from tftrt_py.lowering.rules.slice import taken
from tftrt_py.lowering.rules.symbolic import Expr, Operand


@lowers("Gather", "GatherV2", dtypes=None)
def gather(b: Builder, node: Node) -> OnnxValue:
    """The axis must be constant."""
    params, indices = node.inputs[:2]
    axis = sym.constant_axis(node.inputs[2], rank(params)) if node.op == "GatherV2" else 0
    batch = node.attr("batch_dims", 0)
    batch += rank(indices) if batch < 0 else 0
    if not 0 <= batch <= min(axis, rank(indices)):
        raise Unsupported("batch_dims does not fit the axis")
    positions = sym.in_bounds(b, sym.integers(b, indices), sym.size_of(b, params, axis))
    if sym.is_tracked(b, params) and sym.is_known(positions) and rank(indices) <= 1:
        entries = sym.entries(b, params)
        return sym.from_entries(b, [entries[i] for i in positions.ravel()], node.outputs[0])
    if not batch:
        return taken(b, b.value(params), positions, axis)

    sym.require_same_sizes(b, sym.sizes_of(b, params)[:batch], sym.sizes_of(b, indices)[:batch])
    # GatherND reads along the axis that follows the batch.
    source = transposed(b, b.value(params), _moved(rank(params), [axis], batch))
    result = b.op("GatherND", source, sym.tensor(b, sym.trailing(positions)), batch_dims=batch)
    return transposed(b, result, _moved(rank(node.outputs[0]), range(batch, rank(indices)), axis))


def _moved(count: int, axes: Sequence[int], destination: int) -> list[int]:
    """The permutation that moves these axes to start at `destination`."""
    others = [axis for axis in range(count) if axis not in axes]
    return [*others[:destination], *axes, *others[destination:]]


def index_depth(indices: Value) -> int:
    if not rank(indices) or (depth := dims(indices)[-1]) is None:
        raise Unsupported("the last dimension of the indices must be static")
    return depth


def coordinates_in_bounds(b: Builder, indices: Value, sizes: Sequence[Operand]) -> Operand:
    """Like `in_bounds`, for indices whose last axis holds one coordinate for each of the sizes."""
    given = sym.integers(b, indices)
    if sym.is_known(given):
        for axis, size in enumerate(sizes):
            sym.in_bounds(b, given[..., axis], size)
        return given
    for size in sizes:
        sym.require(b, size > 0, "an index is out of range")
    limits = np.array(sizes) if sym.is_known(*sizes) else Expr(b, sym.vector(b, sizes))
    safe = sym.clamp(given, 0, limits - 1)
    b.require(sym.equal(safe, given).value)
    return safe


@lowers("GatherNd", dtypes=None)
def gather_nd(b: Builder, node: Node) -> OnnxValue:
    params, indices = node.inputs
    sizes, depth = sym.sizes_of(b, params), index_depth(indices)
    if not depth:
        return expanded(b, b.value(params), sym.sizes_of(b, indices)[:-1] + sizes)
    return b.op("GatherND", b.value(params), sym.tensor(b, coordinates_in_bounds(b, indices, sizes[:depth])))
