"""Shares a few lanes of one plan and profile among concurrent callers."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence

import numpy as np

from tftrt_py.runtime import cuda
from tftrt_py.runtime.lane import Lane
from tftrt_py.runtime.runner import Allocate
from tftrt_py.runtime.trt_plan import LoadedPlan

MAX_LANES = 4


class LanePool:
    def __init__(self, plan: LoadedPlan, profile_index: int) -> None:
        self._plan, self._profile_index = plan, profile_index
        self._shape_inputs = [index for index, tensor in enumerate(plan.inputs) if tensor.on_host]
        self._lock = threading.Lock()
        self._returned = threading.Condition(self._lock)
        self._idle: list[Lane] = []  # The least recently used comes first.
        self._count = self._waiting = 0
        self._limit = MAX_LANES
        plan.device.release_with(self, _close, self._idle)

    def run(self, shapes: Hashable, inputs: Sequence[np.ndarray], allocate: Allocate | None) -> list[np.ndarray]:
        key = (shapes, *[inputs[i].tobytes() for i in self._shape_inputs]) if self._shape_inputs else shapes
        with self._plan.device:
            lane = self._take(key)
            try:
                return lane.run(key, inputs, allocate)
            except cuda.OutOfMemory:
                lane.close()
                self._forget(1)
                lane = None  # type: ignore[assignment]
                self.close_idle()  # The fallback may need the memory.
                raise
            finally:
                if lane is not None:
                    self._give_back(lane)

    def close_idle(self) -> None:
        with self._lock:
            idle = self._idle.copy()
            self._idle.clear()
        with self._plan.device:
            _close(idle)
        self._forget(len(idle))

    def _take(self, key: Hashable) -> Lane:
        while True:
            with self._lock:
                while not self._idle and self._count >= self._limit:
                    self._waiting += 1
                    self._returned.wait()
                    self._waiting -= 1
                if (position := self._best_idle(key)) is not None:
                    return self._idle.pop(position)
                self._count += 1
            try:
                return Lane(self._plan, self._profile_index)
            except BaseException as error:
                self._forget(1)
                with self._lock:
                    if not self._count or not isinstance(error, Exception):
                        raise
                    self._limit = self._count  # No room for another: share those that exist.

    def _best_idle(self, key: Hashable) -> int | None:
        """A lane bound to these shapes, else one with no graph to lose. None asks for a new lane."""
        spare = None
        for position, lane in enumerate(self._idle):
            if lane.key == key:
                return position
            if spare is None and lane.graph is None:
                spare = position
        return 0 if spare is None and self._count >= self._limit else spare

    def _give_back(self, lane: Lane) -> None:
        with self._lock:
            self._idle.append(lane)
            if self._waiting:
                self._returned.notify()

    def _forget(self, lanes: int) -> None:
        with self._lock:
            self._count -= lanes
            self._returned.notify_all()


def _close(lanes: list[Lane]) -> None:
    for lane in lanes:
        lane.close()
