"""Where one call's tensors lie on the GPU, and their copies to and from the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tftrt_py.runtime import cuda

Shape = tuple[int, ...]

# Smaller tensors share one pinned buffer and cross in one copy. Larger ones cross from where they are.
STAGED_BYTES = 256 << 10


class Transfer:
    """The tensors that cross in one direction. Its memory is reused from one layout to the next."""

    def __init__(self, device: cuda.Device, stream: cuda.Stream) -> None:
        self._stream = stream
        self._on_device = cuda.Arena(device, cuda.DeviceMemory)
        self._on_host = cuda.Arena(device, cuda.PinnedMemory)
        self._staged: list[tuple[int, np.ndarray]] = []
        self._direct: list[tuple[int, int, Shape, np.dtype]] = []
        self._device_address = self._host_address = self._staged_bytes = 0

    def lay_out(self, tensors: Mapping[int, tuple[Shape, np.dtype]]) -> dict[int, int]:
        """Gives each tensor, even an empty one, its own aligned device address."""
        self._staged, self._direct = [], []
        sizes = {index: math.prod(shape) * dtype.itemsize for index, (shape, dtype) in tensors.items()}
        offsets, end, self._staged_bytes = {}, 0, 0
        for index in sorted(sizes, key=sizes.__getitem__):
            offsets[index] = end
            if sizes[index] <= STAGED_BYTES:
                self._staged_bytes = end + sizes[index]
            end += max(-(-sizes[index] // cuda.ALIGNMENT), 1) * cuda.ALIGNMENT
        self._device_address = self._on_device.reserve(end).address
        pinned = self._on_host.reserve(self._staged_bytes)
        self._host_address = pinned.address
        for index, offset in offsets.items():
            shape, dtype = tensors[index]
            if sizes[index] <= STAGED_BYTES:
                view = pinned.bytes[offset : offset + sizes[index]].view(dtype).reshape(shape)
                self._staged.append((index, view))
            else:
                self._direct.append((index, self._device_address + offset, shape, dtype))
        return {index: self._device_address + offset for index, offset in offsets.items()}

    def fill(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Stages the small inputs and sends the large ones. Keep the result until the stream is done."""
        sent = []
        for index, view in self._staged:
            view[...] = arrays[index]
        for index, address, _, dtype in self._direct:
            array = np.ascontiguousarray(arrays[index], dtype)
            self._stream.upload(address, array.ctypes.data, array.nbytes)
            sent.append(array)
        return sent

    def upload_staged(self) -> None:
        if self._staged_bytes:
            self._stream.upload(self._device_address, self._host_address, self._staged_bytes)

    def download_staged(self) -> None:
        if self._staged_bytes:
            self._stream.download(self._host_address, self._device_address, self._staged_bytes)

    def drain(self, outputs: list, make: Callable[[int, Shape, np.dtype], np.ndarray]) -> None:
        """Waits for the stream, and puts each tensor at its index in `outputs`."""
        for index, address, shape, dtype in self._direct:
            array = outputs[index] = make(index, shape, dtype)
            self._stream.download(array.ctypes.data, address, array.nbytes)
        self._stream.wait()
        for index, view in self._staged:
            outputs[index] = view.copy()
