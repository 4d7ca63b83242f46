"""Buffers, streams, graphs and the pool, driven by the stand-in. No TensorRT plan runs here."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.runtime.models import floats
from tftrt_py.errors import Fallback
from tftrt_py.runtime import reasons
from tftrt_py.runtime.engine import Engine

cuda = pytest.importorskip("tftrt_py.runtime.cuda")
from tftrt_py.runtime import gpu, pool  # noqa: E402 - these need cuda-bindings

ANY_ROWS = (1, 2, 1 << 24)


def doubles(engine, rows, seed=0):
    x = floats(rows, 4, seed=seed)
    np.testing.assert_array_equal(engine.run([x])[0], 2 * x)
    assert engine.backend == "tensorrt"


def test_buffers_grow_and_shrink_across_the_staging_limits(trt):
    engine = Engine(*trt.engine(dynamic=ANY_ROWS))
    for seed, rows in enumerate([1, 3, 16384, 16385, 5, 600_001, 70_000, 1]):
        for repeat in range(4):
            doubles(engine, rows, seed + repeat)


def test_strided_input_and_earlier_results_stay_intact(trt):
    engine = Engine(*trt.engine(dynamic=ANY_ROWS))
    xs = [floats(4, rows, seed=seed).T for seed, rows in enumerate([3, 3, 3, 3, 90_000, 90_000])]
    for x, (y,) in zip(xs, [engine.run([x]) for x in xs], strict=True):
        np.testing.assert_array_equal(y, 2 * x)


def test_large_output_is_written_into_the_callers_buffer(trt):
    engine = Engine(*trt.engine(dynamic=ANY_ROWS))
    doubles(engine, 2)
    x = floats(100_000, 4)
    buffer = np.empty_like(x)
    assert engine.run([x], lambda index, shape: buffer.reshape(shape))[0].base is buffer
    np.testing.assert_array_equal(buffer, 2 * x)


def test_repeated_shapes_replay_graphs_even_in_alternation(trt):
    engine = Engine(*trt.engine())
    for rows in (2, 5):
        for seed in range(3):
            doubles(engine, rows, seed)
    executed = trt.events["execute"]
    for seed in range(10):
        doubles(engine, (2, 5)[seed % 2], seed)
    assert trt.events["execute"] == executed


def test_more_shapes_than_lanes(trt):
    engine = Engine(*trt.engine())
    for call in range(64):
        doubles(engine, call // 4 % 8 + 1, call)
    assert trt.events["context"] == pool.MAX_LANES


@pytest.mark.parametrize("why", ["switched off", "the plan waits for the GPU"])
def test_runs_without_a_graph(trt, monkeypatch, why):
    monkeypatch.setenv("TFTRT_CUDA_GRAPHS", "0" if why == "switched off" else "1")
    engine = Engine(*trt.engine(waits=why != "switched off"))
    for seed in range(8):
        doubles(engine, 2, seed)
    assert trt.events["execute"] == (8 if why == "switched off" else 9)


def test_shape_input_values_select_the_binding(trt):
    engine, x = Engine(*trt.engine("reshape")), floats(3, 4)
    for shape in [(2, 6)] * 4 + [(6, 2), (12, 1), (2, 6)]:
        np.testing.assert_array_equal(engine.run([x, np.array(shape)])[0], 2 * x.reshape(shape))
    with pytest.raises(Fallback, match=reasons.BACKEND_FAILED):
        engine.run([x, np.array([5, 5])])
    assert engine.run([x, np.array([2, 6])])[0].shape == (2, 6)
    assert (engine.backend, trt.events["build"]) == ("tensorrt", 0)


def test_output_shape_that_depends_on_data(trt):
    engine, x = Engine(*trt.engine("head", dynamic=ANY_ROWS)), floats(5000, 4)
    for rows in (3, 0, 5000, 1, 1, 1, 1, 7):
        np.testing.assert_array_equal(engine.run([x, np.array([rows])])[0], 2 * x[:rows])
    assert engine.backend == "tensorrt"


@pytest.mark.parametrize("contexts", [1, 100])
def test_32_threads_with_mixed_shapes(trt, contexts):
    trt.context_limit = contexts
    engine = Engine(*trt.engine(dynamic=ANY_ROWS))
    doubles(engine, 1)
    with ThreadPoolExecutor(32) as threads:
        list(threads.map(lambda call: doubles(engine, (1, 1, 1, 7, 20_000)[call % 5], call), range(400)))
    assert trt.events["load"] == 1
    assert trt.events["context"] <= min(contexts, pool.MAX_LANES)


def test_callers_overlap(trt):
    engine = Engine(*trt.engine())
    doubles(engine, 1)
    barrier = threading.Barrier(3, timeout=20)
    trt.during_execute = barrier.wait
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda rows: doubles(engine, rows), (2, 3, 4)))


def test_shape_too_large_for_the_gpu_falls_back_and_others_still_run(trt, caplog):
    engine = Engine(*trt.engine(dynamic=ANY_ROWS, scratch_a_row=trt.gpu.memory_bytes // 1000))
    doubles(engine, 1)
    for _ in range(3):
        with pytest.raises(Fallback, match=reasons.OUT_OF_MEMORY):
            engine.run([floats(2000, 4)])
    doubles(engine, 2)
    assert trt.events["context"] == 2
    assert caplog.text.count("TF_FORCE_GPU_ALLOW_GROWTH") == 1


def test_recovers_after_another_library_held_the_memory(trt, monkeypatch):
    monkeypatch.setattr(gpu, "RETRY_SECONDS", 0)
    engine, device = Engine(*trt.engine(scratch_a_row=64 << 20)), cuda.open_device(trt.gpu.index)
    with device:
        held = cuda.DeviceMemory(device, device.free_bytes() - (48 << 20))
    with pytest.raises(Fallback, match=reasons.OUT_OF_MEMORY):
        engine.run([floats(2, 4)])
    del held
    doubles(engine, 2)
    assert trt.events["build"] == 0


@pytest.mark.parametrize("closed", [True, False])
def test_unloading_returns_all_gpu_memory(trt, closed):
    stored, device = trt.engine(scratch_a_row=8 << 20), cuda.open_device(trt.gpu.index)
    free = []
    for _ in range(10):
        engine = Engine(*stored)
        for seed in range(4):
            doubles(engine, 2, seed)
        if closed:
            engine.close()
        else:
            del engine
        free.append(device.free_bytes())
    with device:
        probe = cuda.DeviceMemory(device, 8 << 20)
    assert free[-1] >= free[1] > device.free_bytes()
    del probe


@pytest.mark.parametrize("flavour", ["classic", "rtx"])
def test_dropped_engine_frees_tensorrts_objects_in_order_on_their_device(trt, flavour):
    trt.flavour = flavour
    held = [Engine(*trt.engine())]
    doubles(held[0], 2)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(held.clear).result()
    assert trt.released == [("context", True), ("engine", True), ("runtime", True)]


def test_profile_that_cannot_be_shared_is_served_by_one_context(trt):
    trt.shares_profiles = False
    engine = Engine(*trt.engine())
    for call in range(12):
        doubles(engine, call // 4 + 1, call)
    assert trt.events["profile 0"] == 1


def test_unknown_scratch_size_gets_the_largest(trt):
    doubles(Engine(*trt.engine(unknown_scratch=True)), 2)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        ("Error Code 2: OutOfMemory (Requested size was 8 bytes.)", reasons.OUT_OF_MEMORY),
        ("Error Code 1: Myelin (CUDA error 2 loading a module.)", reasons.OUT_OF_MEMORY),
        ("Error Code 1: Myelin (CUDA error 209 loading a module.)", reasons.BACKEND_FAILED),
    ],
)
def test_failed_execution_is_explained(trt, caplog, error, reason):
    with pytest.raises(Fallback, match=reason):
        Engine(*trt.engine(error=error)).run([floats(2, 4)])
    assert error in caplog.text


def test_copy_of_a_strided_input_outlives_its_upload(trt):
    engine, litter = Engine(*trt.engine(dynamic=ANY_ROWS)), []
    trt.during_execute = lambda: litter.append(np.ones((20_000, 4), np.float32))
    for seed in range(2):
        x = floats(4, 20_000, seed=seed).T
        np.testing.assert_array_equal(engine.run([x])[0], 2 * x)


@pytest.mark.gpu
@pytest.mark.parametrize("trt", ["gpu"], indirect=True)
def test_leaves_the_threads_cuda_context_as_it_was(trt):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(doubles, Engine(*trt.engine()), 2).result()
        assert int(cuda.check(thread.submit(cuda.driver.cuCtxGetCurrent).result())) == 0
