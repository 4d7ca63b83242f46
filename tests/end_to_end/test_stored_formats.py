"""Models that a release converted keep opening. To add those of a new format version: python -m THIS_MODULE."""

import numpy as np
import pytest
import tensorflow as tf

import tftrt_py
from tests.harness import assert_close
from tests.models import TESTDATA, counting, opened, run_graph_def
from tftrt_py.runtime.pack import FORMAT_VERSION
from tftrt_py.tf.files import read_graph_def

FOLDERS = [TESTDATA / f"format_{version}" for version in range(1, FORMAT_VERSION + 1)]
X, Y = (np.load(TESTDATA / "legacy/io.npz")[key] for key in "xy")


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("backend, counts", [("cpu", (1, 0)), ("native", (0, 1))])
def test_a_stored_model_runs(folder, backend, counts, monkeypatch):
    monkeypatch.setenv("TFTRT_BACKEND", backend)
    monkeypatch.setattr("tftrt_py.tf.registry._engines", {})  # An engine reads the variable once.
    for loader in ("v1", "v2"):
        with opened(folder / "saved_model", loader) as call, counting(*counts):
            assert_close(call(x=X), [Y])
    with counting(*counts):
        assert_close(run_graph_def(read_graph_def(folder / "frozen.pb"), ["y:0"], {"x:0": X}), [Y])


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_precision_recipe_runs_and_the_model_restores(folder, tmp_path):
    with opened(folder / "saved_model_int8", "v2") as call, counting(1):
        [got] = call(x=X)
    assert 1e-6 < np.abs(got - Y).max() < 0.1
    tftrt_py.restore(folder / "saved_model_int8", tmp_path / "plain")
    [restored] = tf.saved_model.load(tmp_path / "plain").signatures["serving_default"](x=tf.constant(X)).values()
    assert_close([restored.numpy()], [Y])


if __name__ == "__main__":
    options = {"samples": [X], "minimum_segment_size": 1, "backend": "cpu"}
    original, target = TESTDATA / "legacy/original", FOLDERS[-1]
    tftrt_py.convert(original, target / "saved_model", **options)
    tftrt_py.convert(original, target / "saved_model_int8", precision="int8", tolerance=0.2, **options)
    tftrt_py.convert(original.with_suffix(".pb"), target / "frozen.pb", **options)
