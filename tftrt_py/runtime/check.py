"""Runs one engine on generated inputs, compares it with the reference, and times it."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass

import numpy as np

from tftrt_py._proto.engine_pb2 import EngineRecord, InputRange
from tftrt_py.errors import Fallback, TftrtError
from tftrt_py.runtime import reasons, stats
from tftrt_py.runtime.buffers import numpy_dtype
from tftrt_py.runtime.engine import Engine
from tftrt_py.runtime.pack import Blobs
from tftrt_py.runtime.reference import compare, reference_engine, tolerance_of

_WARM_UP_CALLS = 4  # Enough for the verdict and a CUDA graph.
_MAX_TIMED_CALLS = 1000


@dataclass
class Result:
    """`status` is "ok", "wrong", "fallback", "failed", or "skipped" when the inputs do not suit."""

    engine: str
    precision: str
    shapes: list[list[int]]
    tolerance: float
    status: str = "ok"
    detail: str = ""
    backend: str | None = None
    built: bool = False
    error: float | None = None
    first_call_ms: float | None = None
    median_ms: float | None = None


def generate_inputs(record: EngineRecord, batch: int | None = None) -> list[np.ndarray]:
    """Seeded inputs at the first profile's best shapes. Integers are 0 or 1, so they can be indices."""
    random = np.random.default_rng(0)
    profile = record.profiles[0].inputs if record.profiles else [InputRange()] * len(record.inputs)
    inputs = []
    for spec, ranges in zip(record.inputs, profile, strict=True):
        shape, dtype = list(ranges.shape.opt) or [abs(size) for size in spec.shape], numpy_dtype(spec.dtype)
        if batch and spec.shape[:1] == [-1]:
            shape[0] = batch
        if ranges.values.opt and len(ranges.values.opt) == np.prod(shape):
            values = np.reshape(list(ranges.values.opt), shape)
        else:
            values = random.integers(0, 2, shape) if dtype.kind in "iub" else random.uniform(-1, 1, shape)
        inputs.append(np.asarray(values).astype(dtype))
    return inputs


def check_engine(
    record: EngineRecord, blobs: Blobs, backend: str, *, seconds: float, batch: int | None = None
) -> Result:
    """Anything but an answer from `backend` counts as a fallback."""
    inputs = generate_inputs(record, batch)
    shapes = [list(array.shape) for array in inputs]
    result = Result(record.name, record.precision.precision or "fp32", shapes, tolerance_of(record))
    result.status = "failed"
    try:
        reference = reference_engine(record, blobs)
        result.status = "skipped"
        expected = reference.run(inputs)
        del reference
    except Exception as error:  # ONNX Runtime's errors share no other base.
        result.detail = str(error) if isinstance(error, TftrtError) else f"the reference raised: {error}"
        return result
    if record.has_validity_flag and not expected.pop():
        result.detail = reasons.OTHER_VALUES
        return result

    buildable = EngineRecord()
    buildable.CopyFrom(record)
    buildable.build.build_at_runtime, buildable.build.max_runtime_builds = True, 1
    engine, builds = Engine(buildable, blobs), stats.stats()["builds"]
    try:
        _measure(engine, inputs, expected, seconds, result)
        if engine.backend != backend:
            result.status, result.detail = "fallback", f"{reasons.BACKENDS[backend]} did not serve it"
    except Fallback as fallback:
        result.status, result.detail = "fallback", str(fallback)
    finally:
        engine.close()
    result.backend, result.built = engine.backend, stats.stats()["builds"] > builds
    return result


def _measure(
    engine: Engine, inputs: list[np.ndarray], expected: list[np.ndarray], seconds: float, result: Result
) -> None:
    def timed_call() -> tuple[float, list[np.ndarray]]:
        start = time.perf_counter()
        outputs = engine.run(inputs)
        return (time.perf_counter() - start) * 1e3, outputs

    result.first_call_ms, first = timed_call()
    for _ in range(_WARM_UP_CALLS):
        elapsed, last = timed_call()
    times, deadline = [elapsed], time.perf_counter() + seconds
    while time.perf_counter() < deadline and len(times) < _MAX_TIMED_CALLS:
        elapsed, last = timed_call()
        times.append(elapsed)
    # Later calls take other paths than the first: a CUDA graph, or kernels tuned to the shape.
    difference = compare([*first, *last], [*expected, *expected])
    result.error, result.median_ms = difference.error, statistics.median(times)
    result.status = "ok" if difference.within(result.tolerance) else "wrong"
    result.detail = "" if result.status == "ok" else str(difference)
