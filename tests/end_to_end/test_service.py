"""The engine node in production."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf

import tftrt_py
from tests.harness import assert_close
from tests.models import Dense, convert, counting, opened, python, random, save
from tftrt_py._proto.engine_pb2 import Range
from tftrt_py.runtime.pack import FORMAT_VERSION
from tftrt_py.tf import registry
from tftrt_py.tf.python_op import release_deleted_kernels


class Parallel(Dense):
    """Two engines that can run at once, and a third after them."""

    def __init__(self):
        super().__init__()
        specs = [tf.TensorSpec([None, 32], name=name) for name in "ab"]
        self.serve = tf.function(self._both, input_signature=specs)

    def _both(self, a, b):
        left, right = (tf.math.bessel_i0e(self.forward(x)["y"]) for x in (a, b))
        return {"mean": tf.reduce_mean(left, 0) * 2, "sum": left + right}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    source = save(Parallel(), tmp_path_factory.mktemp("service") / "m")
    samples = [{"a": random(2, 32), "b": random(2, 32, seed=1)}]
    target, report = convert(source, samples=samples, merge_segments=False, backend="auto")
    assert len(report.engines) >= 3
    return source, target


def answers(model, a, b):
    return [np.asarray(y) for _, y in sorted(model.serve(a, b).items())]


@pytest.mark.parametrize("sizes", [(1000, 1000), (5, 1), (0, 0), (0, 1)], ids=str)
def test_any_input_that_the_original_takes_gets_its_answer(model, sizes):
    original, converted = map(tftrt_py.load, model)
    a, b = (random(size, 32, seed=size) for size in sizes)
    before = tftrt_py.stats()
    assert_close(answers(converted, a, b), answers(original, a, b))
    after = tftrt_py.stats()
    assert (after["fallback_calls"] > before["fallback_calls"]) == (0 in sizes)
    assert after["builds"] == before["builds"]


def test_an_input_that_the_original_rejects_is_still_an_error(model):
    for path in model:
        loaded = tftrt_py.load(path)
        with pytest.raises(tf.errors.InvalidArgumentError):
            loaded.serve(random(2, 32), random(3, 32))


def test_sample_data_is_not_stored(tmp_path):
    module = tf.Module()
    module.serve = tf.function(lambda x: {"y": x * 3 + 1}, input_signature=[tf.TensorSpec([4], tf.int64, "x")])
    source = save(module, tmp_path / "m")
    sample = np.arange(4) + 123_456_789
    as_varint = Range(min=sample[:1]).SerializeToString()[2:]
    for backend in ("auto", "cpu"):
        target, report = convert(source, samples=[sample], backend=backend, overwrite=True)
        assert report.engines
        for path in filter(Path.is_file, target.rglob("*")):
            assert as_varint not in path.read_bytes()
            assert sample[:1].tobytes() not in path.read_bytes()


CONCURRENT = """
import sys, tensorflow as tf
tf.config.threading.set_inter_op_parallelism_threads(int(sys.argv[3]))
from tests.end_to_end.test_service import check_concurrent_calls
check_concurrent_calls(sys.argv[1:3])
"""


def check_concurrent_calls(paths):
    original, converted = map(tftrt_py.load, paths)
    # A batch of 0 takes the fallback, so both paths run at once.
    inputs = [random(index % 7, 32, seed=index) for index in range(256)]
    want = [answers(original, x, x) for x in inputs]
    wrapped = tf.function(lambda x: converted.serve(x, x), input_signature=[tf.TensorSpec([None, 32])])
    dataset = tf.data.Dataset.from_generator(lambda: inputs, output_signature=tf.TensorSpec([None, 32]))
    before = tftrt_py.stats()["engine_calls"]
    with ThreadPoolExecutor(32) as pool:
        runs = [list(pool.map(f, inputs)) for f in (lambda x: converted.serve(x, x), wrapped)]
    runs.append(list(dataset.map(lambda x: converted.serve(x, x), num_parallel_calls=8)))
    assert tftrt_py.stats()["engine_calls"] - before > 3 * 3 * 200
    for run in runs:
        for got, expected in zip(run, want, strict=True):
            assert_close([got["mean"].numpy(), got["sum"].numpy()], expected)


def test_concurrent_calls_match_a_serial_run(model):
    check_concurrent_calls(model)


def test_concurrent_calls_with_one_inter_op_thread(model):
    python(CONCURRENT, *model, 1)


def resident_megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def test_memory_is_flat_over_many_calls(tmp_path):
    loaded = tftrt_py.load(convert(save(Dense(), tmp_path / "m"))[0])

    @tf.function
    def repeat(x, count):
        for _ in tf.range(count):
            x = tf.ensure_shape(loaded.serve(x)["y"], [1, 32])
        return x

    repeat(random(1, 32), tf.constant(2000))
    before = resident_megabytes()
    with counting(100_000):
        repeat(random(1, 32), tf.constant(100_000))
    assert resident_megabytes() - before < 5


def test_memory_is_flat_over_loading_and_unloading(tmp_path):
    target, _ = convert(save(Dense(1024), tmp_path / "m"))

    def cycle(count):
        for _ in range(count):
            with counting(1):
                tftrt_py.load(target).serve(random(1, 1024))
        return resident_megabytes()

    # The weights are 4 MB, so keeping each cycle's would show as 400.
    assert -cycle(10) + cycle(100) < 60


def test_an_engine_is_freed_with_its_model(tmp_path):
    target, _ = convert(save(Dense(seed=99), tmp_path / "m"))
    before = set(registry._engines)
    with opened(target, "v1") as call, counting(1):
        call(x=random(1, 32))
        [key] = set(registry._engines) - before
    del call
    gc.collect()
    release_deleted_kernels()
    assert key not in registry._engines


def test_the_process_exits_with_calls_in_flight_after_ctrl_c(model):
    code = """
import faulthandler, os, signal, sys, threading, numpy as np, tftrt_py
faulthandler.dump_traceback_later(120, exit=True)  # A hang then fails with every thread's stack.
model, x = tftrt_py.load(sys.argv[1]), np.ones((64, 32), "float32")
def serve():
    while True:
        model.serve(x, x)
model.serve(x, x)
for _ in range(4):
    threading.Thread(target=serve, daemon=True).start()
threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    serve()
except KeyboardInterrupt:
    print("interrupted")
"""
    assert python(code, model[1]) == "interrupted\n"


def damaged_copy(tmp_path, seed, suffix, damage):
    """A model that this process has not seen, since packs are known by content."""
    module = Dense(seed=seed)
    target, _ = convert(save(module, tmp_path / "m"))
    [path] = target.glob(f"assets/*{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    return module, target


@pytest.mark.parametrize("loader", ["v1", "v2"])
@pytest.mark.parametrize(
    "seed, damage",
    [(10, lambda data: b""), (20, lambda data: data[:-40]), (30, lambda data: data[:-80] + bytes(80))],
    ids=["empty", "truncated", "altered"],
)
def test_a_damaged_engine_falls_back_with_a_message(tmp_path, caplog, loader, seed, damage):
    module, target = damaged_copy(tmp_path, seed + (loader == "v1"), ".engine", damage)
    with opened(target, loader) as call, counting(0, 2):
        for _ in range(2):
            assert_close(call(x=random(2, 32)), [module.serve(random(2, 32))["y"].numpy()])
    assert sum("is damaged" in record.getMessage() for record in caplog.records if "Copy" in record.getMessage()) == 1


def test_damaged_weights_are_an_error_and_never_an_answer(tmp_path):
    _, target = damaged_copy(tmp_path, 40, ".weights", lambda data: data[:-80] + bytes(80))
    with pytest.raises(tf.errors.FailedPreconditionError, match="is damaged"):
        tftrt_py.load(target).serve(random(2, 32))


def test_a_newer_format_is_refused_by_name(tmp_path):
    def newer(data):
        return data[:8] + (FORMAT_VERSION + 1).to_bytes(4, "little") + data[12:]

    _, target = damaged_copy(tmp_path, 50, ".engine", newer)
    with pytest.raises(tf.errors.OpError, match=f"format version {FORMAT_VERSION + 1}"):
        tftrt_py.load(target)


def test_a_loaded_model_outlives_its_folder(tmp_path):
    module = Dense(seed=60)
    target, _ = convert(save(module, tmp_path / "m"))
    loaded = tftrt_py.load(target)
    shutil.rmtree(target)
    assert_serves(loaded, module)


def assert_serves(loaded, module):
    with counting(1, 1):
        for x in (random(2, 32), random(0, 32)):
            assert_close([loaded.serve(x)["y"].numpy()], [module.serve(x)["y"].numpy()])


def test_a_function_outlives_its_loaded_model(tmp_path):
    module = Dense(seed=65)
    target, _ = convert(save(module, tmp_path / "m"))
    functions = [tftrt_py.load(target).serve, tftrt_py.load(target).signatures["serving_default"]]
    gc.collect()
    x = tf.constant(random(2, 32))
    with counting(2):
        assert_close([function(x)["y"].numpy() for function in functions], [module.serve(x)["y"].numpy()] * 2)


def test_a_model_loads_through_tensorflow_s_file_systems(tmp_path):
    module = Dense(seed=70)
    assert_serves(tftrt_py.load(convert(save(module, tmp_path / "m"))[0].as_uri()), module)


def test_another_copy_can_be_overwritten(tmp_path):
    module = Dense(seed=80)
    target, _ = convert(save(module, tmp_path / "m"))
    loaded = tftrt_py.load(target)
    tftrt_py.load(shutil.copytree(target, tmp_path / "other"))
    for path in tmp_path.glob("other/assets/*"):
        path.write_bytes(b"")
    assert_serves(loaded, module)


def test_the_files_of_unloaded_models_are_let_go_and_those_of_a_loaded_one_are_found_again(tmp_path):
    module = Dense(seed=90)
    loaded = tftrt_py.load(convert(save(module, tmp_path / "kept"))[0])
    tf.random.set_seed(None)  # It deletes every kernel.
    for seed in range(100, 110):
        target, _ = convert(save(Dense(seed=seed), tmp_path / f"m{seed}"))
        with opened(target, "v2") as call, counting(1):
            call(x=random(1, 32))
        del call
        gc.collect()
    still_open = [file.path for file in psutil.Process().open_files() if str(tmp_path) in file.path]
    assert len(still_open) <= 10
    assert_serves(loaded, module)
