"""Which GPU and which TensorRT this machine has. Cheap where it has neither."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tftrt_py.errors import InvalidOption
from tftrt_py.runtime import settings

Flavour: TypeAlias = Literal["rtx", "classic"]

_MODULES = {"rtx": "tensorrt_rtx", "classic": "tensorrt"}
_OLDEST_CLASSIC = (10, 13)
_INSTALL_CLASSIC = 'pip install "tensorrt-cu12>=10.13"'


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    compute_capability: str
    memory_bytes: int
    driver_version: int  # The newest CUDA that the driver supports, as 13000 for 13.0.


@functools.cache
def visible_gpus() -> tuple[Gpu, ...]:
    try:
        ctypes.CDLL("libcuda.so.1")
        from tftrt_py.runtime import cuda
    except (OSError, ImportError):
        return ()
    return cuda.list_gpus()


def chosen_gpu() -> Gpu | None:
    index, gpus = settings.gpu_index(), visible_gpus()
    if gpus and index >= len(gpus):
        raise InvalidOption(f"TFTRT_GPU is {index}, but the visible GPUs are 0 to {len(gpus) - 1}.")
    return gpus[index] if gpus else None


def import_tensorrt(flavour: str) -> Any:
    return importlib.import_module(_MODULES[flavour])


def installed_flavour() -> Flavour | None:
    """The TensorRT that builds here. Classic is preferred, and builds only on a GPU."""
    if _is_installed("classic") and visible_gpus() and _classic_works():
        return "classic"
    return "rtx" if _is_installed("rtx") else None


def rtx_targets() -> tuple[str, ...]:
    """The compute capabilities that the installed TensorRT-RTX names."""
    names = import_tensorrt("rtx").ComputeCapability.__members__
    return tuple(f"{name[2:-1]}.{name[-1]}" for name in names if name.startswith("SM"))


def why_tensorrt_cannot_run(gpu: Gpu) -> str | None:
    """Answers without building anything."""
    flavour = installed_flavour()
    if flavour == "classic":
        return None
    if flavour is None:
        return f"no working TensorRT is installed for the {gpu.name}; run: {_INSTALL_CLASSIC}"
    try:
        targets = rtx_targets()
    except (ImportError, OSError) as error:
        return f"TensorRT-RTX does not load ({error}); reinstall it, or run: {_INSTALL_CLASSIC}"
    # It also accepts cards that are newer than any it names.
    if gpu.compute_capability in targets or float(gpu.compute_capability) > max(map(float, targets)):
        return None
    return (
        f"TensorRT-RTX does not support the {gpu.name} (compute capability {gpu.compute_capability}), "
        f"which needs classic TensorRT; run: {_INSTALL_CLASSIC}"
    )


@functools.cache
def _is_installed(flavour: Flavour) -> bool:
    return importlib.util.find_spec(_MODULES[flavour]) is not None


@functools.cache
def _classic_works() -> bool:
    try:
        version = import_tensorrt("classic").__version__
    except (ImportError, OSError, AttributeError):
        return False
    return tuple(map(int, version.split(".")[:2])) >= _OLDEST_CLASSIC
