"""What the command does to its own process: signals, TensorFlow's noise and progress lines."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator

_received: list[int] = []


@contextlib.contextmanager
def interruptible() -> Iterator[list[int]]:
    """SIGTERM unwinds as Ctrl-C does, so that drafts are removed. Yields the signals that have come."""

    def stop(number: int, frame: object) -> None:
        _received.append(number)
        raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    wanted = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, stop) for number in wanted if in_main_thread}
    try:
        yield _received
    finally:
        _received.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)


def progress(doing: str) -> None:
    if _received:  # A finalizer or a kernel swallowed the interrupt.
        raise KeyboardInterrupt
    print(f"{doing}...", file=sys.stderr, flush=True)


def start_tensorflow() -> None:
    """Imports it in silence, unless the user has asked for its log with TF_CPP_MIN_LOG_LEVEL."""
    if "tensorflow" in sys.modules:
        return
    # Otherwise TensorFlow takes the whole GPU, and leaves TensorRT no memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") in ("0", "1"):
        return
    # Its C++ logs some lines while it loads, before it has read that variable.
    with _stderr_discarded():
        importlib.import_module("tensorflow")
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)


@contextlib.contextmanager
def _stderr_discarded() -> Iterator[None]:
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)
