"""One engine: picks a backend, checks each call, and declines what it cannot serve."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.runtime import gpus, reasons, settings
from tftrt_py.runtime.pack import Blobs, DamagedPack
from tftrt_py.runtime.reasons import Declined, EngineLog

Allocate: TypeAlias = Callable[[int, tuple[int, ...]], np.ndarray]


@dataclass(frozen=True)
class Host:
    threads: int = 0
    tensorflow_has_gpu: bool = False


def choose_backend(record: EngineRecord | None, host: Host = Host()) -> tuple[str, str]:
    """Which of "tensorrt", "cpu" and "native" runs here, and why. Builds and loads nothing."""
    forced = settings.forced_backend()
    if forced in ("cpu", "native"):
        return forced, f"TFTRT_BACKEND is {forced}"
    gpu = gpus.chosen_gpu()
    obstacle = "there is no NVIDIA GPU" if gpu is None else gpus.why_tensorrt_cannot_run(gpu)
    if gpu is not None and obstacle is None:
        return "tensorrt", f"{gpu.name}, compute capability {gpu.compute_capability}"
    return "native" if host.tensorflow_has_gpu or forced else "cpu", str(obstacle)


class _Runner(Protocol):
    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]: ...


class Engine:
    """Loads nothing until its first call. Safe to call from many threads."""

    def __init__(self, record: EngineRecord, blobs: Blobs, host: Host = Host()) -> None:
        self.record = record
        self.backend: str | None = None
        self._blobs, self._host = blobs, host
        self._shapes = [tuple(spec.shape) for spec in record.inputs]
        self._has_flag = record.has_validity_flag
        self._log = EngineLog(record.name)
        self._lock = threading.Lock()
        self._runner: _Runner | None = None

    def run(self, inputs: Sequence[np.ndarray], allocate: Allocate | None = None) -> list[np.ndarray]:
        try:
            for array, expected in zip(inputs, self._shapes, strict=True):
                if array.ndim != len(expected) or any(
                    e not in (-1, a) for a, e in zip(array.shape, expected, strict=True)
                ):
                    raise Declined(reasons.OTHER_SHAPE)
                if any(e == -1 and a == 0 for a, e in zip(array.shape, expected, strict=True)):
                    raise Declined(reasons.EMPTY_INPUT)
            outputs = (self._runner or self._start()).run(inputs)
        except Declined:
            raise
        except Exception as error:
            reason = reasons.DAMAGED if isinstance(error, DamagedPack) else reasons.BACKEND_FAILED
            self._log.once(reason, str(error))
            raise Declined(reason) from error
        if self._has_flag and not outputs.pop():
            raise Declined(reasons.OTHER_VALUES)
        return outputs

    def close(self) -> None:
        self._runner = None

    def _start(self) -> _Runner:
        from tftrt_py.runtime.cpu import CpuEngine
        from tftrt_py.runtime.graphs import backend_graph

        with self._lock:
            if self._runner is None:
                if choose_backend(self.record, self._host)[0] == "native":
                    raise Declined(reasons.NO_BACKEND)
                self._runner = CpuEngine(backend_graph(self.record, self._blobs, "cpu"), self._host.threads)
                self.backend = "cpu"
            return self._runner
