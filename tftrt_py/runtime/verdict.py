"""A plan is trusted only after it has agreed with the reference on this kind of GPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import numpy as np

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.runtime import reasons
from tftrt_py.runtime.cache import DiskCache
from tftrt_py.runtime.reasons import Declined
from tftrt_py.runtime.reference import compare, is_float, tolerance_of
from tftrt_py.runtime.runner import Runner

_PASSED = b"passed"
_DOUBTS_TO_FAIL = 3
_BLANK_CALLS_TO_STOP = 8


class Verdict:
    """Whether one profile of one plan may serve. Until that is known, `judge` stands before it."""

    def __init__(
        self, record: EngineRecord, make_reference: Callable[[], Runner], cache: DiskCache, entry: str
    ) -> None:
        self._record, self._make_reference = record, make_reference
        self._cache, self._entry = cache, entry
        self._reference: Runner | None = None
        self._lock = threading.Lock()
        self._doubts = self._blank_calls = 0
        saved = bytes(cache.read(entry) or b"")
        self.trusted = saved == _PASSED
        self.failure = "" if self.trusted else saved.decode()

    def judge(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        """Raises `Declined` unless these outputs may be used."""
        with self._lock:
            if not self.trusted and not self.failure:
                try:
                    self._weigh(inputs, outputs)
                finally:
                    if self.trusted or self.failure:
                        self._reference = None  # It holds a copy of the weights.
            if self.failure:
                raise Declined(reasons.WRONG_PLAN, self.failure)

    def _weigh(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        if self._reference is None:
            try:
                self._reference = self._make_reference()
            except Exception as error:
                self.failure = f"its plan cannot be checked, since the reference does not load: {error}"
                return
        expected = self._reference.run(inputs)
        if self._record.has_validity_flag and not expected[-1]:
            raise Declined(reasons.OTHER_VALUES)
        difference, tolerance = compare(outputs, expected), tolerance_of(self._record)
        if not difference.within(tolerance):
            self._doubts += 1
            detail = f"its plan gives {difference} on this GPU, against a tolerance of {tolerance:g}"
            if difference.mismatches and self._doubts < _DOUBTS_TO_FAIL:
                raise Declined(reasons.WRONG_PLAN, f"{detail}; the next call is checked too")
            self.failure = f"{detail}, and is not used"
            self._cache.write(self._entry, self.failure.encode())
        elif not any(map(_has_signal, expected[: len(self._record.outputs)])):
            # A plan that returns only zeros would pass a warm-up on zeros.
            self._blank_calls += 1
            self.trusted = self._blank_calls >= _BLANK_CALLS_TO_STOP and not self._doubts
        elif self._doubts:
            self._doubts -= 1
        else:
            self.trusted = True
            self._cache.write(self._entry, _PASSED)


def _has_signal(array: np.ndarray) -> bool:
    return bool((array[np.isfinite(array)] if is_float(array) else array).any())
