"""A model past protobuf's 2 GB. It needs 10 GB of disk and of memory, so it runs only with TFTRT_TEST_LARGE=1."""

import os
import sys
import time

import psutil
import pytest

from tests.models import python, size_of

WEIGHT_BYTES = 4 * 8192 * (9 * 8192 + 2560)

MAKE = """
import sys, numpy as np, tensorflow as tf
rng, module = np.random.default_rng(0), tf.Module()
module.kernels = [tf.Variable(rng.standard_normal((8192, n), np.float32) / 90) for n in [8192] * 9 + [2560]]
@tf.function(input_signature=[tf.TensorSpec([None, 8192], name="x")])
def serve(x):
    for kernel in module.kernels:
        x = tf.tanh(x @ kernel)
    return x
module.serve = serve
tf.saved_model.save(module, "model", serve)
x = rng.standard_normal((3, 8192), np.float32)
np.save("sample.npy", x[:1])
np.savez("io.npz", x=x, y=serve(x))
"""
RUN = """
import numpy as np, tftrt_py
io = np.load("io.npz")
np.testing.assert_allclose(tftrt_py.load("fast").serve(io["x"]), io["y"], atol=1e-4)
assert tftrt_py.stats() == {"engine_calls": 1, "fallback_calls": 0, "builds": 0}
"""


def peak_resident_bytes(process):
    peak = 0
    while process.poll() is None:
        try:
            peak = max(peak, sum(part.memory_info().rss for part in (process, *process.children(True))))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    assert process.returncode == 0
    return peak


@pytest.mark.skipif(not os.environ.get("TFTRT_TEST_LARGE"), reason="set TFTRT_TEST_LARGE=1 to run it")
def test_a_model_with_two_and_a_half_gigabytes_of_weights(tmp_path):
    python(MAKE, cwd=tmp_path)
    for arguments in (["-m", "tftrt_py", "convert", "model", "fast", "--samples=sample.npy"], ["-c", RUN]):
        peak = peak_resident_bytes(psutil.Popen([sys.executable, *arguments], cwd=tmp_path))
        print(f"Peak memory is {peak / WEIGHT_BYTES:.1f} times the weights.")
        assert peak < 4 * WEIGHT_BYTES
    assert size_of(tmp_path / "fast") < size_of(tmp_path / "model") + 1.2 * WEIGHT_BYTES
