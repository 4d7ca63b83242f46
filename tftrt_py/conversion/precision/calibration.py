"""Watches tensors while samples stream through a model, in memory that is flat in their number."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from tftrt_py._proto.engine_pb2 import TensorRange
from tftrt_py.conversion.precision.cuts import CUTS
from tftrt_py.conversion.precision.runner import TrialRunner
from tftrt_py.precision.edit import Editor
from tftrt_py.runtime.engine import Allocate

_BINS = 2048
# A histogram takes this many entries of a tensor from each call, spread by multiples of a prime.
_ENTRIES = 1 << 16
_PRIME = 2_147_483_647


class Observer:
    """Stands in for an engine. Each watched tensor is summed up inside the graph, so few are held at once."""

    def __init__(self, model: ir.Model, has_flag: bool, names: Collection[str]) -> None:
        graph, editor = model.graph, Editor(model, "watched")
        values = (*graph.inputs, *(value for node in graph for value in node.outputs))
        watched = [value for value in values if value.name in names]
        self.names, self._result_count = [str(x.name) for x in watched], len(graph.outputs) - has_flag
        summarize = self._summarizer(editor)
        for value in watched:
            summary = summarize(value)
            summary.type = ir.TensorType(ir.DataType.FLOAT)
            graph.outputs.insert(len(graph.outputs) - has_flag, summary)
        editor.finish()
        self._runner, self._lock = TrialRunner(model, has_flag), threading.Lock()

    def run(self, inputs: list[np.ndarray], allocate: Allocate | None = None) -> list[np.ndarray]:
        outputs = self._runner.run(inputs)
        with self._lock:
            for name, summary in zip(self.names, outputs[self._result_count :], strict=True):
                self._add(name, summary)
        return outputs[: self._result_count]

    def _summarizer(self, editor: Editor) -> Callable[[ir.Value], ir.Value]:
        raise NotImplementedError

    def _add(self, name: str, summary: np.ndarray) -> None:
        raise NotImplementedError


class Extremes(Observer):
    """The least and greatest value of each tensor, widened to take in zero."""

    def __init__(self, model: ir.Model, has_flag: bool, names: Collection[str]) -> None:
        super().__init__(model, has_flag, names)
        self.ranges: dict[str, TensorRange] = {}

    def _summarizer(self, editor: Editor) -> Callable[[ir.Value], ir.Value]:
        flat = editor.constant([-1], ir.DataType.INT64)

        def summarize(x: ir.Value) -> ir.Value:
            entries = editor.apply("Reshape", x, flat)
            # Each new node goes straight after its first input, so the later of these comes first.
            high, low = editor.apply("ReduceMax", entries), editor.apply("ReduceMin", entries)
            return editor.apply("Concat", high, low, axis=0)

        return summarize

    def _add(self, name: str, summary: np.ndarray) -> None:
        bounds = self.ranges.setdefault(name, TensorRange(name=name))
        high, low = np.where(np.isfinite(summary), summary, 0)  # Such as a mask of -inf.
        bounds.high, bounds.low = max(bounds.high, high), min(bounds.low, low)


class ChannelPeaks(Observer):
    """The largest magnitude at each place on a tensor's last axis, and over how many rows."""

    def __init__(self, model: ir.Model, has_flag: bool, names: Collection[str]) -> None:
        super().__init__(model, has_flag, names)
        self.peaks: dict[str, np.ndarray] = {}
        self.rows: collections.Counter[str] = collections.Counter()

    def _summarizer(self, editor: Editor) -> Callable[[ir.Value], ir.Value]:
        first = editor.constant([0], ir.DataType.INT64)

        def summarize(x: ir.Value) -> ir.Value:
            rows = editor.apply("Abs", editor.apply("Flatten", x, axis=-1))
            peaks = editor.apply("ReduceMax", rows, first, keepdims=0)
            count = editor.apply("Cast", editor.apply("Shape", rows, end=1), to=int(ir.DataType.FLOAT))
            return editor.apply("Concat", peaks, count, axis=0)

        return summarize

    def _add(self, name: str, summary: np.ndarray) -> None:
        peaks = np.where(np.isfinite(summary), summary, 0)[:-1]
        self.peaks[name] = np.maximum(peaks, self.peaks.get(name, 0))
        self.rows[name] += int(summary[-1])


class Histograms(Observer):
    """The magnitudes of each tensor's values, counted within a range that is known already."""

    def __init__(self, model: ir.Model, has_flag: bool, ranges: dict[str, TensorRange]) -> None:
        super().__init__(model, has_flag, ranges)
        self._ranges = ranges
        self._counts = {name: np.zeros(_BINS, np.int64) for name in ranges}

    def _summarizer(self, editor: Editor) -> Callable[[ir.Value], ir.Value]:
        flat, start = (editor.constant([n], ir.DataType.INT64) for n in (-1, 0))
        multiples = editor.constant(np.arange(_ENTRIES) * _PRIME, ir.DataType.INT64)

        def summarize(x: ir.Value) -> ir.Value:
            entries = editor.apply("Reshape", x, flat)
            size = editor.apply("Shape", entries)
            first = editor.after(size, "Slice", multiples, start, size)
            places = editor.apply("Mod", first, size)
            return editor.after(places, "Gather", entries, places)

        return summarize

    def _add(self, name: str, summary: np.ndarray) -> None:
        # Zeros are exact on every grid, and after a ReLU they would drown the rest.
        sizes = np.abs(summary[np.isfinite(summary) & (summary != 0)], dtype=np.float64)
        bins = np.minimum(sizes / magnitude(self._ranges[name]) * _BINS, _BINS - 1).astype(np.int64)
        self._counts[name] += np.bincount(bins, minlength=_BINS)

    def narrow_ranges(self, method: str) -> None:
        for name, counts in self._counts.items():
            if counts.any():
                bounds = self._ranges[name]
                limit = magnitude(bounds) * CUTS[method](counts) / _BINS
                bounds.low, bounds.high = max(bounds.low, -limit), min(bounds.high, limit)


def magnitude(bounds: TensorRange) -> float:
    return max(-bounds.low, bounds.high)
