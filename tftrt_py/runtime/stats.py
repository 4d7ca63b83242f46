"""Counts of what this process's engines did."""

from __future__ import annotations

import dataclasses
import logging
import threading
from collections import defaultdict
from typing import Any

_log = logging.getLogger("tftrt")


@dataclasses.dataclass(slots=True)
class _Counts:
    calls: int = 0
    seconds: float = 0.0
    fallbacks: dict[str, int] = dataclasses.field(default_factory=dict)


_lock = threading.Lock()
_engines: defaultdict[str, _Counts] = defaultdict(_Counts)
_builds = 0


def record_call(engine_name: str, seconds: float) -> None:
    with _lock:
        counts = _engines[engine_name]
        counts.calls += 1
        counts.seconds += seconds


def record_fallback(engine_name: str, reason: str) -> None:
    with _lock:
        fallbacks = _engines[engine_name].fallbacks
        count = fallbacks[reason] = fallbacks.get(reason, 0) + 1
    if count == 1:
        _log.warning("Engine %s handed a call to its TensorFlow ops: %s.", engine_name, reason)


def record_build() -> None:
    global _builds
    with _lock:
        _builds += 1


def stats() -> dict[str, int]:
    """Calls that engines served, calls that fell back, and plans built at run time."""
    with _lock:
        return {
            "engine_calls": sum(counts.calls for counts in _engines.values()),
            "fallback_calls": sum(sum(counts.fallbacks.values()) for counts in _engines.values()),
            "builds": _builds,
        }


def engine_stats() -> dict[str, dict[str, Any]]:
    """For each engine name: {"calls": int, "seconds": float, "fallbacks": {reason: int}}."""
    with _lock:
        return {name: dataclasses.asdict(counts) for name, counts in _engines.items()}
