"""Ops that find where values belong in a sorted list."""

from __future__ import annotations

from collections.abc import Callable

from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import INTEGERS, NUMBERS, lowers, rank
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import as_float32, require_same_size
from tftrt_py.lowering.rules.fill import expanded
from tftrt_py.lowering.rules.symbolic import Expr


def _bisected(b: Builder, values: Value, length: int, goes_after: Callable[[OnnxValue], OnnxValue]) -> OnnxValue:
    """Takes the steps of C++'s binary search, so that it agrees on NaN and on unsorted lists too."""
    low = Expr(b, expanded(b, b.constant(0, "int64"), sym.sizes_of(b, values)))
    high = length
    for _ in range(length.bit_length()):
        middle = (low + high) // 2
        is_after = Expr(b, goes_after(sym.minimum(middle, length - 1).value), "bool") & (low < high)
        low, high = sym.where(is_after, middle + 1, low), sym.where(is_after, high, middle)
    return low.value


@lowers("Bucketize", dtypes=("float32", *INTEGERS))
def bucketize(b: Builder, node: Node) -> OnnxValue:
    [values], boundaries = node.inputs, list(node.attr("boundaries"))
    sym.require(b, boundaries == sorted(boundaries), "its boundaries are not sorted")
    x, table = as_float32(b, values), b.constant(boundaries, "float32")

    def goes_after(places: OnnxValue) -> OnnxValue:
        return b.op("Not", b.op("Less", x, b.op("Gather", table, places)))

    return b.cast(_bisected(b, values, len(boundaries), goes_after), "int32")


@lowers("LowerBound", "UpperBound", dtypes=NUMBERS)
def search_sorted(b: Builder, node: Node) -> OnnxValue:
    """The length of the sorted rows must be static."""
    rows, values = node.inputs
    sym.require(b, rank(rows) == rank(values) == 2, "its inputs are not matrices")
    require_same_size(b, rows, 0, values, 0)
    length = sym.size_of(b, rows, 1)
    sym.require(b, sym.is_known(length), "the length of the sorted rows must be static")

    def goes_after(places: OnnxValue) -> OnnxValue:
        entries = b.op("GatherElements", b.value(rows), places, axis=1)
        if node.op == "LowerBound":
            return b.op("Less", entries, b.value(values))
        return b.op("Not", b.op("Less", b.value(values), entries))

    return b.cast(_bisected(b, values, length, goes_after), node.outputs[0].dtype)
