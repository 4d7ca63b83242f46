"""The environment variables that steer engines at run time."""

from __future__ import annotations

import os
from pathlib import Path

from tftrt_py.errors import InvalidOption

_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def forced_backend() -> str | None:
    name = _choice("TFTRT_BACKEND", ("auto", "tensorrt", "cpu", "native"))
    return None if name == "auto" else name


def build_at_runtime(stored: bool) -> bool:
    return _switch("TFTRT_BUILD_AT_RUNTIME", stored)


def cuda_graphs() -> bool:
    return _switch("TFTRT_CUDA_GRAPHS", True)


def gpu_index() -> int:
    text = os.environ.get("TFTRT_GPU", "").strip() or "0"
    if not text.isdecimal():
        raise InvalidOption(f"TFTRT_GPU is {text!r}. Set it to the number of a visible GPU, such as 0.")
    return int(text)


def cache_dir() -> Path:
    if chosen := os.environ.get("TFTRT_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tftrt")


def _switch(variable: str, default: bool) -> bool:
    text = _choice(variable, tuple(_SWITCH))
    return default if text is None else _SWITCH[text]


def _choice(variable: str, allowed: tuple[str, ...]) -> str | None:
    text = os.environ.get(variable, "").strip().lower()
    if text and text not in allowed:
        raise InvalidOption(f"{variable} is {text!r}. Set it to one of: {', '.join(allowed)}.")
    return text or None
