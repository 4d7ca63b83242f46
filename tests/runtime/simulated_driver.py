"""The CUDA driver calls that the runtime makes, on host memory, for machines with no GPU.

Work waits in its stream until a synchronization, so a missing wait shows as a wrong result.
"""

import ctypes
import itertools
import threading

import numpy as np
from cuda.bindings import driver

from tftrt_py.runtime.buffers import aligned_empty

OK = driver.CUresult.CUDA_SUCCESS


class SimulatedDriver:
    CUresult = driver.CUresult
    CUstream_flags = driver.CUstream_flags
    CUstreamCaptureMode = driver.CUstreamCaptureMode

    def __init__(self, capacity=256 << 20):
        self._capacity = capacity
        self._device, self._pinned, self._streams, self._captures = {}, {}, {}, {}
        self._handles = itertools.count(1)
        self._thread = threading.local()

    def enqueue(self, stream, work):
        assert self._thread.depth, "no context is current"
        self._captures.get(stream, self._streams[stream]).append(work)
        return (OK,)

    def cuDeviceGet(self, index):
        return OK, index

    cuDevicePrimaryCtxRetain = cuDeviceGet

    def cuCtxPushCurrent(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1
        return (OK,)

    def cuCtxPopCurrent(self):
        self._thread.depth -= 1

    def cuCtxGetCurrent(self):
        return OK, getattr(self._thread, "depth", 0)

    def cuMemGetInfo(self):
        return OK, self._capacity - sum(map(len, list(self._device.values()))), self._capacity

    def cuMemAlloc(self, size):
        if size > self.cuMemGetInfo()[1]:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        return self._allocate(self._device, size)

    def cuMemHostAlloc(self, size, flags):
        return self._allocate(self._pinned, size)

    def _allocate(self, blocks, size):
        block = aligned_empty(size, 256)
        blocks[block.ctypes.data] = block
        return OK, block.ctypes.data

    def cuMemFree(self, address):
        del self._device[address]

    def cuMemFreeHost(self, address):
        del self._pinned[address]

    def cuStreamCreate(self, flags):
        handle = next(self._handles)
        self._streams[handle] = []
        return OK, handle

    def cuStreamDestroy(self, stream):
        assert not self._streams.pop(stream)

    def cuStreamSynchronize(self, stream):
        if stream in self._captures:
            self._captures[stream].append(None)
            return (driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,)
        while self._streams[stream]:
            self._streams[stream].pop(0)()
        return (OK,)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        """Reads even pageable memory late: the driver does not promise to copy it before it returns."""
        return self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync

    def cuStreamBeginCapture(self, stream, mode):
        self._captures[stream] = []
        return (OK,)

    def cuStreamEndCapture(self, stream):
        work = self._captures.pop(stream)
        return (driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None) if None in work else (OK, work)

    def cuGraphInstantiate(self, graph, flags):
        return OK, list(graph)

    def cuGraphLaunch(self, graph, stream):
        for work in graph:
            self.enqueue(stream, work)
        return (OK,)

    def cuGraphDestroy(self, graph):
        graph.clear()

    cuGraphExecDestroy = cuGraphDestroy

    def scale(self, stream, source, target, factor, count):
        def view(address):
            return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))

        self.enqueue(stream, lambda: np.multiply(view(source), np.float32(factor), out=view(target)))
