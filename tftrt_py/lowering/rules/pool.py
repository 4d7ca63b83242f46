"""Pooling."""

from __future__ import annotations

import itertools

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import FLOATS, dims, lowers, rank, require_constant
from tftrt_py.lowering.rules.windows import Layout, Window, refuse_empty

_MAX_ARGMAX_WINDOW = 64


@lowers("MaxPool", "MaxPoolV2", "MaxPool3D", "AvgPool", "AvgPool3D", dtypes=FLOATS)
def pool(b: Builder, node: Node) -> OnnxValue:
    """The window must be constant, and may not span the batch or the channels."""
    x, window = node.inputs[0], _window(node)
    refuse_empty(node)
    padding = window.padding_attributes(x)
    if padding is None:
        raise Unsupported("SAME padding of a dynamic size needs a window as long as its stride")
    if any(max(slide.pads or (0,)) >= slide.kernel for slide in window.slides):
        raise Unsupported("its padding is as long as its window")
    op = "AveragePool" if node.op.startswith("Avg") else "MaxPool"
    y = b.op(op, _with_room(b, x, window), **window.attributes(), **padding)
    return window.layout.from_onnx(b, y)


def _with_room(b: Builder, x: Value, window: Window) -> OnnxValue:
    """The input in ONNX's layout, behind a Reshape that fails if no window fits in it.

    A check would come too late: ONNX Runtime's pools then make up a window, or divide by zero.
    """
    sizes: list[int | OnnxValue] = []
    for slide, axis in zip(window.slides, window.layout.spatial_axes, strict=True):
        least = 1 if slide.pads is None else slide.reach - sum(slide.pads)
        is_safe = dims(x)[axis] is not None or least <= 1
        sizes.append(0 if is_safe else b.op("Max", b.dim(x, axis), b.int64s([least])))
    data = window.layout.to_onnx(b, b.value(x))
    return b.op("Reshape", data, b.vector([0, 0, *sizes])) if any(sizes) else data


def _window(node: Node) -> Window:
    layout = Layout.of(node, rank(node.inputs[0]))
    if node.op == "MaxPoolV2":
        kernel, strides = (require_constant(v, "the window").tolist() for v in node.inputs[1:])
    else:
        kernel, strides = node.attr("ksize"), node.attr("strides")
    return Window.of(node, layout, layout.spatial(kernel, "the window"), strides)


@lowers("MaxPoolWithArgmax", dtypes=FLOATS)
def max_pool_with_argmax(b: Builder, node: Node) -> list[OnnxValue | None]:
    """The indices need a static image size and a window of at most 64 entries."""
    maxima = pool(b, node)
    if not node.outputs[1].uses:
        return [maxima, None]
    [x] = node.inputs
    (_, height, width, depth), (_, rows, columns, _) = dims(x), dims(node.outputs[0])
    down, across = _window(node).slides
    if not (height and width and depth and rows and columns):
        raise Unsupported("its indices need a static image size")
    if down.kernel * across.kernel > _MAX_ARGMAX_WINDOW:
        raise Unsupported(f"its indices need a window of at most {_MAX_ARGMAX_WINDOW} entries")
    (top, bottom), (left, right) = down.padding(height) or (0, 0), across.padding(width) or (0, 0)

    # TensorRT's MaxPool gives no indices, so look for the first entry of each window that equals its maximum.
    data, wanted, lowest = (
        b.cast(b.value(x), "float32"),
        b.cast(maxima, "float32"),
        b.constant(-np.inf, "float32"),
    )
    b.require(b.op("Greater", data, lowest))
    padded = b.op("Pad", data, b.int64s([0, top, left, 0, 0, bottom, right, 0]), lowest)
    index = b.constant(0, "int64")
    for i, j in reversed(list(itertools.product(range(down.kernel), range(across.kernel)))):
        ends = [i + (rows - 1) * down.stride + 1, j + (columns - 1) * across.stride + 1]
        tap = b.op("Slice", padded, *map(b.int64s, ([i, j], ends, [1, 2], [down.stride, across.stride])))
        index = b.op("Where", b.op("Equal", tap, wanted), b.constant((i * width + j) * depth, "int64"), index)
    corners = np.add.outer((np.arange(rows) * down.stride - top) * width, np.arange(columns) * across.stride - left)
    index = b.op("Add", index, b.constant(corners[..., None] * depth, "int64"))
    index = b.op("Add", index, b.int64s(range(depth)))
    if node.attr("include_batch_in_index"):
        step = b.constant(height * width * depth, "int64")
        end = b.op("Mul", b.op("Squeeze", b.dim(x, 0), b.int64s([0])), step)
        starts = b.op("Range", b.constant(0, "int64"), end, step)
        index = b.op("Add", index, b.op("Unsqueeze", starts, b.int64s([1, 2, 3])))
    return [maxima, b.cast(index, node.outputs[1].dtype)]
