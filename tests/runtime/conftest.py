import gc

import pytest

from tftrt_py.runtime import gpus, reasons


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    for variable in ("BACKEND", "GPU", "BUILD_AT_RUNTIME", "CUDA_GRAPHS"):
        monkeypatch.delenv(f"TFTRT_{variable}", raising=False)
    monkeypatch.setenv("TFTRT_CACHE_DIR", str(tmp_path / "cache"))
    reasons.note_backend.cache_clear()


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(gpus, "visible_gpus", tuple)


@pytest.fixture
def real_gpu():
    return gpus.chosen_gpu() or pytest.skip("there is no NVIDIA GPU")


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def trt(request, monkeypatch):
    """The stand-in for TensorRT, over a simulated driver and over the real one."""
    pytest.importorskip("cuda.bindings.driver")
    from tests.runtime import simulated_driver, stand_in
    from tftrt_py.runtime import cuda

    if request.param == "gpu":
        gpu = request.getfixturevalue("real_gpu")
        scale = stand_in.real_kernel(cuda.open_device(gpu.index))
    else:
        monkeypatch.setattr(cuda, "driver", simulated_driver.SimulatedDriver())
        gpu, scale = gpus.Gpu(0, "Simulated GPU", "8.9", 256 << 20, 13000), cuda.driver.scale
    cuda.open_device.cache_clear()
    gc.freeze()  # Keeps the collection below quick, however much earlier tests left.
    yield stand_in.install(monkeypatch, gpu, scale)
    gc.collect()  # While the driver that made the buffers is still in place.
    gc.unfreeze()
    cuda.open_device.cache_clear()
