"""Why an engine declines a call. Fallbacks are counted by these texts, so they hold no details."""

from __future__ import annotations

import functools
import logging

from tftrt_py.errors import Fallback

OTHER_SHAPE = "an input's rank or fixed dimension differs from the converted model's"
EMPTY_INPUT = "an input is empty"
OTHER_VALUES = "the input values are outside what the engine handles"
NOT_FINITE = "the fp16 result is not finite"
BACKEND_FAILED = "the backend raised an error"
DAMAGED = "the stored engine is damaged"
NO_BACKEND = "no engine backend is in use on this machine"
NO_PLAN = "no TensorRT plan covers the input shapes"
WRONG_PLAN = "the TensorRT plan failed its check on this GPU"
OUT_OF_MEMORY = "the GPU is out of memory"

BACKENDS = {"tensorrt": "TensorRT", "cpu": "the CPU engine", "native": "its TensorFlow ops"}

_log = logging.getLogger("tftrt")


class Declined(Fallback):
    """A fallback whose text is one of the reasons above, with the details kept apart."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.detail = detail


class Unusable(Declined):
    """TensorRT can serve no call of this engine here, so the next backend takes over."""


class EngineLog:
    """Logs one line for each topic of one engine."""

    def __init__(self, engine_name: str) -> None:
        self._engine_name = engine_name
        self._said: set[str] = set()

    def once(self, topic: str, detail: str) -> None:
        if detail and topic not in self._said:
            self._said.add(topic)
            _log.warning("Engine %s: %s", self._engine_name, " ".join(detail.split()))

    def note(self, detail: str) -> None:
        _log.info("Engine %s: %s", self._engine_name, detail)


@functools.cache
def note_backend(name: str, reason: str, has_gpu: bool) -> None:
    """Says once in a process why TensorRT is not in use. An idle GPU deserves a warning."""
    level = logging.WARNING if has_gpu else logging.INFO
    _log.log(level, "Each engine runs on %s: %s", BACKENDS[name], reason)
