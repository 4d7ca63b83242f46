"""A plan loaded on the GPU. The differences between TensorRT-RTX and classic TensorRT at run time."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from tftrt_py._proto.engine_pb2 import EngineRecord, Plan
from tftrt_py.runtime import cuda, settings
from tftrt_py.runtime.buffers import numpy_dtype
from tftrt_py.runtime.cache import DiskCache
from tftrt_py.runtime.gpus import Target, import_tensorrt, tensorrt_type_name
from tftrt_py.runtime.trt_log import logger_for, take_errors

# TensorRT-RTX's reasons for refusing a plan, by bit.
_CAPABILITY_BIT, _MEMORY_BIT = 2, 16
_REFUSALS = {
    1: "another TensorRT version",
    _CAPABILITY_BIT: "an unsupported compute capability",
    4: "an old driver",
    8: "an old CUDA runtime",
    32: "malformed contents",
    64: "a CUDA error",
}


class PlanRefused(Exception):
    """TensorRT will not load this plan here."""


class GpuRefused(PlanRefused):
    """TensorRT refuses the plan because of the card's compute capability."""


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    on_host: bool


class LoadedPlan:
    def __init__(
        self, record: EngineRecord, plan: Plan, data: memoryview, target: Target, cache: DiskCache
    ) -> None:
        # Attributes are released in this order, and each of these needs the next to outlive it.
        self._context_options: Any = None
        self._kernels: tuple[cuda.Device, Any, DiskCache, str] | None = None
        self._engine: Any = None
        self._runtime: Any = None
        self.trt = trt = import_tensorrt(target.flavour)
        self.device = cuda.open_device(target.gpu.index)
        is_rtx = target.flavour == "rtx"
        # TensorRT-RTX swaps in faster kernels as it runs, so only it knows when to capture.
        self.capture_graphs = settings.cuda_graphs() and not is_rtx
        if (free := self.device.free_bytes()) < len(data):
            raise cuda.OutOfMemory(f"the plan takes {len(data) >> 20} MiB and {free >> 20} MiB are free")
        with self.device:
            take_errors()
            self._runtime = trt.Runtime(logger_for(trt))
            if is_rtx:
                self._check_validity(data)
            self._engine = self._runtime.deserialize_cuda_engine(data)
            if self._engine is None:
                raise _failure("TensorRT could not load it")
            self._read_interface(record)
            self._context_options = trt.ExecutionContextAllocationStrategy.USER_MANAGED
            if is_rtx:
                self._configure_rtx(cache, f"{plan.digest}.kernels")

    def create_context(self) -> Any:
        """A context without scratch memory: its lane supplies what the actual shapes need."""
        context = self._engine.create_execution_context(self._context_options)
        if context is None:
            raise _failure("TensorRT could not create an execution context")
        return context

    def save_kernels(self) -> None:
        if self._kernels is not None:
            _save_kernels(*self._kernels)

    def _check_validity(self, data: memoryview) -> None:
        validity, bits = self._runtime.get_engine_validity(bytes(data[: self._runtime.engine_header_size]))
        if validity != self.trt.EngineValidity.INVALID:
            return
        if bits == _MEMORY_BIT:
            raise cuda.OutOfMemory("TensorRT-RTX finds too little free memory for the plan")
        causes = ", ".join(cause for bit, cause in _REFUSALS.items() if bits & bit) or "no stated reason"
        kind = GpuRefused if bits & _CAPABILITY_BIT else PlanRefused
        raise kind(f"TensorRT-RTX refuses it for {causes}")

    def _read_interface(self, record: EngineRecord) -> None:
        engine = self._engine
        names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
        dtypes = {spec.name: spec.dtype for spec in (*record.inputs, *record.outputs)}
        flags = [name for name in names if name not in dtypes]
        if len(flags) != record.has_validity_flag or len(names) != len(dtypes) + len(flags):
            raise PlanRefused(f"its tensors are {names}, not {list(dtypes)}")

        def tensor(name: str) -> Tensor:
            on_host = engine.get_tensor_location(name) == self.trt.TensorLocation.HOST
            dtype = dtypes.get(name, "bool")
            if engine.get_tensor_dtype(name).name != tensorrt_type_name(dtype):
                raise PlanRefused(f"its tensor {name!r} is not {dtype}")
            return Tensor(name, numpy_dtype(dtype), tuple(engine.get_tensor_shape(name)), on_host)

        self.inputs = [tensor(spec.name) for spec in record.inputs]
        self.outputs = [tensor(name) for name in (*(spec.name for spec in record.outputs), *flags)]
        self.result_count = len(record.outputs)

    def _configure_rtx(self, cache: DiskCache, entry: str) -> None:
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(self._context_options)
        if settings.cuda_graphs():
            config.cuda_graph_strategy = self.trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        kernels = config.create_runtime_cache()
        if (saved := cache.read(entry)) is not None:
            kernels.deserialize(saved)  # It ignores kernels from another driver.
        config.set_runtime_cache(kernels)
        self._context_options = config
        self._kernels = (self.device, kernels, cache, entry)
        # Kernels for new shapes are compiled in the background, so save again when the plan goes.
        weakref.finalize(self, _save_kernels, *self._kernels)


def _save_kernels(device: cuda.Device, kernels: Any, cache: DiskCache, entry: str) -> None:
    with device:
        serialized = kernels.serialize()
    if serialized is not None:
        cache.write(entry, memoryview(serialized))


def _failure(default: str) -> Exception:
    message = take_errors() or default
    if "outofmemory" in message.lower().replace(" ", ""):
        return cuda.OutOfMemory(message)
    return PlanRefused(message)
