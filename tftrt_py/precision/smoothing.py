"""Evens out the channels of a matrix product's input, whose one scale a few large channels would use up.

Each channel is divided by a factor, and its row of the weights is multiplied by it.
"""

from __future__ import annotations

import collections
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from tftrt_py.precision.edit import Editor, operand
from tftrt_py.precision.grids import Ranges, int8_layers, weights_of

_SHIFTS_PER_OCTAVE = 8
# How much of the unevenness moves from the input to the weights.
_STRENGTH = 0.65
_SHARE_BY_ROW = 0.75  # Of that, where the input is also rotated and each row has its own scale.
_FAINTEST_ROW = 1e-4


def smoothed_name(x: ir.Value) -> str:
    return f"{x.name}/smoothed"


def smoothable(graph: ir.Graph, kept: Collection[str]) -> dict[ir.Value, list[ir.Node]]:
    """Each input with the products that read it. Weights that are shared would have to be copied."""
    readers = collections.defaultdict(list)
    for layer in int8_layers(graph, kept):
        if layer.op_type == "MatMul":
            readers[operand(layer)].append(layer)
    return {x: found for x, found in readers.items() if all(len(operand(n, 1).uses()) == 1 for n in found)}


def choose_shifts(peaks: np.ndarray, layers: list[ir.Node]) -> bytes:
    """From each channel's largest magnitude. One below the median may only have been quiet on the samples."""
    rows = np.full(peaks.shape, _FAINTEST_ROW)
    for layer in layers:
        sizes = np.abs(weights_of(layer))
        rows = np.maximum(rows, (sizes / np.maximum(sizes.max(0), np.finfo(np.float32).tiny)).max(1))
    octaves = _STRENGTH * np.log2(np.maximum(peaks, np.median(peaks[peaks > 0])))
    octaves -= (1 - _STRENGTH) * np.log2(rows)
    return np.rint((octaves - octaves.min()) * _SHIFTS_PER_OCTAVE).clip(0, 255).astype(np.uint8).tobytes()


def smooth(model: ir.Model, kept: Collection[str], ranges: Ranges, by_row: bool) -> None:
    editor = Editor(model, "smoothed")
    for x, layers in smoothable(model.graph, kept).items():
        if bounds := ranges.get(smoothed_name(x)):
            octaves = np.frombuffer(bounds.shifts, np.uint8) / np.float32(_SHIFTS_PER_OCTAVE)
            factors = np.exp2(octaves * _SHARE_BY_ROW if by_row else octaves)
            even = editor.apply("Mul", x, editor.constant(1 / factors))
            even.name = bounds.name
            for layer in layers:
                original = operand(layer, 1)
                layer.replace_input_with(1, editor.constant(weights_of(layer) * factors[:, None]))
                layer.replace_input_with(0, even)
                editor.release(original)
