"""Which GPU and which TensorRT this machine has. Cheap where it has neither."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tftrt_py._proto.engine_pb2 import Plan
from tftrt_py.errors import InvalidOption
from tftrt_py.runtime import settings

Flavour: TypeAlias = Literal["rtx", "classic"]

PRODUCTS = {"rtx": "TensorRT-RTX", "classic": "TensorRT"}
_MODULES = {"rtx": "tensorrt_rtx", "classic": "tensorrt"}
_OLDEST_CLASSIC = (10, 13)
_OLDEST_CAPABILITY = 7.5
INSTALL_CLASSIC = 'pip install "tensorrt-cu12>=10.13"'


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    compute_capability: str
    memory_bytes: int
    driver_version: int  # The newest CUDA that the driver supports, as 13000 for 13.0.


@dataclass(frozen=True)
class Target:
    """The GPU and the TensorRT that plans must suit to run here."""

    gpu: Gpu
    flavour: Flavour
    version: str

    def why_foreign(self, plan: Plan) -> str | None:
        """Judges by the record alone, so that TensorRT never reads a plan that is not for it."""
        gpu, capabilities = self.gpu, plan.compute_capabilities
        if (plan.flavour, plan.tensorrt_version) != (self.flavour, self.version):
            built_by = f"{PRODUCTS.get(plan.flavour, plan.flavour)} {plan.tensorrt_version}"
            return f"it was built by {built_by}, and this is {PRODUCTS[self.flavour]} {self.version}"
        if self.flavour == "classic":
            fits = plan.gpu_name == gpu.name and gpu.compute_capability in capabilities
        else:
            fits = gpu.compute_capability in capabilities or _newer_than_rtx_names(gpu)
        built_for = plan.gpu_name or f"compute capability {', '.join(capabilities)}"
        return None if fits else f"it was built for {built_for}, not the {gpu.name} ({gpu.compute_capability})"

    def capabilities_to_build(self) -> list[str]:
        named = self.flavour == "rtx" and self.gpu.compute_capability in rtx_targets()
        return [self.gpu.compute_capability] if named else []


def target_for(gpu: Gpu) -> Target:
    flavour = installed_flavour()
    assert flavour is not None, "ask why_tensorrt_cannot_run first"
    return Target(gpu, flavour, import_tensorrt(flavour).__version__)


def tensorrt_type_name(dtype: str) -> str:
    return {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BF16"}.get(dtype, dtype.upper())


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
    if float(gpu.compute_capability) < _OLDEST_CAPABILITY:
        return (
            f"the {gpu.name} has compute capability {gpu.compute_capability}, "
            f"and TensorRT needs {_OLDEST_CAPABILITY} or later"
        )
    flavour = installed_flavour()
    if flavour == "classic":
        return None
    if flavour is None:
        return f"no working TensorRT is installed for the {gpu.name}; run: {INSTALL_CLASSIC}"
    try:
        targets = rtx_targets()
    except (ImportError, OSError) as error:
        return f"TensorRT-RTX does not load ({error}); reinstall it, or run: {INSTALL_CLASSIC}"
    if gpu.compute_capability in targets or _newer_than_rtx_names(gpu):
        return None
    return (
        f"TensorRT-RTX does not support the {gpu.name} (compute capability {gpu.compute_capability}), "
        f"which needs classic TensorRT; run: {INSTALL_CLASSIC}"
    )


def _newer_than_rtx_names(gpu: Gpu) -> bool:
    """TensorRT-RTX accepts such cards, and says itself which plans they can run."""
    return float(gpu.compute_capability) > max(map(float, rtx_targets()))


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
