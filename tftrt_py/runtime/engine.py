"""One engine: picks a backend, checks each call, and declines what it cannot serve."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.runtime import gpus, reasons, settings
from tftrt_py.runtime.pack import Blobs, DamagedPack
from tftrt_py.runtime.reasons import Declined, EngineLog, Unusable
from tftrt_py.runtime.runner import Allocate, Runner, remember


@dataclass(frozen=True)
class Host:
    threads: int = 0
    tensorflow_has_gpu: bool = False
    cpu_only: bool = False  # For a conversion, which checks an engine before it has a plan.


def choose_backend(record: EngineRecord | None, host: Host = Host()) -> tuple[str, str]:
    """Which of "tensorrt", "cpu" and "native" runs here, and why. Builds and loads nothing."""
    if host.cpu_only:
        return "cpu", "a conversion is checking it"
    forced = settings.forced_backend()
    if forced in ("cpu", "native"):
        return forced, f"TFTRT_BACKEND is {forced}"
    gpu = gpus.chosen_gpu()
    if gpu is None:
        return _without_tensorrt(host), "there is no NVIDIA GPU"
    if obstacle := gpus.why_tensorrt_cannot_run(gpu):
        return _without_tensorrt(host), obstacle
    if record is not None and not settings.build_at_runtime(record.build.build_at_runtime):
        target = gpus.target_for(gpu)
        obstacles = [target.why_foreign(plan) for plan in record.plans] or ["none was built"]
        if all(obstacles):
            reason = f"run-time builds are off and no stored plan fits: {obstacles[0]}"
            return _without_tensorrt(host), reason
    return "tensorrt", f"{gpu.name}, compute capability {gpu.compute_capability}"


def _without_tensorrt(host: Host) -> str:
    return "native" if host.tensorflow_has_gpu or settings.forced_backend() == "tensorrt" else "cpu"


class _Refuser:
    """Stands in for a backend that cannot start, so that starting is not tried on every call."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def run(self, inputs: Sequence[np.ndarray], allocate: Allocate | None = None) -> list[np.ndarray]:
        raise Declined(self._reason)


class Engine:
    """Loads nothing until its first call. Safe to call from many threads."""

    def __init__(self, record: EngineRecord, blobs: Blobs, host: Host = Host()) -> None:
        self.record = record
        self.backend: str | None = None  # What served the last call: "tensorrt", "cpu" or "native".
        self._blobs, self._host = blobs, host
        self._has_flag = record.has_validity_flag
        self._is_fp16 = record.precision.precision == "fp16"
        self._accepted_shapes: dict[tuple, bool] = {}
        self._log = EngineLog(record.name)
        self._lock = threading.Lock()
        self._active: tuple[str, Runner] | None = None

    def run(self, inputs: Sequence[np.ndarray], allocate: Allocate | None = None) -> list[np.ndarray]:
        """The outputs, or `Fallback`, which may come after calls to `allocate`. No input is kept."""
        try:
            shapes = tuple([array.shape for array in inputs])
            if shapes not in self._accepted_shapes:
                self._accept(shapes)
            name, runner = self._active or self._start()
            try:
                outputs = runner.run(inputs, allocate)
            except Unusable as unusable:
                name, runner = self._leave_tensorrt(runner, unusable)
                outputs = runner.run(inputs, allocate)
            if self._has_flag and not outputs.pop():
                raise Declined(reasons.OTHER_VALUES)
            if self._is_fp16 and name == "tensorrt" and not all(np.isfinite(y).all() for y in outputs):
                raise Declined(reasons.NOT_FINITE)
        except Exception as error:
            self.backend = "native"
            raise Declined(self._explain(error)) from None
        self.backend = name
        return outputs

    def close(self) -> None:
        """Frees the backend once calls in flight end. A later call loads it again."""
        with self._lock:
            active, self._active = self._active, None
        if active is not None and (close := getattr(active[1], "close", None)):
            close()

    def _accept(self, shapes: tuple) -> None:
        for spec, shape in zip(self.record.inputs, shapes, strict=True):
            pairs = list(zip(spec.shape, shape, strict=False))
            if len(shape) != len(spec.shape) or any(0 <= fixed != size for fixed, size in pairs):
                detail = f"input {spec.source or spec.name!r} has shape {list(shape)}, not {list(spec.shape)}"
                raise Declined(reasons.OTHER_SHAPE, detail)
            if (-1, 0) in pairs:
                raise Declined(reasons.EMPTY_INPUT)
        remember(self._accepted_shapes, shapes, True)

    def _start(self) -> tuple[str, Runner]:
        with self._lock:
            if self._active is None:
                name, reason = choose_backend(self.record, self._host)
                if (
                    name != "tensorrt"
                    and not self._host.cpu_only
                    and settings.forced_backend() not in ("cpu", "native")
                ):
                    reasons.note_backend(name, reason, has_gpu=bool(gpus.visible_gpus()))
                self._active = self._open(name, reasons.NO_BACKEND)
            return self._active

    def _leave_tensorrt(self, runner: Runner, why: Unusable) -> tuple[str, Runner]:
        with self._lock:
            if self._active is None or self._active[1] is runner:
                name = _without_tensorrt(self._host)
                self._log.once("leaving", f"{why.detail}. It runs on {reasons.BACKENDS[name]} instead.")
                self._active = self._open(name, why.reason)
            return self._active

    def _open(self, name: str, reason_if_native: str) -> tuple[str, Runner]:
        record, blobs, threads = self.record, self._blobs, self._host.threads
        try:
            if name == "cpu":
                from tftrt_py.runtime.cpu import CpuEngine
                from tftrt_py.runtime.graphs import backend_graph, drop_weights

                model = backend_graph(record, blobs, "cpu")
                try:
                    return name, CpuEngine(model, threads, result_count=len(record.outputs))
                finally:
                    drop_weights(model)
            if name == "tensorrt" and (gpu := gpus.chosen_gpu()):
                from tftrt_py.runtime.gpu import GpuEngine

                return name, GpuEngine(record, blobs, gpus.target_for(gpu), self._log, threads)
        except Exception as error:
            return "native", _Refuser(self._explain(error))
        return "native", _Refuser(reason_if_native)

    def _explain(self, error: Exception) -> str:
        """Logs the details once, and gives the reason to count."""
        if isinstance(error, Declined):
            reason, detail = error.reason, error.detail
        else:
            reason = reasons.DAMAGED if isinstance(error, DamagedPack) else reasons.BACKEND_FAILED
            detail = str(error) or type(error).__name__
        self._log.once(reason, detail)
        return reason
