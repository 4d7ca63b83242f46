"""Batch and local response normalization."""

from __future__ import annotations

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import FLOATS, dims, lowers, rank
from tftrt_py.lowering.rules.windows import Layout, refuse_empty

_MAX_LRN_RADIUS = 7


@lowers("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", dtypes=FLOATS)
def fused_batch_norm(b: Builder, node: Node) -> list[OnnxValue | None]:
    """The reserve-space outputs, which only gradients read, must be unused."""
    refuse_empty(node)
    source = node.inputs[0]
    layout = Layout.of(node, rank(source))
    axes = [0, *layout.spatial_axes]
    x, (scale, offset, mean, variance) = b.cast(b.value(source), "float32"), b.values(node.inputs[1:])
    training, blend = node.attr("is_training"), node.attr("exponential_avg_factor", 1.0)
    for vector in node.inputs[1 : 3 if training and blend == 1 else 5]:
        # ONNX would broadcast a vector of length 1.
        if dims(vector) == (None,) or dims(source)[layout.channel_axis] is None:
            b.require(b.op("Equal", b.dim(vector, 0), b.dim(source, layout.channel_axis)))

    def per_channel(vector: OnnxValue) -> OnnxValue:
        trailing = range(1, layout.rank - layout.channel_axis)
        return b.op("Unsqueeze", vector, b.int64s(trailing)) if trailing else vector

    statistics = [mean, variance]
    if training:
        mean = b.op("ReduceMean", x, b.int64s(axes), keepdims=0)
        x = b.op("Sub", x, per_channel(mean))
        variance = b.op("ReduceMean", b.op("Mul", x, x), b.int64s(axes), keepdims=0)
        count = b.cast(b.op("ReduceProd", b.vector([b.dim(source, axis) for axis in axes])), "float32")
        one = b.constant(1, "float32")
        unbiased = b.op("Mul", variance, b.op("Div", count, b.op("Max", b.op("Sub", count, one), one)))
        statistics = [_blended(b, *pair, blend) for pair in zip(statistics, (mean, unbiased), strict=True)]
    factor = b.op("Div", scale, b.op("Sqrt", b.op("Add", variance, b.constant(node.attr("epsilon"), "float32"))))
    shift = offset if training else b.op("Sub", offset, b.op("Mul", mean, factor))
    y = b.op("Add", b.op("Mul", x, per_channel(factor)), per_channel(shift))
    return [
        y if source.dtype == "float32" else b.cast(y, source.dtype),
        *statistics,
        *[None] * (len(node.outputs) - 3),
    ]


def _blended(b: Builder, old: OnnxValue, new: OnnxValue, weight: float) -> OnnxValue:
    if weight == 1:
        return new
    kept = b.op("Mul", old, b.constant(1 - weight, "float32"))
    return b.op("Add", kept, b.op("Mul", new, b.constant(weight, "float32")))


@lowers("LRN", dtypes=FLOATS)
def local_response_normalization(b: Builder, node: Node) -> OnnxValue:
    """`depth_radius` is at most 7."""
    refuse_empty(node)
    radius, bias, alpha, beta = map(node.attr, ("depth_radius", "bias", "alpha", "beta"))
    if radius > _MAX_LRN_RADIUS:
        raise Unsupported(f"TensorRT takes a depth_radius of at most {_MAX_LRN_RADIUS}")
    if not (alpha > 0 and 0.01 <= beta <= 1e5 and 1e-5 <= bias <= 1e10):
        raise Unsupported("its bias, alpha or beta is outside the range that TensorRT and ONNX Runtime take")
    layout, size = Layout.of(node, 4), 2 * radius + 1
    x = layout.to_onnx(b, b.value(node.inputs[0]))
    # ONNX divides alpha by the size.
    y = b.op("LRN", x, size=size, alpha=alpha * size, beta=beta, bias=bias)
    return layout.from_onnx(b, y)
