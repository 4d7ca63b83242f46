"""Watches tensors while samples stream through a model, in memory that is flat in their number."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from tftrt_py._proto.engine_pb2 import TensorRange
from tftrt_py.conversion.precision.runner import TrialRunner
from tftrt_py.precision.edit import Editor
from tftrt_py.runtime.engine import Allocate

_BINS = 2048
_LEVELS = 128
_PERCENTILE = 99.99
# A histogram takes this many entries of a tensor from each call, spread by multiples of a prime.
_ENTRIES = 1 << 16
_PRIME = 2_147_483_647


class Observer:
    """Stands in for an engine. Each watched tensor is summed up inside the graph, so few are held at once."""

    def __init__(self, model: ir.Model, has_flag: bool, names: Collection[str]) -> None:
        graph, editor = model.graph, Editor(model, "watched")
        values = (*graph.inputs, *(value for node in graph for value in node.outputs))
        watched = [value for value in values if value.name in names]
        self._names, self._result_count = [str(x.name) for x in watched], len(graph.outputs) - has_flag
        summarize = self._summarizer(editor)
        for value in watched:
            summary = summarize(value)
            summary.type = ir.TensorType(ir.DataType.FLOAT)
            graph.outputs.insert(len(graph.outputs) - has_flag, summary)
        self._runner, self._lock = TrialRunner(model, has_flag), threading.Lock()

    def run(self, inputs: list[np.ndarray], allocate: Allocate | None = None) -> list[np.ndarray]:
        outputs = self._runner.run(inputs)
        with self._lock:
            for name, summary in zip(self._names, outputs[self._result_count :], strict=True):
                self._add(name, summary)
        return outputs[: self._result_count]

    def _summarizer(self, editor: Editor) -> Callable[[ir.Value], ir.Value]:
        raise NotImplementedError

    def _add(self, name: str, summary: np.ndarray) -> None:
        raise NotImplementedError


class Extremes(Observer):
    """The least and greatest finite value of each tensor, widened to take in zero."""

    def __init__(self, model: ir.Model, has_flag: bool, names: Collection[str]) -> None:
        super().__init__(model, has_flag, names)
        self.ranges: dict[str, TensorRange] = {}

    def _summarizer(self, editor: Editor) -> Callable[[ir.Value], ir.Value]:
        infinity, zero = editor.constant(np.inf), editor.constant(0)
        flat = editor.constant([-1], ir.DataType.INT64)

        def summarize(x: ir.Value) -> ir.Value:
            is_finite = editor.apply("Less", editor.apply("Abs", x), infinity)
            finite = editor.apply("Reshape", editor.apply("Where", is_finite, x, zero), flat)
            # Each new node goes straight after its first input, so the later of these comes first.
            high, low = editor.apply("ReduceMax", finite), editor.apply("ReduceMin", finite)
            return editor.apply("Concat", high, low, axis=0)

        return summarize

    def _add(self, name: str, summary: np.ndarray) -> None:
        bounds = self.ranges.setdefault(name, TensorRange(name=name))
        bounds.high, bounds.low = max(bounds.high, summary[0]), min(bounds.low, summary[1])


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
                limit = magnitude(bounds) * _CUTS[method](counts) / _BINS
                bounds.low, bounds.high = max(bounds.low, -limit), min(bounds.high, limit)


def magnitude(bounds: TensorRange) -> float:
    return max(-bounds.low, bounds.high)


def percentile_cut(counts: np.ndarray) -> int:
    """How many bins to keep."""
    return int(np.searchsorted(np.cumsum(counts), counts.sum() * _PERCENTILE / 100)) + 1


def entropy_cut(counts: np.ndarray) -> int:
    """How many bins to keep so that quantizing loses the least information (Kullback-Leibler divergence)."""

    def divergence(kept: int) -> float:
        clipped = counts[:kept].astype(np.float64)
        clipped[-1] += counts[kept:].sum()
        used, level = clipped > 0, np.arange(kept) * _LEVELS // kept
        # Each level's count is shared among its bins. What is clipped away counts against it.
        share = np.bincount(level, counts[:kept]) / np.maximum(np.bincount(level, used), 1)
        return float(np.sum(clipped[used] * np.log(clipped[used] / np.maximum(share[level][used], 1e-4))))

    return min(range(_BINS, _LEVELS - 1, -16), key=divergence)


_CUTS = {"percentile": percentile_cut, "entropy": entropy_cut}
