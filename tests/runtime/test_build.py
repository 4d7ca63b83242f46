"""Real TensorRT builds. No plan is executed."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.models import WEIGHT, dense, model_of, stored
from tftrt_py._proto.engine_pb2 import Range
from tftrt_py.errors import BuildError, InvalidOption
from tftrt_py.runtime import build, trt_log
from tftrt_py.runtime.pack import Pack, digest_of, write_pack
from tftrt_py.runtime.profiles import profiles_to_build

pytestmark = pytest.mark.skipif(build.installed_flavour() != "rtx", reason="needs TensorRT-RTX as the builder")


def test_one_silent_child_builds_from_memory_and_from_files(tmp_path, capfd):
    record, blobs = dense()
    record.build.compute_capabilities[:] = ["8.6", "8.9"]
    plan, data = build.build_plan(record, blobs)
    child = build._child
    assert (plan.digest, plan.size, plan.flavour) == (digest_of(data), len(data), "rtx")
    assert (plan.compute_capabilities, plan.profiles) == (["8.6", "8.9"], record.profiles)
    with open(tmp_path / "pack", "wb") as file:
        write_pack(file, [record], blobs.items())
    pack = Pack.open(tmp_path / "pack")
    assert digest_of(WEIGHT) in build._write_request(tmp_path, record, pack)["spans"]
    assert build.build_plan(record, pack)[0].size == plan.size
    assert build._child is child
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "text, words, nodes",
    [
        ("(float[N] x) => (float[N] y) { a = Abs(x) y = Softmax(a) }", "at least 2 dimensions", ("scope/y",)),
        (
            "(float[5000] x) => (float[K] y) <int64[1] k = {4000}> { y, i = TopK(x, k) }",
            "3840",
            ("scope/y",),
        ),
        ("(double[N] x) => (double[N] y) { y = Abs(x) }", "needs float64", ()),
        ("(float[N] x) => (float[N] x) { y = Abs(x) }", "made the tensors", ()),
    ],
)
def test_refusal_is_in_tensorrts_words(text, words, nodes):
    with pytest.raises(BuildError, match=words) as error:
        build.build_plan(*stored(model_of(f"g {text}")))
    assert error.value.onnx_nodes == nodes
    assert "driver" not in str(error.value)


def test_only_shape_inputs_are_bound_to_their_values():
    text = """g (int64[N] x, int64[2] shape, int64[1] k) => (int64[A, B] y) {
        z = Add(x, k)
        y = Reshape(z, shape)
    }"""
    record, blobs = stored(model_of(text))
    with pytest.raises(BuildError, match="'shape' set a shape"):
        build.build_plan(record, blobs)
    record.profiles[0].inputs[1].values.CopyFrom(Range(min=[1, 1], opt=[1, 2], max=[2, 4]))
    record.profiles[0].inputs[2].values.CopyFrom(Range(min=[1], opt=[1], max=[1]))
    (profile,) = build.build_plan(record, blobs)[0].profiles
    assert [ranges.HasField("values") for ranges in profile.inputs] == [False, True, False]


def test_crash_is_a_build_error_and_the_next_build_works(monkeypatch):
    write_request = build._write_request

    def crash_first(*arguments):
        os.kill(build._child.process.pid, signal.SIGKILL)
        return write_request(*arguments)

    with monkeypatch.context() as patch, pytest.raises(BuildError, match="crashed"):
        patch.setattr(build, "_write_request", crash_first)
        build.build_plan(*dense())
    assert build.build_plan(*dense())[0].size


def test_builder_ends_with_a_parent_that_is_killed():
    code = """from tftrt_py.runtime import build
import os
build.warm_builder()
print(build._child.process.pid, flush=True)
os.kill(os.getpid(), 9)"""
    child = int(subprocess.run([sys.executable, "-c", code], capture_output=True).stdout)

    def is_running():
        try:
            return ") Z " not in Path(f"/proc/{child}/stat").read_text()
        except OSError:
            return False

    deadline = time.monotonic() + 60
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running()


def test_compute_capabilities():
    assert build.parse_compute_capabilities([8.9, "89", " sm_120", "SM86"]) == ("8.6", "8.9", "12.0")
    with pytest.raises(InvalidOption, match=r"9\.0, only for .* classic TensorRT"):
        build.parse_compute_capabilities(["90"])
    with pytest.raises(InvalidOption, match="not a compute capability"):
        build.parse_compute_capabilities(["ampere"])


def test_runtime_hands_on_tensorrts_errors_and_prints_none(capfd):
    runtime = trt_log.create_runtime(pytest.importorskip("tensorrt_rtx"))
    assert runtime.deserialize_cuda_engine(memoryview(bytes(100))) is None
    assert "Serialization" in trt_log.take_errors()
    assert "Serialization" not in "".join(capfd.readouterr())


def test_run_time_profile_has_values_for_a_matrix_that_sets_a_shape():
    text = """pad (float[N, 4] x, int64[2, 2] n) => (float[A, B] y) <int64[1] flat = {-1}> {
        pads = Reshape(n, flat)
        y = Pad(x, pads)
    }"""
    record, blobs = stored(model_of(text))
    (profile,) = profiles_to_build(record, [np.ones((2, 4), np.float32), np.array([[1, 0], [2, 3]])])
    record.profiles[0].CopyFrom(profile)
    assert build.build_plan(record, blobs)[0].profiles[0].inputs[1].values.max == [1, 0, 2, 3]
