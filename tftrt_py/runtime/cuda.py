"""Device memory, streams and graphs on the CUDA driver API. Each object frees itself when dropped."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from tftrt_py.runtime.gpus import Gpu

ALIGNMENT = 256  # What TensorRT asks of every address.


class CudaError(RuntimeError):
    pass


class OutOfMemory(CudaError):
    pass


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns its status first."""
    status = result[0]
    if status:
        kind = OutOfMemory if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else CudaError
        raise kind(f"the CUDA driver returned {status.name}")
    return result[-1]


def list_gpus() -> tuple[Gpu, ...]:
    """Creates no context, so it takes no GPU memory."""
    try:
        check(driver.cuInit(0))
        return tuple(map(_describe, range(check(driver.cuDeviceGetCount()))))
    except RuntimeError:  # No device, or a driver that does not work.
        return ()


def _describe(index: int) -> Gpu:
    handle, attributes = check(driver.cuDeviceGet(index)), driver.CUdevice_attribute
    major, minor = (
        check(driver.cuDeviceGetAttribute(attribute, handle))
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    return Gpu(
        index=index,
        name=check(driver.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(),
        compute_capability=f"{major}.{minor}",
        memory_bytes=check(driver.cuDeviceTotalMem(handle)),
        driver_version=check(driver.cuDriverGetVersion()),
    )


class Device:
    """A GPU's primary context, which TensorFlow and TensorRT share.

    `with device:` makes it current on this thread, and then restores the one that was.
    """

    def __init__(self, index: int) -> None:
        self._context = check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(index))))

    def __enter__(self) -> None:
        check(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def free_bytes(self) -> int:
        with self:
            result = driver.cuMemGetInfo()
        check(result)
        return result[1]

    def release_with(self, owner: object, release: Callable[[Any], Any], handle: Any) -> None:
        """Calls `release(handle)` on this device once `owner` is gone. At exit the driver cleans up."""

        def finish() -> None:
            driver.cuCtxPushCurrent(self._context)
            release(handle)
            driver.cuCtxPopCurrent()

        weakref.finalize(owner, finish).atexit = False


@functools.cache
def open_device(index: int) -> Device:
    return Device(index)


class DeviceMemory:
    def __init__(self, device: Device, size: int) -> None:
        self.address = int(check(driver.cuMemAlloc(size)))
        device.release_with(self, driver.cuMemFree, self.address)


class PinnedMemory:
    def __init__(self, device: Device, size: int) -> None:
        self.address = int(check(driver.cuMemHostAlloc(size, 0)))
        # Tied to the object that views keep alive, so no view outlives the memory.
        owner = (ctypes.c_uint8 * size).from_address(self.address)
        device.release_with(owner, driver.cuMemFreeHost, self.address)
        self.bytes = np.frombuffer(memoryview(owner), np.uint8)


class Arena:
    """One block that is reused, and replaced by a larger one when needed."""

    def __init__(self, device: Device, kind: type[DeviceMemory] | type[PinnedMemory]) -> None:
        self._device, self._kind = device, kind
        self._block: Any = None
        self._size = 0

    def reserve(self, size: int) -> Any:
        """A block of at least this size, and never a null one. Growing loses the contents."""
        if self._block is None or size > self._size:
            self._block = None  # Free first: the old and the new may not fit together.
            step = max(ALIGNMENT, 1 << max(size.bit_length() - 3, 0))  # At most a quarter spare.
            self._size = (size // step + 1) * step
            self._block = self._kind(self._device, self._size)
        return self._block


class Stream:
    """Does not wait for the default stream. The driver calls release the GIL."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._stream = check(driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self.handle = int(self._stream)
        device.release_with(self, driver.cuStreamDestroy, self._stream)

    def upload(self, device_address: int, host_address: int, size: int) -> None:
        check(driver.cuMemcpyHtoDAsync(device_address, host_address, size, self._stream))

    def download(self, host_address: int, device_address: int, size: int) -> None:
        check(driver.cuMemcpyDtoHAsync(host_address, device_address, size, self._stream))

    def wait(self) -> None:
        check(driver.cuStreamSynchronize(self._stream))

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        """Records what `enqueue` puts on this stream, without running it."""
        # Thread-local, so that TensorFlow's threads may go on allocating meanwhile.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        check(driver.cuStreamBeginCapture(self._stream, mode))
        try:
            enqueue()
        finally:
            ended = driver.cuStreamEndCapture(self._stream)
            recording = Graph(self._device, ended[1], driver.cuGraphDestroy) if not ended[0] else None
        check(ended)
        assert recording is not None
        executable = check(driver.cuGraphInstantiate(recording.handle, 0))
        return Graph(self._device, executable, driver.cuGraphExecDestroy)

    def launch(self, graph: Graph) -> None:
        check(driver.cuGraphLaunch(graph.handle, self._stream))


class Graph:
    def __init__(self, device: Device, handle: Any, destroy: Callable[[Any], Any]) -> None:
        self.handle = handle
        device.release_with(self, destroy, handle)
