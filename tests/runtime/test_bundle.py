import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from tests.runtime.models import SCALE, WEIGHT, dense, dense_answer, floats, model_of, stored
from tftrt_py.errors import InvalidOption
from tftrt_py.runtime.__main__ import main
from tftrt_py.runtime.bundle import read_bundle, write_bundle
from tftrt_py.runtime.graphs import load_graph
from tftrt_py.runtime.pack import BlobSet, DamagedPack, digest_of


def test_bundle_holds_standard_onnx_and_the_plan(tmp_path):
    record, blobs = dense()
    record.name = "../odd name"
    record.plans.add(digest=digest_of(b"plan"))
    write_bundle(tmp_path / "b", [record], BlobSet(blobs, {digest_of(b"plan"): b"plan"}))
    (entry,) = json.loads((tmp_path / "b/manifest.json").read_text())["engines"]
    assert (entry["name"], entry["onnx"], entry["inputs"][0]["shape"]) == (
        record.name,
        "0-_odd_name/model.onnx",
        [-1, 32],
    )
    assert (tmp_path / "b" / entry["plans"][0]["file"]).read_bytes() == b"plan"
    session, x = onnxruntime.InferenceSession(tmp_path / "b" / entry["onnx"]), floats(3, 32)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], dense_answer(x), atol=1e-4)
    ((read, read_blobs),) = read_bundle(tmp_path / "b")
    assert (read, read_blobs[digest_of(b"plan")]) == (record, b"plan")


def test_bundle_is_whole_or_absent(tmp_path):
    record, blobs = dense()
    with pytest.raises(DamagedPack):
        write_bundle(tmp_path / "b", [record], {record.onnx_digest: blobs[record.onnx_digest]})
    assert not list(tmp_path.iterdir())
    write_bundle(tmp_path / "b", [record], blobs)
    with pytest.raises(InvalidOption, match="already exists"):
        write_bundle(tmp_path / "b", [record], blobs)


def test_seeded_bundle_is_tiny_and_keeps_the_statistics(tmp_path):
    variance, order = 1 + np.abs(floats(500, 200)), np.arange(200)[::-1]
    text = "g (float[N, 500] x) => (float[N, 200] y) { p = MatMul(x, v) y = Gather<axis = 1>(p, o) }"
    record, blobs = stored(model_of(text, v=variance, o=order))
    small, small_blobs = dense()
    write_bundle(tmp_path / "b", [record, small], BlobSet(blobs, small_blobs), weights=False)
    assert sum(path.stat().st_size for path in (tmp_path / "b").iterdir()) < 2000
    first, second = (load_graph(*engine).graph.initializers for engine in read_bundle(tmp_path / "b"))
    drawn = first["v"].const_value.numpy()
    assert drawn.shape == variance.shape and drawn.min() >= 1
    np.testing.assert_allclose([drawn.mean(), drawn.std()], [variance.mean(), variance.std()], rtol=0.1)
    np.testing.assert_array_equal(first["o"].const_value.numpy(), order)
    (kernel,) = (value.const_value.numpy() for value in second.values())
    assert not np.allclose(kernel, WEIGHT.T * SCALE, atol=0.1)
    assert [r for r, _ in read_bundle(tmp_path / "b")] == [r for r, _ in read_bundle(tmp_path / "b")]


def test_command_runs_without_tensorflow_and_says_what_ran(tmp_path, monkeypatch):
    record, blobs = dense()
    write_bundle(tmp_path / "b", [record], blobs, weights=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = "import runpy, sys; sys.modules['tensorflow'] = None\n"
    code += "runpy.run_module('tftrt_py.runtime', run_name='__main__')"
    command = [sys.executable, "-c", code, tmp_path / "b", "--seconds=0", "--batch=5"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "the CPU engine, so no TensorRT plan is executed" in lines[0]
    (result,) = json.loads(lines[-1])["engines"]
    assert (result["status"], result["backend"], result["shapes"]) == ("ok", "cpu", [[5, 32]])


@pytest.mark.parametrize("factor, status, code", [(2, "ok", 0), (0, "fallback", 1)])
def test_command_does_not_pass_a_fallback_as_a_match(trt, tmp_path, factor, status, code):
    record, blobs = trt.engine(factor=factor)
    write_bundle(tmp_path / "b", [record], blobs)
    assert main([str(tmp_path / "b"), "--seconds=0", f"--json={tmp_path / 'r'}"]) == code
    assert json.loads((tmp_path / "r").read_text())["counts"] == {status: 1}


def test_command_names_a_folder_that_is_no_bundle(tmp_path, capsys):
    assert main([str(tmp_path)]) == 2
    assert "tftrt export" in capsys.readouterr().err
