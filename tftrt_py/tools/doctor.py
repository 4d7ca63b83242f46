"""Says what this machine can build and run, by trying it on a tiny engine.

Libraries are imported where they are tried, because any of them may be what is broken.
"""

from __future__ import annotations

import dataclasses
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import tftrt_py
from tftrt_py._proto.engine_pb2 import EngineRecord, TensorSpec
from tftrt_py.errors import TftrtError
from tftrt_py.runtime import gpus, reasons, settings
from tftrt_py.runtime.engine import Host, choose_backend
from tftrt_py.runtime.pack import FORMAT_VERSION, Blobs, BlobSet, digest_of

_PACKAGES = ("tensorflow", "tensorflow-cpu", "keras", "onnxruntime", "onnx", "onnx-ir", "numpy", "protobuf")
_GPU_PACKAGES = ("tensorrt-rtx-cu12", "tensorrt-rtx-cu13", "tensorrt-cu12", "tensorrt-cu13", "cuda-bindings")
_INSTALL_RTX = 'pip install "tensorrt-rtx-cu12>=1.7"'


@dataclass
class Check:
    name: str
    status: str  # "ok", "note" or "problem".
    detail: str
    fix: str | None = None  # A command.


@dataclass
class Diagnosis:
    versions: dict[str, str]
    gpus: list[gpus.Gpu] = field(default_factory=list)
    builds_with: str | None = None  # "rtx" or "classic".
    runs_on: str | None = None  # "tensorrt", "cpu" or "native".
    checks: list[Check] = field(default_factory=list)

    @property
    def failure(self) -> str | None:
        broken = [check.name for check in self.checks if check.status == "problem"]
        return f"There is a problem with: {', '.join(broken)}." if broken else None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"failure": self.failure}

    def __str__(self) -> str:
        width = max(map(len, self.versions))
        lines = [*(f"{name:{width}}  {version}" for name, version in self.versions.items()), ""]
        for check in self.checks:
            lines.append(f"{check.status:8} {check.name}: {check.detail}")
            if check.fix:
                lines.append(f"{'':8} run: {check.fix}")
        return "\n".join(lines)


_Finding = tuple[str, str] | tuple[str, str, str | None]


def doctor() -> Diagnosis:
    """Versions, GPUs, what builds and what runs here, and the command for what is missing."""
    installed = {
        name: dist.version for name in (*_PACKAGES, *_GPU_PACKAGES) for dist in metadata.distributions(name=name)
    }
    python = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    diagnosis = Diagnosis({"tftrt": tftrt_py.__version__, "python": python, **installed})
    probes: dict[str, tuple[Callable[[Diagnosis], _Finding], str | None]] = {
        "TensorFlow": (_try_tensorflow, 'pip install --force-reinstall "tensorflow>=2.18"'),
        "GPU": (_find_gpus, None),
        "building": (_try_building, None),
        "running": (_try_running, None),
        "settings": (_read_settings, None),
    }
    for name, (probe, fix) in probes.items():
        try:
            diagnosis.checks.append(Check(name, *probe(diagnosis)))
        except Exception as error:  # A broken library can raise anything.
            detail = str(error) if isinstance(error, TftrtError) else f"{type(error).__name__}: {error}"
            diagnosis.checks.append(Check(name, "problem", detail.strip().partition("\n")[0], fix))
    return diagnosis


def _try_tensorflow(diagnosis: Diagnosis) -> _Finding:
    tftrt_py.register()
    return "ok", "it loads, and accepts the engine op."


def _host(diagnosis: Diagnosis) -> Host:
    if diagnosis.checks[0].status != "ok":
        return Host()
    from tftrt_py.tf import registry

    return registry.host()


def _find_gpus(diagnosis: Diagnosis) -> _Finding:
    diagnosis.gpus = list(gpus.visible_gpus())
    gpu = gpus.chosen_gpu()
    if gpu is not None:
        cuda = f"{gpu.driver_version // 1000}.{gpu.driver_version % 1000 // 10}"
        detail = (
            f"{gpu.name} (number {gpu.index} of {len(diagnosis.gpus)} visible), compute capability "
            f"{gpu.compute_capability}, {gpu.memory_bytes / 2**30:.0f} GiB, with a driver for CUDA {cuda}."
        )
        if _host(diagnosis).tensorflow_has_gpu:
            return "ok", detail
        unused = "TensorFlow does not see it, so ops outside the engines run on the CPU."
        return "note", f"{detail} {unused}", 'pip install "tensorflow[and-cuda]"'
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return (
            "note",
            f"none is visible, and CUDA_VISIBLE_DEVICES is {visible!r}.",
            "unset CUDA_VISIBLE_DEVICES",
        )
    if not os.path.exists("/dev/nvidiactl"):
        return "note", "there is no NVIDIA GPU. A container sees one only when started with --gpus."
    if "cuda-bindings" not in diagnosis.versions:
        return "problem", "there is a driver, but no cuda-bindings.", 'pip install "cuda-bindings>=12.9.1"'
    return "problem", "there is a driver, but CUDA finds no GPU through it.", "nvidia-smi"


def _tiny_engine() -> tuple[EngineRecord, Blobs]:
    from onnx import parser

    text = '<ir_version: 9, opset_import: ["": 18]> tiny (float[4,4] x) => (float[4,4] y) { y = MatMul(x, x) }'
    graph = parser.parse_model(text).SerializeToString()
    x, y = (TensorSpec(name=name, dtype="float32", shape=[4, 4]) for name in "xy")
    record = EngineRecord(
        format_version=FORMAT_VERSION,
        name="doctor",
        inputs=[x],
        outputs=[y],
        onnx_digest=digest_of(graph),
        precision={"precision": "fp32"},
    )
    return record, BlobSet({record.onnx_digest: graph})


def _try_building(diagnosis: Diagnosis) -> _Finding:
    from tftrt_py.runtime.build import build_plan

    flavour = gpus.installed_flavour()
    if flavour is None:
        has_wheels = (platform.system(), platform.machine()) == ("Linux", "x86_64")
        detail = "no TensorRT can build here, so no plan is stored. Classic TensorRT builds only on a GPU."
        return "note", detail, _INSTALL_RTX if has_wheels else None
    plan, _ = build_plan(*_tiny_engine())
    diagnosis.builds_with = flavour
    built = f"{gpus.PRODUCTS[flavour]} {plan.tensorrt_version} built a test plan"
    detail = f"{built} for {plan.gpu_name or 'compute capability ' + ', '.join(plan.compute_capabilities)}."
    if flavour == "rtx" and not diagnosis.gpus:
        detail += f" For a card such as an H100, convert on that card, after: {gpus.INSTALL_CLASSIC}"
    return "ok", detail


def _try_running(diagnosis: Diagnosis) -> _Finding:
    from tftrt_py.runtime.check import check_engine

    backend, reason = choose_backend(None, _host(diagnosis))
    diagnosis.runs_on = backend
    detail = f"engines run on {reasons.BACKENDS[backend].replace('its ', '')}"
    gpu = gpus.chosen_gpu()
    if gpu is not None and (obstacle := gpus.why_tensorrt_cannot_run(gpu)):
        return (
            "problem",
            f"{detail}: {obstacle.removesuffix(f'; run: {gpus.INSTALL_CLASSIC}')}.",
            gpus.INSTALL_CLASSIC,
        )
    if backend == "native":
        return "note", f"{detail}: {reason}."
    result = check_engine(*_tiny_engine(), backend, seconds=0)
    if result.status != "ok":
        return (
            "problem",
            f"{detail} ({reason}), but a test engine's result is {result.status!r}: {result.detail}.",
        )
    return "ok", f"{detail}: {reason}. A test engine gave the right answer."


def _read_settings(diagnosis: Diagnosis) -> _Finding:
    settings.build_at_runtime(True)  # Each raises on a value that it does not know.
    settings.cuda_graphs()
    given = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("TFTRT_")]
    return "ok", f"{', '.join(given) or 'no TFTRT_ variable is set'}. The cache is {settings.cache_dir()}."
