"""The one TensorRT logger of a process. It prints nothing, and keeps errors for messages."""

from __future__ import annotations

import functools
import re
from collections import deque
from collections.abc import Iterable
from typing import Any

# TensorRT logs from its own threads too, so this cannot be local to the caller's.
_errors: deque[str] = deque(maxlen=32)

_NOISE = re.compile(
    # Without a GPU, TensorRT-RTX adds this complaint to errors that have nothing to do with it.
    r"\[checkMacros[^\n]*(CUDA driver version is insufficient|no CUDA-capable device)[^\n]*"
    # Places in TensorRT's own source.
    r"|\[[\w.]+\.(cpp|h)::\w+::\d+\]| In \w+ at /\S+:\d+"
)


@functools.cache
def logger_for(trt: Any) -> Any:
    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                _errors.append(message)

    return Logger()


def take_errors(*more: str) -> str:
    """The errors logged since the last call, after `more`, on one line."""
    logged = []
    while _errors:
        try:
            logged.append(_errors.popleft())
        except IndexError:  # Another thread took it.
            break
    return _join([*more, *logged])


def _join(messages: Iterable[str]) -> str:
    cleaned = (" ".join(_NOISE.sub("", message).split()) for message in messages)
    return "; ".join(dict.fromkeys(filter(None, cleaned)))
