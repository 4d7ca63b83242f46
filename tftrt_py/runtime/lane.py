"""One TensorRT execution context with its stream, buffers and CUDA graph. Serves one call at a time."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tftrt_py.runtime import cuda
from tftrt_py.runtime.buffers import aligned_empty
from tftrt_py.runtime.runner import Allocate
from tftrt_py.runtime.transfer import Shape, Transfer
from tftrt_py.runtime.trt_log import take_errors
from tftrt_py.runtime.trt_plan import LoadedPlan, Tensor, failure

# TensorRT must have run a shape before it is captured, and a shape seen once rarely repays a capture.
_CALLS_BEFORE_CAPTURE = 2


class Lane:
    """All methods need the device to be current."""

    def __init__(self, plan: LoadedPlan, profile_index: int) -> None:
        self._plan = plan
        self._stream = cuda.Stream(plan.device)
        self._inputs = Transfer(plan.device, self._stream)
        self._outputs = Transfer(plan.device, self._stream)
        self._scratch = cuda.Arena(plan.device, cuda.DeviceMemory)
        self._host_inputs: list[np.ndarray] = []
        self._host_outputs: dict[int, np.ndarray] = {}
        self._allocators: dict[int, Any] = {}
        self._may_capture = plan.capture_graphs
        self._repeats = 0
        self.key: Hashable = None  # Of the shapes and shape values that are bound.
        self.graph: cuda.Graph | None = None
        self._context = plan.create_context(profile_index, self._stream)

    def run(self, key: Hashable, inputs: Sequence[np.ndarray], allocate: Allocate | None) -> list[np.ndarray]:
        try:
            if key != self.key:
                self._bind(inputs)
                self.key = key
            if self._may_capture and self.graph is None:
                self._capture_if_repeated()
            _in_flight = self._inputs.fill(inputs)
            if self.graph is None:
                self._enqueue()
            else:
                self._stream.launch(self.graph)
            return self._collect(allocate)
        except BaseException:
            self.key = self.graph = None
            with contextlib.suppress(cuda.CudaError):
                self._stream.wait()  # Nothing may still use the caller's memory, or ours.
            raise

    def close(self) -> None:
        """Destroys the context while the memory that it refers to is still there."""
        self.graph = self._context = None
        del self._inputs, self._outputs, self._scratch, self._allocators

    def _bind(self, inputs: Sequence[np.ndarray]) -> None:
        # A graph holds the context's state for its shapes, so it cannot outlive them.
        self.graph, self._repeats = None, 0
        context, plan = self._context, self._plan
        self._host_inputs = []
        for tensor, array in zip(plan.inputs, inputs, strict=True):
            if tensor.on_host:
                self._host_inputs.append(self._bind_on_host(tensor))
                self._host_inputs[-1][...] = array
            else:
                _require(context.set_input_shape(tensor.name, array.shape))
        layout = {i: (inputs[i].shape, t.dtype) for i, t in enumerate(plan.inputs) if not t.on_host}
        for index, address in self._inputs.lay_out(layout).items():
            _require(context.set_tensor_address(plan.inputs[index].name, address))
        for index, tensor in enumerate(plan.outputs):
            if tensor.on_host:  # Shape inference writes these.
                self._host_outputs[index] = self._bind_on_host(tensor)
        try:
            missing = context.infer_shapes()
        except RuntimeError as error:
            raise RuntimeError(take_errors(str(error))) from None
        _require(not missing)
        self._bind_outputs()
        # Zero also means that TensorRT could not tell.
        size = context.update_device_memory_size_for_shapes() or plan.largest_scratch_bytes
        context.set_device_memory(self._scratch.reserve(size).address, size)

    def _bind_on_host(self, tensor: Tensor) -> np.ndarray:
        memory = aligned_empty(math.prod(tensor.shape) * tensor.dtype.itemsize, cuda.ALIGNMENT)
        _require(self._context.set_tensor_address(tensor.name, memory.ctypes.data))
        return memory.view(tensor.dtype).reshape(tensor.shape)

    def _bind_outputs(self) -> None:
        context, plan = self._context, self._plan
        layout = {}
        for index, tensor in enumerate(plan.outputs):
            if tensor.on_host or index in self._allocators:
                continue
            shape = tuple(context.get_tensor_shape(tensor.name))
            if -1 in shape:  # It depends on the data.
                self._allocators[index] = _allocator_class(plan.trt)(plan.device)
                _require(context.set_output_allocator(tensor.name, self._allocators[index]))
                self._may_capture = False
            else:
                layout[index] = (shape, tensor.dtype)
        for index, address in self._outputs.lay_out(layout).items():
            _require(context.set_tensor_address(plan.outputs[index].name, address))

    def _enqueue(self) -> None:
        self._inputs.upload_staged()
        if not self._context.execute_async_v3(self._stream.handle):
            if any(allocator.out_of_memory for allocator in self._allocators.values()):
                raise cuda.OutOfMemory("there is no room for an output")
            _require(False)
        self._outputs.download_staged()

    def _capture_if_repeated(self) -> None:
        self._repeats += 1
        if self._repeats > _CALLS_BEFORE_CAPTURE:
            try:
                self.graph = self._stream.capture(self._enqueue)
            except RuntimeError:  # Loops and conditionals wait for the GPU, which a capture forbids.
                self._may_capture = False
                take_errors()

    def _collect(self, allocate: Allocate | None) -> list[np.ndarray]:
        plan = self._plan

        def make(index: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
            if allocate is None or index >= plan.result_count:
                return np.empty(shape, dtype)
            return allocate(index, shape)

        outputs: list[Any] = [None] * len(plan.outputs)
        self._outputs.drain(outputs, make)
        for index, values in self._host_outputs.items():
            outputs[index] = values.copy()
        for index, allocator in self._allocators.items():
            array = outputs[index] = make(index, allocator.shape, plan.outputs[index].dtype)
            if array.nbytes:
                self._stream.download(array.ctypes.data, allocator.address, array.nbytes)
                self._stream.wait()
        return outputs


def _require(succeeded: bool) -> None:
    if not succeeded:
        raise failure(RuntimeError, "TensorRT refused the call")


@functools.cache
def _allocator_class(trt: Any) -> Any:
    class OutputAllocator(trt.IOutputAllocator):
        """Gives TensorRT room for an output whose size it learns as it runs."""

        def __init__(self, device: cuda.Device) -> None:
            trt.IOutputAllocator.__init__(self)
            self._device = device
            self._arena = cuda.Arena(device, cuda.DeviceMemory)
            self.address = 0
            self.shape: Shape = ()
            self.out_of_memory = False

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            try:
                with self._device:
                    start = self._arena.reserve(size + alignment).address
            except cuda.CudaError:  # An exception must not cross into TensorRT.
                self.out_of_memory = True
                return 0
            self.address = start + -start % max(alignment, 1)
            return self.address

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, _: int) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return OutputAllocator
