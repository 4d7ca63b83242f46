"""Host-to-host time of `Engine.run` on a GPU, beside the same copies and launches made by hand.

Both sides launch the stand-in's kernels, so this says nothing about TensorRT's speed.
Run it with: python -m tests.runtime.overhead
"""

import os
import statistics
import tempfile
import time

import numpy as np
import pytest

from tests.runtime import stand_in
from tests.runtime.models import floats
from tftrt_py.runtime import cuda, gpus
from tftrt_py.runtime.engine import Engine

# Bytes each way: a token, a sequence, and 1, 8 and 32 images of 224 x 224 x 3.
SIZES = (64, 65_536, 602_112, 8 * 602_112, 32 * 602_112)


def bare_call(device, scale, x, y):
    """Copies from and to ordinary memory, as a caller with NumPy arrays must."""
    stream = cuda.Stream(device)
    source, scratch, target = (cuda.DeviceMemory(device, x.nbytes) for _ in range(3))
    host_x, host_y = x.ctypes.data, y.ctypes.data

    def call():
        stream.upload(source.address, host_x, x.nbytes)
        scale(stream.handle, source.address, scratch.address, 2, x.size)
        scale(stream.handle, scratch.address, target.address, 1, x.size)
        stream.download(host_y, target.address, x.nbytes)
        stream.wait()

    return call


def median_microseconds(calls, rounds=10, seconds=0.03):
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline:
                call()
                taken.append(time.perf_counter() - start)
    return [statistics.median(taken) * 1e6 for taken in times]


def engine_call(trt, x, y, graphs):
    os.environ["TFTRT_CUDA_GRAPHS"] = graphs
    engine = Engine(*trt.engine(dynamic=(1, 1, len(x))))

    def call():
        (result,) = engine.run([x], lambda index, shape: y)
        if result is not y:
            y[...] = result

    for _ in range(5):
        y[...] = 0
        call()
        assert engine.backend == "tensorrt" and np.array_equal(y, 2 * x)
    return call


def main():
    gpu = gpus.chosen_gpu()
    device = cuda.open_device(gpu.index)
    print(f"{gpu.name}, microseconds a call\n{'bytes':>10} {'bare':>8} {'no graph':>8} {'graph':>8}")
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as cache, device:
        patch.setenv("TFTRT_CACHE_DIR", cache)
        trt = stand_in.install(patch, gpu, stand_in.real_kernel(device))
        for size in SIZES:
            x, y = floats(size // 16, 4), floats(size // 16, 4)
            calls = [bare_call(device, trt.scale, x, y), *(engine_call(trt, x, y, on) for on in "01")]
            print(f"{size:>10}", *(f"{taken:>8.1f}" for taken in median_microseconds(calls)), flush=True)


if __name__ == "__main__":
    main()
