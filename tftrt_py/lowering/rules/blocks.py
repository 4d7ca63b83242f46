"""Ops that move blocks of an image into its batch or channel axis, and back."""

from __future__ import annotations

from collections.abc import Sequence

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import Builder, Mark, OnnxValue
from tftrt_py.lowering.registry import FLOATS, TENSORS, lowers, rank
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.pad import margins_of, padded
from tftrt_py.lowering.rules.shape import reshaped, transposed
from tftrt_py.lowering.rules.slice import Cut, sliced, taken
from tftrt_py.lowering.rules.symbolic import Operand

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
_SWAP_MIDDLE = (0, 1, 3, 2, 4, 5)


def _regrouped(
    b: Builder, x: OnnxValue, split: Sequence[Operand], perm: Sequence[int], merged: Sequence[Operand]
) -> OnnxValue:
    """A size that does not divide evenly makes the first Reshape fail."""
    return reshaped(b, transposed(b, reshaped(b, x, split), perm), merged)


def _interleaved(first: Sequence[Operand], second: Sequence[Operand]) -> list[Operand]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


@lowers("DepthToSpace", "SpaceToDepth", dtypes=TENSORS)
def depth_and_space(b: Builder, node: Node) -> OnnxValue:
    [x], k, layout = node.inputs, node.attr("block_size"), node.attr("data_format")
    if layout == "NCHW" and x.dtype in FLOATS:
        return b.op(node.op, b.value(x), blocksize=k)
    if layout != "NHWC":
        raise Unsupported(f"{layout} is not supported for {x.dtype}")
    if x.dtype in FLOATS:
        return transposed(b, b.op(node.op, transposed(b, b.value(x), TO_NCHW), blocksize=k), TO_NHWC)
    n, h, w, c = sym.sizes_of(b, x)
    if node.op == "DepthToSpace":
        c //= k * k
        return _regrouped(b, b.value(x), [n, h, w, k, k, c], _SWAP_MIDDLE, [n, h * k, w * k, c])
    h, w = h // k, w // k
    return _regrouped(b, b.value(x), [n, h, k, w, k, c], _SWAP_MIDDLE, [n, h, w, c * (k * k)])


def _blocks(b: Builder, node: Node) -> list[Operand]:
    blocks = sym.entries(b, node.inputs[1]) if node.op.endswith("ND") else [node.attr("block_size")] * 2
    sym.require(b, len(blocks) <= 3, "it has more than 3 block axes")
    for block in blocks:
        sym.require(b, block > 0, "a block size is not positive")
    return [sym.maximum(block, 1) for block in blocks]


@lowers("SpaceToBatchND", "SpaceToBatch", dtypes=TENSORS)
def space_to_batch(b: Builder, node: Node) -> OnnxValue:
    """At most 3 block axes."""
    x, blocks, margins = node.inputs[0], _blocks(b, node), margins_of(b, node.inputs[-1])
    count = len(blocks)
    batch, *sizes = sym.sizes_of(b, x)
    rest = sizes[count:]
    outer = [(n + sum(margin)) // k for n, margin, k in zip(sizes[:count], margins, blocks, strict=True)]
    whole = padded(b, b.value(x), [(0, 0), *margins, *[(0, 0)] * len(rest)])
    batched = _regrouped(
        b,
        whole,
        [batch, *_interleaved(outer, blocks), sym.product(rest)],
        [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)],
        [sym.product([batch, *blocks]), *outer, *rest],
    )
    return Mark("SpaceToBatch", whole, tuple(blocks)).on(batched)


@lowers("BatchToSpaceND", "BatchToSpace", dtypes=TENSORS)
def batch_to_space(b: Builder, node: Node) -> OnnxValue:
    """At most 3 block axes."""
    x, blocks, crops = node.inputs[0], _blocks(b, node), margins_of(b, node.inputs[-1])
    count = len(blocks)
    batch, *sizes = sym.sizes_of(b, x)
    batch, outer, rest = batch // sym.product(blocks), sizes[:count], sizes[count:]
    spatial = [n * k for n, k in zip(outer, blocks, strict=True)]
    perm = [count, *_interleaved(range(count + 1, 2 * count + 1), range(count)), 2 * count + 1]
    whole = _regrouped(b, b.value(x), [*blocks, batch, *outer, sym.product(rest)], perm, [batch, *spatial, *rest])
    Mark("BatchToSpace", b.value(x), tuple(blocks)).on(whole)
    cuts = []
    for axis, (size, (before, after)) in enumerate(zip(spatial, crops, strict=True), 1):
        if not sym.is_exactly(before + after, 0):
            if not sym.is_known(size):  # Read from `whole`, which outlasts the fusion into a dilated convolution.
                size = sym.Expr(b, b.op("Shape", whole, start=axis, end=axis + 1), natural=True)
            sym.require(b, size - after >= before, "it crops more than there is")
            cuts.append(Cut(axis, before, size - after))
    return sliced(b, whole, cuts)


@lowers("ExtractImagePatches", dtypes=TENSORS)
def extract_image_patches(b: Builder, node: Node) -> OnnxValue:
    [x] = node.inputs
    windows, strides, rates = (node.attr(name) for name in ("ksizes", "strides", "rates"))
    is_spatial = all(len(v) == 4 and v[0] == v[3] == 1 and min(v) > 0 for v in (windows, strides, rates))
    sym.require(b, is_spatial and rank(x) == 4, "patches must span only height and width")
    batch, *sizes, channels = sym.sizes_of(b, x)
    counts, margins = [], []
    for size, window, stride, rate in zip(sizes, windows[1:3], strides[1:3], rates[1:3], strict=True):
        span = (window - 1) * rate + 1
        if node.attr("padding") == "SAME":
            counts.append((size + (stride - 1)) // stride)
            total = sym.maximum(counts[-1] * stride + (span - stride) - size, 0)
            margins.append((total // 2, total - total // 2))
        else:
            sym.require(b, size >= span, "a patch is larger than the image")
            counts.append(sym.maximum(size - span, 0) // stride + 1)
            margins.append((0, 0))
    result = padded(b, b.value(x), [(0, 0), *margins, (0, 0)])
    for axis in (2, 1):
        count, window, stride, rate = counts[axis - 1], windows[axis], strides[axis], rates[axis]
        if (stride, rate) == (window, 1):
            result = sliced(b, result, [Cut(axis, 0, count * window)])
        else:
            positions = sym.trailing(sym.arange(b, count) * stride) + sym.arange(b, window) * rate
            result = taken(b, result, positions, axis)
    split = [batch, *_interleaved(counts, windows[1:3]), channels]
    return _regrouped(b, result, split, _SWAP_MIDDLE, [batch, *counts, channels * (windows[1] * windows[2])])
