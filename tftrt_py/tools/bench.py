"""Times a converted model beside the original."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from tftrt_py.api import PathLike, silent
from tftrt_py.conversion.report import percent, printable
from tftrt_py.conversion.samples import Sample
from tftrt_py.conversion.steps import Progress
from tftrt_py.errors import InvalidOption
from tftrt_py.options import Options
from tftrt_py.tools.activity import EngineActivity, describe_activity, why_not_engine_results
from tftrt_py.tools.pair import Pair, side_by_side
from tftrt_py.tools.text import Findings, table

# The models take turns, so that a change in the machine's load falls on both. A turn has many calls
# where they are quick, because a model that has just been idle starts with cold caches.
_TURNS = 10
_WARM_UP_CALLS = 2


@dataclass
class Timing:
    calls: int
    first_call_ms: float
    mean_ms: float
    p50_ms: float
    p90_ms: float
    p99_ms: float
    examples_per_second: float


@dataclass
class Measurement:
    signature: str
    shapes: dict[str, list[int]]
    original: Timing
    converted: Timing
    speedup: float | None  # Of the medians. None unless the engines served every call that reached them.
    engines: list[EngineActivity]

    def lines(self) -> list[str]:
        shapes = ", ".join(f"{name} {shape}" for name, shape in self.shapes.items())
        rows: list[list[object]] = [["", "p50 ms", "p90 ms", "p99 ms", "examples/s", "first call ms", "calls"]]
        for label, timing in (("original", self.original), ("converted", self.converted)):
            latencies = (f"{ms:.3f}" for ms in (timing.p50_ms, timing.p90_ms, timing.p99_ms))
            rate, first = f"{timing.examples_per_second:.1f}", f"{timing.first_call_ms:.0f}"
            rows.append([label, *latencies, rate, first, timing.calls])
        lines = [printable(f"{self.signature}: {shapes}"), *table(rows)]
        total_ms = self.converted.mean_ms * self.converted.calls
        for engine in self.engines:
            if engine.calls:
                ms = engine.seconds * 1e3
                share = f"{ms / engine.calls:.3f} ms each, {percent(ms / total_ms)} of the time"
                lines.append(f"  {describe_activity(engine)}, {share}")
            elif engine.fallbacks:
                lines.append(f"  {describe_activity(engine)}")
        if self.speedup is None:
            return [*lines, f"No speed-up is given. {why_not_engine_results(self.engines)}"]
        slower = ", which is slower than the original" if self.speedup < 1 else ""
        return [*lines, f"Speed-up: {self.speedup:.2f}x{slower}."]


@dataclass
class Benchmark(Findings):
    loader: str
    random_inputs: bool
    measurements: list[Measurement]

    @property
    def failure(self) -> str | None:
        return why_not_engine_results([engine for case in self.measurements for engine in case.engines])

    def __str__(self) -> str:
        inputs = "seeded random inputs" if self.random_inputs else "the samples"
        lines = (line for case in self.measurements for line in case.lines())
        return "\n".join([f"Timed on {inputs}, loaded by {self.loader}.", *lines])


def bench(
    original: PathLike,
    converted: PathLike,
    samples: Any = None,
    *,
    batch_size: int | None = None,
    seconds: float = 5.0,
    progress: Progress = silent,
    **options: Any,
) -> Benchmark:
    """Times both models for about `seconds` on each distinct set of input shapes. See docs/tools.md."""
    if not 0 <= seconds < math.inf:
        raise InvalidOption(f"seconds must be a number of at least 0, not {seconds!r}.")
    settings = Options.of(**options)
    with side_by_side(original, converted, samples, batch_size, progress, settings) as pair:
        return time_pair(pair, seconds, progress, every_signature=bool(settings.signatures))


def time_pair(pair: Pair, seconds: float, progress: Progress, every_signature: bool = False) -> Benchmark:
    """By default one signature stands for all that take the same inputs, since Keras saves each twice."""
    distinct: dict[object, Sample] = {}
    for sample in pair.samples:
        distinct.setdefault((every_signature and sample.signature.name, *sample.shapes.items()), sample)
    measurements = []
    for number, sample in enumerate(distinct.values(), start=1):
        progress(f"Timing {number} of {len(distinct)}")
        measurements.append(_measure(pair, sample, seconds))
    return Benchmark(pair.loader, pair.is_random, measurements)


def _measure(pair: Pair, sample: Sample, seconds: float) -> Measurement:
    models, feed = (pair.original, pair.converted), sample.feed

    def timed(side: int) -> float:
        started = time.perf_counter()
        models[side](sample.signature, feed)
        return time.perf_counter() - started

    warm_up = [[timed(side) for _ in range(1 + _WARM_UP_CALLS)] for side in (0, 1)]
    pair.activity.restart()
    times: tuple[list[float], list[float]] = [], []
    for side in (0, 1) * _TURNS:
        end = time.perf_counter() + seconds / (2 * _TURNS)
        times[side].append(timed(side))
        while time.perf_counter() < end:
            times[side].append(timed(side))
    engines = pair.activity.since_restart()
    examples = _batch_size(sample)
    old, new = (_timing(times[side], warm_up[side][0], examples) for side in (0, 1))
    speedup = None if why_not_engine_results(engines) else old.p50_ms / new.p50_ms
    shapes = {name: list(shape) for name, shape in sample.shapes.items()}
    return Measurement(sample.signature.name, shapes, old, new, speedup, engines)


def _batch_size(sample: Sample) -> int:
    """The first dimension that the inputs share. Where they share none, a call is one example."""
    sizes = {shape[0] for shape in sample.shapes.values() if shape}
    return sizes.pop() if len(sizes) == 1 else 1


def _timing(seconds: list[float], first_call: float, examples: int) -> Timing:
    mean = float(np.mean(seconds))
    p50, p90, p99 = (np.percentile(seconds, (50, 90, 99)) * 1e3).tolist()
    return Timing(len(seconds), first_call * 1e3, mean * 1e3, p50, p90, p99, examples / mean)
