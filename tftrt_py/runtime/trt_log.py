"""Keeps TensorRT's errors for messages. A process has one logger: the builder's or the runtime's."""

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

# The bindings raise TypeError, which names no cause, when they cannot make a runtime or a builder.
CANNOT_START = "TensorRT does not start; check that the NVIDIA driver is new enough for its CUDA version"


def create_runtime(trt: Any) -> Any:
    """A runtime that enters Python only on an error.

    TensorRT logs from its own threads, and a destructor may wait for those with the GIL held.
    A logger written in Python takes the GIL for every line, so it could deadlock.
    """
    logger, recorder = _runtime_reporters(trt)
    runtime = trt.Runtime(logger)
    runtime.error_recorder = recorder  # Engines and contexts inherit it.
    return runtime


@functools.cache
def _runtime_reporters(trt: Any) -> tuple[Any, Any]:
    class Recorder(trt.IErrorRecorder):
        """Hands each error on, and so holds none."""

        def report_error(self, code: Any, description: str) -> bool:
            _errors.append(description)
            return False

        def get_num_errors(self) -> int:
            return 0

        def has_overflowed(self) -> bool:
            return False

        def clear(self) -> None:
            pass

    return trt.Logger(trt.Logger.INTERNAL_ERROR), Recorder()


@functools.cache
def builder_logger(trt: Any) -> Any:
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
