"""What a model's engines really did over a stretch of calls, so that no fallback passes for an engine."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.conversion.report import BACKEND_NAMES, plural, printable
from tftrt_py.runtime.stats import engine_stats
from tftrt_py.tf import registry
from tftrt_py.tf.engine_op import stats_name

_NOTHING = {"calls": 0, "seconds": 0.0, "fallbacks": {}}


@dataclass
class EngineActivity:
    name: str
    backend: str | None  # What served its calls. None if it served none.
    calls: int
    seconds: float
    fallbacks: dict[str, int]


class Activity:
    def __init__(self, records: Mapping[str, EngineRecord]) -> None:
        self._records = records
        self._backends: dict[str, str] = {}
        self.restart()

    def restart(self) -> None:
        self._before = engine_stats()

    def note_backends(self) -> None:
        """An engine remembers only its last call, so ask after each call that may differ from the next."""
        for key in self._records:
            engine = registry.find_engine(key, [])
            if engine is not None and engine.backend is not None and engine.backend != "native":
                self._backends[key] = engine.backend

    def since_restart(self) -> list[EngineActivity]:
        self.note_backends()
        now, engines = engine_stats(), []
        for key, record in self._records.items():
            old, new = (stats.get(stats_name(record.name, key), _NOTHING) for stats in (self._before, now))
            calls, seconds = new["calls"] - old["calls"], new["seconds"] - old["seconds"]
            fallbacks = dict(collections.Counter(new["fallbacks"]) - collections.Counter(old["fallbacks"]))
            backend = self._backends.get(key) if calls else None
            engines.append(EngineActivity(record.name, backend, calls, seconds, fallbacks))
        return engines


def why_not_engine_results(engines: Sequence[EngineActivity]) -> str | None:
    if fallbacks := sum(count for engine in engines for count in engine.fallbacks.values()):
        reasons = dict.fromkeys(reason for engine in engines for reason in engine.fallbacks)
        return (
            f"{plural(fallbacks, 'engine call')} fell back to TensorFlow ({'; '.join(reasons)}), "
            "so these are not the engines' results."
        )
    if not any(engine.calls for engine in engines):
        return "No engine ran on these inputs, so these are TensorFlow's own results."
    return None


def describe_activity(engine: EngineActivity) -> str:
    facts = []
    if engine.calls:
        facts.append(f"{plural(engine.calls, 'call')} on {BACKEND_NAMES.get(engine.backend or '', 'its engine')}")
    facts += [f"{plural(count, 'fallback')} because {reason}" for reason, count in engine.fallbacks.items()]
    return f"{printable(engine.name)}: {', '.join(facts) or 'not reached by these inputs'}"
