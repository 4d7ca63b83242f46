"""TensorRT acceleration for today's TensorFlow."""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that importing one layer loads no other.
_HOMES = {
    "convert": "api",
    "convert_graph_def": "api",
    "load": "loading",
    "plan": "api",
    "accelerate": "in_memory",
    "optimize": "optimizer",
    "optimize_file": "optimizer",
    "register_pass": "optimizer",
    "restore": "api",
    "register": "tf.engine_op",
    "stats": "runtime.stats",
    "engine_stats": "runtime.stats",
    "segment_graph": "rewrite.grouping",
    "bench": "tools.bench",
    "demo": "tools.demo",
    "doctor": "tools.doctor",
    "explain": "tools.explain",
    "export": "tools.export",
    "inspect": "tools.inspect",
    "verify": "tools.verify",
    "Report": "conversion.report",
    "TftrtError": "errors",
    "InvalidModel": "errors",
    "InvalidOption": "errors",
    "BuildError": "errors",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
