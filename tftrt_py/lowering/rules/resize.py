"""Image resizing. Source positions follow TensorFlow's float32 steps, so that they round alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import TENSORS, dims, lowers
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import ALL_NUMBERS
from tftrt_py.lowering.rules.blocks import TO_NCHW, TO_NHWC
from tftrt_py.lowering.rules.shape import reshaped, transposed
from tftrt_py.lowering.rules.slice import taken
from tftrt_py.lowering.rules.symbolic import Expr, Operand

# The source pixels of each output pixel along one axis, and their weights. Both are [output, tap].
Taps = tuple[Operand, Operand]

_BICUBIC_STEPS = 1024  # TensorFlow looks bicubic weights up in a table.
_TINY = 1000 * float(np.finfo(np.float32).tiny)


def _real(x: Operand) -> Operand:
    # NumPy 1 would widen a float32 scalar.
    return sym.astype(np.atleast_1d(x) if sym.is_known(x) else x, "float32")


def _pixel(position: Operand, size: Operand) -> Operand:
    return sym.clamp(sym.astype(position, "int64"), 0, size - 1)


def _axes(b: Builder, image: Value, wanted: Value) -> list[tuple[int, Operand, Operand]]:
    """The axis, its size and its new size, for the height and the width."""
    axes = []
    for axis, new in zip((1, 2), sym.entries(b, wanted), strict=True):
        size = sym.size_of(b, image, axis)
        sym.require(b, (size > 0) & (new > 0), "an image is empty")
        axes.append((axis, size, sym.maximum(new, 1)))
    return axes


def _convention(node: Node) -> str:
    if node.attr("half_pixel_centers"):
        if node.attr("align_corners"):
            raise Unsupported("align_corners and half_pixel_centers are both set")
        return "half_pixel"
    return "align_corners" if node.attr("align_corners") else "asymmetric"


def _scale(node: Node, size: Operand, new: Operand) -> Operand:
    inset = sym.where(new > 1, 1, 0) if _convention(node) == "align_corners" else 0
    return _real(size - inset) / _real(new - inset)


def _onnx_resize(b: Builder, x: OnnxValue, *target: OnnxValue | None, **attrs: str) -> OnnxValue:
    return transposed(b, b.op("Resize", transposed(b, x, TO_NCHW), None, *target, **attrs), TO_NHWC)


@lowers("ResizeBilinear", dtypes=ALL_NUMBERS)
def resize_bilinear(b: Builder, node: Node) -> OnnxValue:
    image = node.inputs[0]
    sizes = [sym.size_of(b, image, 0), sym.size_of(b, image, 3), *(new for *_, new in _axes(b, *node.inputs))]
    x, target = sym.floats(b, image).value, sym.vector(b, sizes)
    return _onnx_resize(b, x, None, target, mode="linear", coordinate_transformation_mode=_convention(node))


@lowers("ResizeNearestNeighbor", dtypes=TENSORS)
def resize_nearest(b: Builder, node: Node) -> OnnxValue:
    image, convention = node.inputs[0], _convention(node)
    sources, factors = {}, []
    for axis, size, new in _axes(b, *node.inputs):
        centres = _real(sym.arange(b, new)) + (0.5 if convention == "half_pixel" else 0)
        position = centres * _scale(node, size, new) + (0.5 if convention == "align_corners" else 0)
        sources[axis] = _pixel(position, size)
        if sym.is_known(sources[axis]) and np.array_equal(sources[axis], np.arange(size).repeat(new // size)):
            factors.append(new // size)
    result = b.value(image)
    if len(factors) == 2 and image.dtype == "float32":
        # At other factors, ONNX's Resize can round to another pixel than TensorFlow does.
        modes = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        return _onnx_resize(b, result, b.constant([1, 1, *factors], "float32"), **modes)
    for axis in (2, 1):
        result = taken(b, result, sources[axis], axis)
    return result


def _resampled(b: Builder, node: Node, taps_of: Callable[[int, Operand, Operand], Taps]) -> OnnxValue:
    result = sym.floats(b, node.inputs[0])
    for axis, size, new in _axes(b, *node.inputs[:2]):
        pixels, weights = taps_of(axis, size, new)
        gathered = Expr(b, taken(b, result.value, _pixel(pixels, size), axis), "float32")
        result = (gathered * sym.trailing(weights, 3 - axis)).apply("ReduceSum", b.int64s([axis + 1]), keepdims=0)
    return result.value


def _normalized(b: Builder, pixels: Operand, weights: Operand, size: Operand) -> Operand:
    """Drops the taps outside the image, and scales the others to add up to 1."""
    weights = sym.where((pixels >= 0) & (pixels < _real(size)), weights, 0.0)
    total = weights.sum(1, keepdims=True) if sym.is_known(weights) else weights.apply("ReduceSum", b.int64s([1]))
    return weights / sym.where(sym.unary("Abs", total) >= _TINY, total, math.inf)


def _outputs(b: Builder, new: Operand) -> Operand:
    return sym.trailing(_real(sym.arange(b, new)))


def _span(b: Builder, first: Operand, width: Operand) -> Operand:
    """Enough pixels, from `first` on, to cover this width."""
    return first + _real(sym.arange(b, sym.as_size(sym.unary("Ceil", width)) + 1))


def _cubic(x: Operand, a: float) -> Operand:
    outer = sym.where(x < 2, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a, 0.0)
    return sym.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, outer)


@lowers("ResizeBicubic", dtypes=ALL_NUMBERS)
def resize_bicubic(b: Builder, node: Node) -> OnnxValue:
    shift = 0.5 if _convention(node) == "half_pixel" else 0

    def taps_of(_: int, size: Operand, new: Operand) -> Taps:
        position = (_outputs(b, new) + shift) * _scale(node, size, new) - shift
        floor, offsets = sym.unary("Floor", position), _real(np.arange(-1, 3))
        fraction = sym.unary("Round", (position - floor) * _BICUBIC_STEPS) / _BICUBIC_STEPS
        pixels, distance = floor + offsets, sym.unary("Abs", fraction - offsets)
        return pixels, _normalized(b, pixels, _cubic(distance, -0.5), size) if shift else _cubic(distance, -0.75)

    return _resampled(b, node, taps_of)


@lowers("ResizeArea", dtypes=ALL_NUMBERS)
def resize_area(b: Builder, node: Node) -> OnnxValue:
    def taps_of(_: int, size: Operand, new: Operand) -> Taps:
        scale, outputs = _scale(node, size, new), _outputs(b, new)
        sym.require(b, scale > 0, "align_corners needs more than one pixel")
        start, stop = outputs * scale, (outputs + 1) * scale
        pixels = _span(b, sym.unary("Floor", start), scale)
        overlap = sym.maximum(sym.minimum(pixels + 1, stop) - sym.maximum(pixels, start), 0)
        # A tap of no weight stays inside the area, so that it cannot bring in a NaN.
        return sym.minimum(pixels, sym.unary("Ceil", stop) - 1), overlap / scale

    return _resampled(b, node, taps_of)


def _lanczos(x: Operand, radius: int) -> Operand:
    angle = sym.maximum(x, 1e-3) * math.pi
    wave = radius * sym.unary("Sin", angle) * sym.unary("Sin", angle / radius) / (angle * angle)
    return sym.where(x <= 1e-3, 1.0, sym.where(x > radius, 0.0, wave))


def _mitchell(x: Operand) -> Operand:
    outer = sym.where(x < 2, ((-7 / 18 * x + 2) * x - 10 / 3) * x + 16 / 9, 0.0)
    return sym.where(x < 1, (7 / 6 * x - 2) * x * x + 8 / 9, outer)


# Each kernel's radius, and its weight at a distance.
_KERNELS: dict[str, tuple[float, Callable[[Operand], Operand]]] = {
    **{f"lanczos{radius}": (radius, functools.partial(_lanczos, radius=radius)) for radius in (1, 3, 5)},
    "gaussian": (1.5, lambda x: sym.where(x < 1.5, sym.unary("Exp", -2 * x * x), 0.0)),
    "box": (1, lambda x: sym.where(x < 0.5, 1.0, sym.where(x > 0.5, 0.0, 0.5))),
    "triangle": (1, lambda x: sym.maximum(1 - x, 0)),
    "keyscubic": (2, functools.partial(_cubic, a=-0.5)),
    "mitchellcubic": (2, _mitchell),
}


@lowers("ScaleAndTranslate", dtypes=ALL_NUMBERS)
def scale_and_translate(b: Builder, node: Node) -> OnnxValue:
    name = node.attr("kernel_type").lower()
    sym.require(b, name in _KERNELS, f"it has no kernel named {name}")
    sym.require(b, dims(node.inputs[2]) == dims(node.inputs[3]) == (2,), "scale and translation need 2 entries")
    radius, kernel = _KERNELS[name]

    def taps_of(axis: int, size: Operand, new: Operand) -> Taps:
        scale, translation = (
            sym.floats(b, v).apply("Gather", b.int64s([axis - 1])) if v.constant is None else v.constant[[axis - 1]]
            for v in node.inputs[2:]
        )
        sym.require(b, scale > 0, "the scale is not positive")
        step = 1 / scale
        stretch = sym.maximum(step, 1) if node.attr("antialias") else _real(1)
        centre = (_outputs(b, new) + 0.5) * step - step * translation
        first = sym.maximum(sym.unary("Ceil", centre - radius * stretch - 0.5), 0)
        pixels = _span(b, first, sym.minimum(2 * radius * stretch, _real(size)))
        weights = kernel(sym.unary("Abs", (pixels + 0.5 - centre) * (1 / stretch)))
        weights = sym.where((centre >= 0) & (centre <= _real(size)), weights, 0.0)
        last = sym.unary("Floor", centre + radius * stretch - 0.5)
        return sym.minimum(pixels, last), _normalized(b, pixels, weights, size)

    return _resampled(b, node, taps_of)


def _crop_positions(b: Builder, boxes: Expr, axis: int, size: Operand, new: Operand) -> Operand:
    """[box, y, 1] for the height, and [box, 1, x] for the width."""
    start, stop = (boxes.apply("Gather", b.int64s([column]), axis=1) for column in (axis - 1, axis + 1))
    extent = _real(size - 1)
    spread = start * extent + _real(sym.arange(b, new)) * ((stop - start) * extent / _real(sym.maximum(new - 1, 1)))
    return sym.where(new > 1, spread, 0.5 * (start + stop) * extent).apply("Unsqueeze", b.int64s([3 - axis]))


@lowers("CropAndResize", dtypes=ALL_NUMBERS)
def crop_and_resize(b: Builder, node: Node) -> OnnxValue:
    image, box_input, owners, wanted = node.inputs
    batch, height, width, channels = sym.sizes_of(b, image)
    sym.require_same_sizes(b, sym.sizes_of(b, box_input), [*sym.sizes_of(b, owners), 4])
    boxes = sym.floats(b, box_input)
    sym.require(b, sym.unary("Abs", boxes) < math.inf, "a box is not finite")
    y, x = (_crop_positions(b, boxes, *axis) for axis in _axes(b, image, wanted))
    table = reshaped(b, sym.floats(b, image).value, [-1, channels])
    top = sym.trailing(sym.in_bounds(b, sym.integers(b, owners), batch), 2) * height

    def read(row: Operand, column: Operand) -> Expr:
        return Expr(b, taken(b, table, (top + _pixel(row, height)) * width + _pixel(column, width), 0), "float32")

    def blend(position: Operand, read_at: Callable[[Operand], Operand]) -> Operand:
        floor = sym.unary("Floor", position)
        low = read_at(floor)
        return low + (read_at(sym.unary("Ceil", position)) - low) * sym.trailing(position - floor)

    if node.attr("method") == "nearest":
        result = read(y + 0.5, x + 0.5)
    else:
        result = blend(y, lambda row: blend(x, functools.partial(read, row)))
    inside = ((y >= 0) & (y <= _real(height - 1))) & ((x >= 0) & (x <= _real(width - 1)))
    return sym.where(sym.trailing(inside), result, node.attr("extrapolation_value")).value
