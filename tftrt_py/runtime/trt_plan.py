"""A plan loaded on the GPU. The differences between TensorRT-RTX and classic TensorRT at run time."""

from __future__ import annotations

import functools
import re
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from tftrt_py._proto.engine_pb2 import EngineRecord, Plan
from tftrt_py.runtime import cuda, settings
from tftrt_py.runtime.buffers import numpy_dtype
from tftrt_py.runtime.cache import DiskCache
from tftrt_py.runtime.gpus import Target, import_tensorrt, tensorrt_type_name
from tftrt_py.runtime.trt_log import CANNOT_START, create_runtime, take_errors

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

_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|cuda error 2\b", re.IGNORECASE)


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


@dataclass
class _Handles:
    """TensorRT's objects for one plan. Each needs the later ones to outlive it."""

    context_options: Any = None
    kernels: Any = None
    engine: Any = None
    runtime: Any = None

    def release(self) -> None:
        self.context_options = self.kernels = self.engine = self.runtime = None  # From left to right.


class LoadedPlan:
    def __init__(self, record: EngineRecord, plan: Plan, data: memoryview, target: Target, cache: DiskCache) -> None:
        self.trt = trt = import_tensorrt(target.flavour)
        self.device = cuda.open_device(target.gpu.index)
        self._handles = handles = _Handles()
        # TensorRT frees memory on whichever device is current.
        self.device.release_with(self, _Handles.release, handles)
        kernels_entry = f"{plan.digest}.kernels"
        self.save_kernels = functools.partial(_save_kernels, self.device, handles, cache, kernels_entry)
        is_rtx = target.flavour == "rtx"
        # TensorRT-RTX swaps in faster kernels as it runs, so only it knows when to capture.
        self.capture_graphs = settings.cuda_graphs() and not is_rtx
        if (free := self.device.free_bytes()) < len(data):
            raise cuda.OutOfMemory(f"the plan takes {len(data) >> 20} MiB and {free >> 20} MiB are free")
        with self.device:
            take_errors()
            try:
                handles.runtime = create_runtime(trt)
            except TypeError:
                raise PlanRefused(CANNOT_START) from None
            if is_rtx:
                self._check_validity(data)
            handles.engine = handles.runtime.deserialize_cuda_engine(data)
            if handles.engine is None:
                raise failure(PlanRefused, "TensorRT could not load it")
            self._read_interface(record)
            self.largest_scratch_bytes: int = handles.engine.device_memory_size_v2
            handles.context_options = trt.ExecutionContextAllocationStrategy.USER_MANAGED
            if is_rtx:
                self._configure_rtx(cache.read(kernels_entry))

    def create_context(self, profile_index: int, stream: cuda.Stream) -> Any:
        """A context without scratch memory: its lane supplies what the actual shapes need."""
        context = self._handles.engine.create_execution_context(self._handles.context_options)
        if context is None:
            raise failure(PlanRefused, "TensorRT could not create an execution context")
        try:
            # The first profile too: a TensorRT that will not share it says so here, not in every call.
            context.set_optimization_profile_async(profile_index, stream.handle)
        except RuntimeError as error:
            del context  # Now, while the device is current.
            raise failure(PlanRefused, str(error)) from None
        return context

    def _check_validity(self, data: memoryview) -> None:
        runtime = self._handles.runtime
        validity, bits = runtime.get_engine_validity(bytes(data[: runtime.engine_header_size]))
        if validity != self.trt.EngineValidity.INVALID:
            return
        if bits == _MEMORY_BIT:
            raise cuda.OutOfMemory("TensorRT-RTX finds too little free memory for the plan")
        causes = ", ".join(cause for bit, cause in _REFUSALS.items() if bits & bit) or "no stated reason"
        kind = GpuRefused if bits & _CAPABILITY_BIT else PlanRefused
        raise kind(f"TensorRT-RTX refuses it for {causes}")

    def _read_interface(self, record: EngineRecord) -> None:
        engine = self._handles.engine
        names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
        dtypes = {spec.name: spec.dtype for spec in (*record.inputs, *record.outputs)}
        flags = [name for name in names if name not in dtypes]
        if len(flags) != record.has_validity_flag or len(names) != len(dtypes) + len(flags):
            raise PlanRefused(f"its tensors are {names}, not {list(dtypes)}")

        def tensor(name: str, sets_a_shape: bool = False) -> Tensor:
            on_host = sets_a_shape or engine.get_tensor_location(name) == self.trt.TensorLocation.HOST
            dtype = dtypes.get(name, "bool")
            if engine.get_tensor_dtype(name).name != tensorrt_type_name(dtype):
                raise PlanRefused(f"its tensor {name!r} is not {dtype}")
            return Tensor(name, numpy_dtype(dtype), tuple(engine.get_tensor_shape(name)), on_host)

        self.inputs = [tensor(spec.name, engine.is_shape_inference_io(spec.name)) for spec in record.inputs]
        self.outputs = [tensor(name) for name in (*(spec.name for spec in record.outputs), *flags)]
        self.result_count = len(record.outputs)

    def _configure_rtx(self, saved_kernels: memoryview | None) -> None:
        handles = self._handles
        config = handles.engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(handles.context_options)
        handles.context_options = config
        if settings.cuda_graphs():
            config.cuda_graph_strategy = self.trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        handles.kernels = config.create_runtime_cache()
        if saved_kernels is not None:
            handles.kernels.deserialize(saved_kernels)  # It ignores kernels from another driver.
        config.set_runtime_cache(handles.kernels)
        # Kernels for new shapes are compiled in the background, so save again when the plan goes.
        # The later finalizer runs first.
        weakref.finalize(self, self.save_kernels)


def _save_kernels(device: cuda.Device, handles: _Handles, cache: DiskCache, entry: str) -> None:
    if handles.kernels is None:
        return
    with device:
        serialized = handles.kernels.serialize()
    if serialized is not None:
        cache.write(entry, memoryview(serialized))


def failure(kind: type[Exception], default: str) -> Exception:
    """The error for a call that TensorRT refused: of this kind, unless memory ran out."""
    message = take_errors() or default
    return (cuda.OutOfMemory if _OUT_OF_MEMORY.search(message) else kind)(message)
