"""Convolutions and their transposes."""

from __future__ import annotations

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import FLOATS, dims, lowers, rank
from tftrt_py.lowering.rules.windows import Layout, Slide, Window, refuse_empty


@lowers("Conv2D", "Conv3D", "Conv", "DepthwiseConv2dNative", dtypes=FLOATS)
def convolution(b: Builder, node: Node) -> OnnxValue:
    """The filter's shape must be static."""
    x, kernel = node.inputs
    refuse_empty(node)
    if rank(x) != rank(kernel):
        raise Unsupported("it must have exactly one batch axis")
    window, weights, groups = _filter(b, node, kernel, x)
    data = window.layout.to_onnx(b, b.value(x))
    padding = window.padding_attributes(x)
    if padding is None:
        axes = window.layout.spatial_axes
        pairs = [s.same_padding(b, b.dim(x, axis)) for s, axis in zip(window.slides, axes, strict=True)]
        before, after = zip(*pairs, strict=True)
        data, padding = b.op("Pad", data, b.vector([0, 0, *before, 0, 0, *after])), {}
    dilations = [slide.dilation for slide in window.slides]
    y = b.op("Conv", data, weights, group=groups, dilations=dilations, **window.attributes(), **padding)
    return window.layout.from_onnx(b, y)


def _filter(b: Builder, node: Node, kernel: Value, image: Value) -> tuple[Window, OnnxValue, int]:
    """The window, the weights in ONNX's layout, and the number of groups that the image's channels form."""
    shape = [size for size in dims(kernel) if size is not None]
    if len(shape) != rank(kernel):
        raise Unsupported("the filter's shape must be static")
    *extent, depth, outputs = shape
    window = Window.of(node, Layout.of(node, len(shape)), extent)
    weights = b.value(kernel)
    if node.op.startswith("Depthwise"):
        if len({slide.stride for slide in window.slides}) > 1:
            raise Unsupported("its strides must be equal")
        weights, groups = b.op("Reshape", weights, b.int64s([*extent, 1, depth * outputs])), depth
    else:
        # Unknown channels are taken as one group. The engine fails, and hands the call back, on any others.
        groups = (dims(image)[window.layout.channel_axis] or depth) // depth
        if groups != node.attr("groups", groups) or not groups:
            raise Unsupported("its groups do not fit its channels")
    return (
        window,
        b.op("Transpose", weights, perm=[len(extent) + 1, len(extent), *range(len(extent))]),
        groups,
    )


@lowers("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput", dtypes=FLOATS)
def transposed_convolution(b: Builder, node: Node) -> OnnxValue:
    """The filter's shape must be static. TensorRT-RTX takes strides or dilations, but not both."""
    _, kernel, x = node.inputs
    [image] = node.outputs
    refuse_empty(node)
    window, weights, groups = _filter(b, node, kernel, image)
    layout, slides = window.layout, window.slides
    if b.flavour == "rtx" and max(s.stride for s in slides) > 1 and max(s.dilation for s in slides) > 1:
        raise Unsupported("TensorRT-RTX cannot both stride and dilate a transposed convolution")
    depth = (dims(kernel)[-2] or 1) * (1 if node.op.startswith("Depthwise") else groups)
    sizes = _checked_sizes(b, node, window, depth)

    trims = list(map(_trim, slides, window.sizes(image), window.sizes(x)))
    y = b.op(
        "ConvTranspose",
        layout.to_onnx(b, b.value(x)),
        weights,
        group=groups,
        dilations=[slide.dilation for slide in slides],
        pads=[max(trim[side], 0) if trim else 0 for side in (0, 1) for trim in trims],
        output_padding=[max(-t[1], 0) if t else s.stride - 1 for t, s in zip(trims, slides, strict=True)],
        **window.attributes(),
    )
    for axis, (slide, trim, size) in enumerate(zip(slides, trims, sizes, strict=True), 2):
        if trim is None:
            start = b.int64s(slide.pads[:1]) if slide.pads else slide.same_padding(b, size)[0]
            y = b.op("Slice", y, start, b.op("Add", start, size), b.int64s([axis]))
    return layout.from_onnx(b, y)


def _trim(slide: Slide, wanted: int | None, given: int | None) -> tuple[int, int] | None:
    """What to cut from each end of the full result; less than 0 adds zeros. None if it varies."""
    pads = slide.padding(wanted)
    if pads is None or slide.stride == 1:
        return pads
    if wanted is None:
        return None
    given = given or (wanted + sum(pads) - slide.reach) // slide.stride + 1
    return pads[0], (given - 1) * slide.stride + slide.reach - pads[0] - wanted


def _checked_sizes(b: Builder, node: Node, window: Window, depth: int) -> list[OnnxValue]:
    """The spatial sizes that the node asks for. TensorFlow raises unless they fit its input."""
    requested, _, x = node.inputs
    layout = window.layout
    count = dims(requested)[0] if rank(requested) == 1 else None
    if count not in (layout.rank, len(window.slides)):
        raise Unsupported("the length of its size vector must be static")
    vector = b.indices(requested)

    def entry(index: int) -> OnnxValue:
        return b.op("Slice", vector, b.int64s([index]), b.int64s([index + 1]))

    sizes = list(map(entry, layout.spatial_axes if count == layout.rank else range(count)))
    asked = [slide.positions(b, size) for slide, size in zip(window.slides, sizes, strict=True)]
    actual = [b.dim(x, axis) for axis in layout.spatial_axes]
    if count == layout.rank:
        asked += [entry(0), entry(layout.channel_axis)]
        actual += [b.dim(x, 0), b.int64s([depth])]
    for one, other in zip(asked, actual, strict=True):
        b.require(b.op("Equal", one, other))
    return sizes
