"""Ops that make a tensor from a few numbers, or by repeating a smaller one."""

from __future__ import annotations

from collections.abc import Sequence

from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import INTEGERS, TENSORS, dims, lowers, rank
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import choose, unsqueeze
from tftrt_py.lowering.rules.symbolic import Expr, Operand


def expanded(b: Builder, x: OnnxValue, sizes: Sequence[Operand]) -> OnnxValue:
    return b.op("Expand", x, sym.vector(b, sizes)) if sizes else x


def chosen(b: Builder, condition: Operand, x: OnnxValue, y: OnnxValue, dtype: str) -> OnnxValue:
    return choose(b, sym.tensor(b, condition, "bool"), x, y, dtype)


@lowers("Fill", dtypes=TENSORS)
def fill(b: Builder, node: Node) -> OnnxValue:
    shape, value = node.inputs
    sym.require(b, rank(value) == 0, "the value is not a scalar")
    return expanded(b, b.value(value), [sym.natural(b, n, "a size") for n in sym.entries(b, shape)])


@lowers("ZerosLike", "OnesLike", dtypes=TENSORS)
def constant_like(b: Builder, node: Node) -> OnnxValue:
    [x] = node.inputs
    return expanded(b, b.constant(node.op == "OnesLike", x.dtype), sym.sizes_of(b, x))


@lowers("BroadcastTo", dtypes=TENSORS)
def broadcast_to(b: Builder, node: Node) -> OnnxValue:
    x, shape = node.inputs
    sizes = [sym.natural(b, n, "a size") for n in sym.entries(b, shape)]
    inner = zip(sym.sizes_of(b, x)[::-1], sizes[::-1], dims(node.outputs[0])[::-1], strict=False)
    for axis, (have, want, static) in enumerate(inner, 1):
        # ONNX would also stretch a 1 in the shape to fit the input.
        if not sym.is_exactly(have, 1):
            sym.require(b, sym.equal(have, want) | sym.equal(have, 1), "the shapes do not broadcast")
        sizes[-axis] = want if static is None else static
    return expanded(b, b.value(x), sizes)


@lowers("Tile", dtypes=TENSORS)
def tile(b: Builder, node: Node) -> OnnxValue:
    x, multiples = node.inputs
    repeats = [sym.natural(b, n, "a multiple") for n in sym.entries(b, multiples)]
    repeated = [size for size, n in zip(dims(x), repeats, strict=True) if not sym.is_exactly(n, 1)]
    if not repeated:
        return b.value(x)
    # A broadcast can be fused into its consumer.
    return b.op("Expand" if set(repeated) == {1} else "Tile", b.value(x), sym.vector(b, repeats))


def _require_progress(b: Builder, start: Operand, limit: Operand, delta: Operand) -> None:
    ascends = (delta > 0) & (limit >= start) if (delta < 0) is not True else False
    descends = (delta < 0) & (limit <= start) if (delta > 0) is not True else False
    sym.require(b, ascends | descends, "the range never reaches its limit")


def _size_counted_to(b: Builder, node: Node) -> Operand | None:
    """The size n of a range(0.0, float(n), 1.0). Keras builds each layer's causal mask this way."""
    start, limit, delta = node.inputs
    if start.constant != 0 or delta.constant != 1 or limit.producer.op != "Cast":
        return None
    [source] = limit.producer.inputs
    if not b.has(source) or not sym.is_tracked(b, source):
        return None
    [size] = sym.entries(b, source)
    sym.require(b, size <= 1 << 24, "float32 cannot count that far")
    return sym.natural(b, size, "the limit")


@lowers("Range", dtypes=None)
def range_(b: Builder, node: Node) -> OnnxValue:
    """Integers and float32."""
    [result] = node.outputs
    if result.dtype in INTEGERS:
        start, limit, delta = (sym.entries(b, value)[0] for value in node.inputs)
        _require_progress(b, start, limit, delta)
        delta = sym.where(sym.equal(delta, 0), 1, delta)
        return b.cast(b.op("Range", *(sym.scalar(b, n) for n in (start, limit, delta))), result.dtype)
    sym.require(b, result.dtype == "float32", f"{result.dtype} is not supported for this op")
    start, limit, delta = (sym.floats(b, value) for value in node.inputs)
    count = dims(result)[0]
    if count is None:
        count = _size_counted_to(b, node)
    if count is None:
        _require_progress(b, start, limit, delta)
        steps = sym.where(sym.equal(delta, 0), 0.0, sym.unary("Ceil", (limit - start) / delta))
        count = sym.maximum(sym.as_size(sym.trailing(steps)), 0)
    return (start + sym.astype(sym.arange(b, count), "float32") * delta).value


@lowers("LinSpace", dtypes=("float32",))
def lin_space(b: Builder, node: Node) -> OnnxValue:
    start, stop = (sym.floats(b, value) for value in node.inputs[:2])
    [count] = sym.entries(b, node.inputs[2])
    sym.require(b, count > 0, "the count is not positive")
    index, last = sym.arange(b, count), sym.maximum(count - 1, 1)
    inner = start + (stop - start) / sym.astype(last, "float32") * sym.astype(index, "float32")
    return sym.where(sym.equal(index, 0), start, sym.where(sym.equal(index, last), stop, inner)).value


@lowers("OneHot", dtypes=TENSORS)
def one_hot(b: Builder, node: Node) -> OnnxValue:
    indices, depth, on, off = node.inputs
    axis = node.attr("axis") % (rank(indices) + 1)
    classes = sym.arange(b, sym.natural(b, sym.entries(b, depth)[0], "the depth"))
    # ONNX's OneHot would count a negative index from the end.
    column = Expr(b, unsqueeze(b, b.indices(indices), [axis]))
    hot = sym.equal(column, sym.trailing(classes, rank(indices) - axis))
    return chosen(b, hot, b.value(on), b.value(off), on.dtype)
