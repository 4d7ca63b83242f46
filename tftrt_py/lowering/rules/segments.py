"""Segment reductions and Bincount. TensorRT has no scatter that adds, so each segment reads its own rows."""

from __future__ import annotations

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.graph.types import element_count
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import FLOATS, INTEGERS, dims, lowers, rank
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import apply, unsqueeze
from tftrt_py.lowering.rules.reduce import of_nothing, reduced
from tftrt_py.lowering.rules.symbolic import Operand

_DTYPES = ("float32", *INTEGERS)
# The work may be this many times the size of the data, or this many entries in all.
_MAX_GROWTH = 16
_MAX_ENTRIES = 1 << 20
# With a count that is not known, the data must be small enough to leave room for this many segments.
_LEAST_ROOM = 1024
_TOO_COSTLY = "TensorRT has no scatter that adds, and there are too many segments to do without"


def _affordable(b: Builder, count: Operand, data: Value, growth: int = _MAX_GROWTH) -> Operand:
    """The number of segments, if each of them can afford to look at all of the data."""
    count = sym.natural(b, count, "the number of segments")
    size = element_count(data.shape)
    room = growth if size is None else max(growth, _MAX_ENTRIES // max(size, 1))
    sym.require(b, sym.is_known(count) or room >= _LEAST_ROOM, _TOO_COSTLY)
    sym.require(b, count <= room, _TOO_COSTLY)
    return sym.minimum(count, room)


def _members(b: Builder, ids: OnnxValue, count: Operand) -> OnnxValue:
    """For ids of [..., 1, rows], whether each row is in each segment, as [..., segments, rows]."""
    return b.op("Equal", sym.tensor(b, sym.trailing(sym.arange(b, count))), ids)


def _as_row(b: Builder, x: OnnxValue) -> OnnxValue:
    return b.op("Reshape", x, b.int64s([1, -1]))


def _row_table(ids: np.ndarray, count: int) -> np.ndarray:
    """The rows of each segment, padded with -1."""
    rows = np.flatnonzero(ids >= 0)
    rows = rows[np.argsort(ids[rows], kind="stable")]
    segments = ids[rows]
    places = np.arange(rows.size) - np.searchsorted(segments, segments)
    width = int(places.max(initial=0)) + 1
    if count * width > _MAX_GROWTH * ids.size + _LEAST_ROOM:
        raise Unsupported("its segments are too uneven in size")
    table = np.full((count, width), -1)
    table[segments, places] = rows
    return table


def _combine(b: Builder, node: Node, kind: str, count: Operand) -> tuple[OnnxValue, OnnxValue]:
    """Each segment's reduction, and its number of rows in a shape that broadcasts against that."""
    data, ids = node.inputs[:2]
    sym.require(b, 0 not in dims(data) and not sym.is_exactly(count, 0), "its data or result is empty")
    sizes = sym.sizes_of(b, data)
    sym.require_same_sizes(b, sizes[: rank(ids)], sym.sizes_of(b, ids))
    inner = sizes[rank(ids) :]
    rows = b.value(data)
    if rank(ids) != 1:
        rows = b.op("Reshape", rows, sym.vector(b, [-1, *inner]))
    limit = count if sym.is_known(count) else sym.Expr(b, sym.scalar(b, count))
    sym.require(b, sym.integers(b, ids) < limit, "a segment id is out of range")
    if ids.constant is not None and sym.is_known(count):
        table = _row_table(ids.constant.ravel(), count)
        members = b.constant(table >= 0, "bool")
        rows = b.op("Gather", rows, b.constant(table.clip(0), "int64"))
    else:
        members = _members(b, _as_row(b, b.indices(ids)), _affordable(b, count, data))
        rows = unsqueeze(b, rows, [0])
    members = unsqueeze(b, members, range(2, 2 + len(inner)))
    kept = apply(b, "Where", members, rows, of_nothing(kind, data.dtype), dtype=data.dtype)
    tally = b.op("ReduceSum", b.cast(members, data.dtype), b.int64s([1]), keepdims=0)
    return reduced(b, kind, kept, [1], data.dtype), tally


@lowers(*(f"UnsortedSegment{kind}" for kind in ("Sum", "Prod", "Max", "Min")), dtypes=_DTYPES)
def unsorted_segments(b: Builder, node: Node) -> OnnxValue:
    """With constant ids, few segments or little data."""
    kind = node.op.removeprefix("UnsortedSegment")
    [count] = sym.entries(b, node.inputs[2])
    result, _ = _combine(b, node, kind, sym.natural(b, count, "the number of segments"))
    if kind in ("Max", "Min") and node.attr("T") in FLOATS:
        # TensorFlow starts from the farthest finite number.
        limits = np.finfo(np.float32)
        return apply(b, kind, result, float(limits.min if kind == "Max" else limits.max))
    return result


@lowers(*(f"Segment{kind}" for kind in ("Sum", "Prod", "Max", "Min", "Mean")), dtypes=_DTYPES)
def sorted_segments(b: Builder, node: Node) -> OnnxValue:
    """With constant ids or little data."""
    kind, dtype = node.op.removeprefix("Segment"), node.attr("T")
    ids = sym.integers(b, node.inputs[1])
    sym.require(b, rank(node.inputs[1]) == 1 and 0 not in dims(node.inputs[1]), "its ids are not a list")
    if sym.is_known(ids):
        previous, count = np.append(0, ids[:-1]), int(ids[-1]) + 1
    else:
        previous = ids.apply("Pad", b.int64s([1, 0])).apply("Slice", b.int64s([0]), b.int64s([-1]))
        count = sym.maximum(ids.apply("ReduceMax", keepdims=1) + 1, 1)
    sym.require(b, previous <= ids, "its ids are negative or not sorted")
    result, tally = _combine(b, node, "Sum" if kind == "Mean" else kind, count)
    if kind == "Mean":
        return b.op("Div", result, apply(b, "Max", tally, 1, dtype=dtype))
    if kind in ("Max", "Min"):
        return apply(b, "Where", apply(b, "Equal", tally, 0, dtype=dtype), 0, result, dtype=dtype)
    return result


def _bin_count(b: Builder, size: Value) -> Operand:
    """With minlength equal to maxlength, `tf.math.bincount` asks for min(n, max(n, ...)), which is n."""
    if size.producer.op == "Minimum":
        most, other = size.producer.inputs
        if most.constant is not None and other.producer.op == "Maximum":
            least = other.producer.inputs[0].constant
            if least is not None and least >= most.constant:
                return int(most.constant)
    return sym.entries(b, size)[0]


@lowers("Bincount", "DenseBincount", dtypes=_DTYPES)
def bincount(b: Builder, node: Node) -> OnnxValue:
    """With few bins or little data. For a matrix, up to 1024 bins."""
    values, size, weights = node.inputs
    dtype = node.attr("T")
    by_row = node.op == "DenseBincount" and rank(values) == 2
    sym.require(b, node.op == "Bincount" or rank(values) in (1, 2), "its input is not a vector or matrix")
    sym.require(b, 0 not in dims(values), "its input is empty")
    sym.require(b, sym.integers(b, values) >= 0, "a value is negative")
    # A row is one example's ids, which are few, and the result already has an entry for each bin.
    count = _affordable(b, _bin_count(b, size), values, _LEAST_ROOM if by_row else _MAX_GROWTH)

    def rows(x: OnnxValue) -> OnnxValue:
        return unsqueeze(b, x, [1]) if by_row else _as_row(b, x)

    members, axis = _members(b, rows(b.indices(values)), count), 1 + by_row
    if 0 in dims(weights) or node.attr("binary_output"):
        total = b.op("ReduceSum", b.cast(members, dtype), b.int64s([axis]), keepdims=0)
        return apply(b, "Min", total, 1, dtype=dtype) if node.attr("binary_output") else total
    sym.require_same_sizes(b, sym.sizes_of(b, values), sym.sizes_of(b, weights))
    return reduced(b, "Sum", apply(b, "Where", members, rows(b.value(weights)), 0, dtype=dtype), [axis], dtype)
