"""The layers that can run in int8, and the grids that their numbers are put on."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from tftrt_py._proto.engine_pb2 import TensorRange
from tftrt_py.precision.edit import array_of, operand

Ranges = Mapping[str | None, TensorRange]  # By tensor name.

_CHANNEL_AXES = {"Conv": 0, "ConvTranspose": 1, "MatMul": 1}
_MOVES = {"Flatten", "MaxPool", "Pad", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
SMALLEST_SCALE = 1e-15  # The product of two is still a normal float.
_OFF_GRID = 1e-3


def int8_layers(graph: ir.Graph, kept: Collection[str] = ()) -> list[ir.Node]:
    """The ops that multiply a tensor by constant weights. No range is known inside a loop or a branch."""
    return [node for node in graph if node.op_type in _CHANNEL_AXES and node.name not in kept and _fits(node)]


def _fits(node: ir.Node) -> bool:
    weights, *bias = (array_of(x) for x in node.inputs[1:] if x is not None)
    return (
        weights is not None
        and weights.dtype == np.float32
        and weights.size > 0
        and (node.op_type != "MatMul" or weights.ndim == 2)
        and array_of(node.inputs[0]) is None
        and all(array is not None and np.isfinite(array.sum()) for array in (weights, *bias))
    )


def is_move(node: ir.Node) -> bool:
    """Whether it gives only zeros and values of its first input, and so keeps to that input's grid."""
    if node.op_type == "Pad" and any(node.inputs[2:3]):
        filler = array_of(node.inputs[2])
        return filler is not None and not filler.any()
    return node.op_type in _MOVES and len(node.outputs) == 1


def origins(x: ir.Value) -> list[ir.Value]:
    """The tensor, and those before it that are only moved to make it."""
    found = [x]
    while (producer := found[-1].producer()) is not None and is_move(producer):
        found.append(operand(producer))
    return found


def signed_scale(bounds: TensorRange) -> float:
    largest = max(-bounds.low, bounds.high)
    if bounds.step and largest < 128.5 * bounds.step and bounds.high < 127.5 * bounds.step:
        return bounds.step
    return max(largest / 127, SMALLEST_SCALE)


def unsigned_grid(bounds: TensorRange) -> tuple[float, int]:
    """The scale and the zero point."""
    scale = bounds.step or max((bounds.high - bounds.low) / 255, SMALLEST_SCALE)
    return scale, min(255, round(-bounds.low / scale))


def weights_of(layer: ir.Node) -> np.ndarray:
    weights = array_of(layer.inputs[1])
    assert weights is not None
    return weights


def channel_axis(layer: ir.Node) -> int:
    return _CHANNEL_AXES[layer.op_type]


def quantize_weights(
    layer: ir.Node, trained: bool, least_scale: np.ndarray | float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """The int8 weights, and a scale for each output channel that broadcasts against them."""
    return quantize_array(weights_of(layer), channel_axis(layer), trained, least_scale)


def quantize_array(
    weights: np.ndarray, channels: int, trained: bool, least_scale: np.ndarray | float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """With a scale for each place on the axis `channels`."""
    others = tuple(axis for axis in range(weights.ndim) if axis != channels)
    largest = np.maximum(weights.max(others, keepdims=True), -weights.min(others, keepdims=True))
    scales = _trained_scales(weights, largest, others) if trained else largest / 127
    floor = np.reshape(least_scale, scales.shape) if np.ndim(least_scale) else least_scale
    scales = np.maximum(scales, np.maximum(floor, SMALLEST_SCALE)).astype(np.float32)
    steps = weights / scales
    return np.rint(steps, out=steps).astype(np.int8), scales


def _trained_scales(weights: np.ndarray, largest: np.ndarray, others: tuple[int, ...]) -> np.ndarray:
    """Weights that training put on a grid stay on it. Its step is the least gap between two of them."""
    channels = np.moveaxis(weights, others, range(-len(others), 0)).reshape(largest.size, -1)
    gaps = np.diff(np.sort(np.pad(np.abs(channels), [(0, 0), (0, 1)])))
    own = np.where(gaps > largest.reshape(-1, 1) / 256, gaps, np.inf).min(1).reshape(largest.shape)
    scales = largest / 127
    with np.errstate(all="ignore"):
        for gap in (own, own.min()):
            step = largest / np.rint(largest / gap)  # More exact than a difference is.
            steps = weights / step
            on_grid = (np.abs(steps - np.rint(steps)) < _OFF_GRID) & (np.abs(steps + 0.5) < 128)
            scales = np.where(on_grid.all(others, keepdims=True), step, scales)
    return scales
