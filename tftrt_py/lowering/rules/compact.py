"""Ops that keep the entries that pass a test, so that the size of the result depends on the data."""

from __future__ import annotations

from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import FAR, Builder, OnnxValue
from tftrt_py.lowering.registry import TENSORS, lowers, rank
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.join import joined
from tftrt_py.lowering.rules.scatter import inverted
from tftrt_py.lowering.rules.shape import reshaped, squeezed
from tftrt_py.lowering.rules.slice import Cut, sliced, taken
from tftrt_py.lowering.rules.symbolic import Expr, Operand


def _true_positions(b: Builder, mask: Expr, length: Operand) -> Expr:
    """Where a bool vector is true."""
    if b.flavour == "classic":
        return Expr(b, squeezed(b, b.op("NonZero", mask.value), [0]))
    # TensorRT-RTX has no NonZero. Row 0 takes the false entries, and the rows after it the true ones.
    seen = Expr(b, b.cast(b.op("CumSum", b.cast(mask.value, "int32"), b.constant(0, "int32")), "int64"))
    rows = sym.where(mask, seen, 0)
    count = Expr(b, b.op("ReduceSum", sliced(b, seen.value, [Cut(0, -1, FAR)])))
    return Expr(b, sliced(b, inverted(b, rows, length, length + 1).value, [Cut(0, 1, count + 1)]))


@lowers("Where", dtypes=TENSORS)
def where(b: Builder, node: Node) -> OnnxValue:
    [x] = node.inputs
    sym.require(b, rank(x) > 0, "its input is a scalar")
    sizes = sym.sizes_of(b, x)
    mask = Expr(b, reshaped(b, b.cast(b.value(x), "bool"), [-1]), "bool")
    rest = sym.trailing(_true_positions(b, mask, sym.product(sizes)))
    coordinates = []
    for size in (sym.maximum(size, 1) for size in sizes[:0:-1]):
        coordinates.append((rest % size).value)
        rest //= size
    return joined(b, [rest.value, *coordinates[::-1]], 1)


@lowers("DynamicPartition", dtypes=TENSORS)
def dynamic_partition(b: Builder, node: Node) -> list[OnnxValue]:
    x, partitions = node.inputs
    outer, sizes = sym.sizes_of(b, partitions), sym.sizes_of(b, x)
    sym.require_same_sizes(b, outer, sizes[: len(outer)])
    count, parts = sym.product(outer), range(len(node.outputs))
    rows = reshaped(b, b.value(x), [count, *sizes[len(outer) :]])
    ids = sym.in_bounds(b, sym.integers(b, partitions), len(parts))
    if sym.is_known(ids):
        return [taken(b, rows, (ids.ravel() == part).nonzero()[0], 0) for part in parts]
    flat = Expr(b, reshaped(b, ids.value, [-1]))
    return [taken(b, rows, _true_positions(b, sym.equal(flat, part), count), 0) for part in parts]
