import pytest

import tftrt_py
from tests.tools.models import WEIGHTS, converted, freeze, layer, pair, save
from tftrt_py.runtime import gpus
from tftrt_py.runtime.pack import Pack

SHAPES = {"x": [[1, 24], [4, 24], [9, 24]]}


@pytest.mark.parametrize("make, name", [(save, "model"), (freeze, "model.pb")])
def test_engines_are_described_without_reading_a_weight_or_a_plan(make, name, tmp_path, monkeypatch):
    model = converted(make(tmp_path / name, layer), shapes=SHAPES, backend="auto")
    read, get = [], Pack.__getitem__
    monkeypatch.setattr(Pack, "__getitem__", lambda pack, digest: read.append(pack) or get(pack, digest))
    [engine] = tftrt_py.inspect(model).to_dict()["engines"]
    assert len(read) == 1  # The ONNX graph.
    assert engine["inputs"] == [{"name": "x", "dtype": "float32", "shape": [None, 24]}]
    assert engine["profiles"] == [[SHAPES["x"]]]
    assert (engine["node_count"], engine["precision"], engine["weight_bytes"]) == (3, "fp32", WEIGHTS.nbytes)
    assert len(engine["plans"]) == bool(gpus.installed_flavour())


@pytest.mark.skipif(gpus.installed_flavour() != "rtx", reason="needs TensorRT-RTX")
def test_a_plan_for_another_card_is_said_to_need_a_build(tmp_path, monkeypatch):
    model = converted(freeze(tmp_path / "model.pb", layer), backend="tensorrt", compute_capability="8.9")
    monkeypatch.setattr(gpus, "visible_gpus", lambda: (gpus.Gpu(0, "RTX 3090", "8.6", 1 << 34, 13000),))
    text = str(tftrt_py.inspect(model))
    assert "built for compute capability 8.9, not the RTX 3090" in text
    assert "runs on TensorRT, after a build at the first call" in text


def test_a_plain_model_is_said_to_have_no_engines():
    assert "has no engines" in str(tftrt_py.inspect(pair()[0]))
