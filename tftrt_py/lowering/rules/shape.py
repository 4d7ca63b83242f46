"""Ops that read a shape, or change one without changing the entries."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import INTEGERS, TENSORS, dims, lowers, rank, require_constant
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import unsqueeze
from tftrt_py.lowering.rules.symbolic import Operand


def reshaped(b: Builder, x: OnnxValue, sizes: Sequence[Operand]) -> OnnxValue:
    """A Reshape in which 0 means an empty axis, as in TensorFlow."""
    kept = [not sym.is_known(n) and n.dim_of == (x, axis) for axis, n in enumerate(sizes)]
    if all(keep or (sym.is_known(n) and n != 0) for keep, n in zip(kept, sizes, strict=True)):
        # ONNX's 0 copies the input's dimension, so the shape can be a constant.
        return b.op("Reshape", x, b.int64s(0 if keep else n for keep, n in zip(kept, sizes, strict=True)))
    return b.op("Reshape", x, sym.vector(b, sizes), allowzero=1)


def transposed(b: Builder, x: OnnxValue, perm: Sequence[int]) -> OnnxValue:
    return x if list(perm) == sorted(perm) else b.op("Transpose", x, perm=list(perm))


def squeezed(b: Builder, x: OnnxValue, axes: Sequence[int]) -> OnnxValue:
    return b.op("Squeeze", x, b.int64s(axes)) if axes else x


@lowers("Shape", "ShapeN", dtypes=TENSORS)
def shape(b: Builder, node: Node) -> list[OnnxValue]:
    pairs = zip(node.inputs, node.outputs, strict=True)
    return [sym.from_entries(b, sym.sizes_of(b, x), result) for x, result in pairs]


@lowers("Size", dtypes=TENSORS)
def size(b: Builder, node: Node) -> OnnxValue:
    return sym.from_entries(b, [sym.product(sym.sizes_of(b, node.inputs[0]))], node.outputs[0])


@lowers("Rank", dtypes=TENSORS)
def rank_of(b: Builder, node: Node) -> OnnxValue:
    return b.constant(rank(node.inputs[0]), "int32")


@lowers("Reshape", dtypes=TENSORS)
def reshape(b: Builder, node: Node) -> OnnxValue:
    x, wanted = node.inputs
    if sym.is_tracked(b, x) and node.outputs[0].shape in ((), (1,)) and wanted.is_constant:
        return sym.from_entries(b, sym.entries(b, x), node.outputs[0])
    sizes = []
    for entry, static in zip(sym.entries(b, wanted), dims(node.outputs[0]), strict=True):
        if static is not None:
            # Shape inference takes a lone unknown entry for -1.
            sym.require(b, sym.equal(entry, static) | sym.equal(entry, -1), "the shape does not fit")
        sizes.append(entry if static is None else static)
    return reshaped(b, b.value(x), _with_wildcard(b, x, sizes))


def _with_wildcard(b: Builder, x: Value, sizes: list[Operand]) -> list[Operand]:
    """Puts -1 for the one dynamic size, where that is sure to come to the same."""
    dynamic = [n for n in sizes if not sym.is_known(n)]
    if len(dynamic) != 1 or dims(x).count(None) != 1:
        return sizes
    is_own = dynamic[0].dim_of == (b.value(x), dims(x).index(None))
    rest = math.prod(n for n in sizes if sym.is_known(n))
    if is_own and 0 < rest == math.prod(n for n in dims(x) if n is not None):
        return [n if sym.is_known(n) else -1 for n in sizes]
    return sizes


@lowers("Squeeze", dtypes=TENSORS)
def squeeze(b: Builder, node: Node) -> OnnxValue:
    [x] = node.inputs
    axes = {axis % rank(x) for axis in node.attr("squeeze_dims") or ()}
    if not axes and None in dims(x):
        raise Unsupported("the rank of its result depends on a dynamic dimension")
    return squeezed(b, b.value(x), sorted(axes) or [axis for axis, n in enumerate(dims(x)) if n == 1])


@lowers("ExpandDims", dtypes=TENSORS)
def expand_dims(b: Builder, node: Node) -> OnnxValue:
    x, axis = node.inputs
    position = sym.constant_axis(axis, rank(x) + 1)
    if not rank(x) and sym.is_tracked(b, x):
        return sym.from_entries(b, sym.entries(b, x), node.outputs[0])
    return unsqueeze(b, b.value(x), [position])


@lowers("EnsureShape", dtypes=TENSORS)
def ensure_shape(b: Builder, node: Node) -> OnnxValue:
    [x], wanted = node.inputs, dims(node.outputs[0])
    if dims(x) == wanted:
        return b.value(x)
    actual = sym.sizes_of(b, x)
    sizes = [have if want is None else want for have, want in zip(actual, wanted, strict=True)]
    sym.require_same_sizes(b, actual, sizes)
    return reshaped(b, b.value(x), sizes)


@lowers("Transpose", "ConjugateTranspose", dtypes=TENSORS)
def transpose(b: Builder, node: Node) -> OnnxValue:
    """The permutation must be constant."""
    x, perm = node.inputs
    axes = [axis + rank(x) if axis < 0 else axis for axis in require_constant(perm, "the permutation").tolist()]
    if sorted(axes) != list(range(rank(x))):
        raise Unsupported("the permutation is not valid")
    return transposed(b, b.value(x), axes)


@lowers("BroadcastArgs", dtypes=INTEGERS)
def broadcast_args(b: Builder, node: Node) -> OnnxValue:
    shapes = [sym.entries(b, value) for value in node.inputs]
    length = max(map(len, shapes))
    sizes = []
    for m, n in zip(*([1] * (length - len(entries)) + entries for entries in shapes), strict=True):
        fits = sym.equal(m, 1) | sym.equal(n, 1) | sym.equal(m, n)
        sym.require(b, fits & (m >= 0) & (n >= 0), "the shapes do not broadcast")
        sizes.append(m if sym.is_exactly(n, 1) else sym.where(sym.equal(m, 1), n, m))
    return sym.from_entries(b, sizes, node.outputs[0])


@lowers("DataFormatVecPermute", dtypes=INTEGERS)
def data_format_vec_permute(b: Builder, node: Node) -> OnnxValue:
    [x] = node.inputs
    source, target = node.attr("src_format"), node.attr("dst_format")
    if dims(x)[:1] == (len(source) - 2,):
        source, target = ([axis for axis in order if axis not in "NC"] for order in (source, target))
    if dims(x) not in ((len(source),), (len(source), 2)) or sorted(source) != sorted(target):
        raise Unsupported("the input's shape must be static and fit the formats")
    return b.op("Gather", b.value(x), b.int64s(source.index(axis) for axis in target))
