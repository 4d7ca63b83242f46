import keras
import pytest

import tftrt_py
from tftrt_py.tools import demo


@pytest.fixture(autouse=True)
def small_network(monkeypatch):
    """The real one takes half a minute."""

    def network():
        layers = [keras.layers.Conv2D(64, 3), keras.layers.BatchNormalization(), keras.layers.ReLU()]
        return keras.Sequential([keras.Input((64, 64, 32)), *layers, keras.layers.GlobalAveragePooling2D()])

    monkeypatch.setattr(demo, "_resnet50", network)
    monkeypatch.setattr(demo, "_TIMED_SECONDS", 0)


def test_the_demo_names_its_backend_and_can_keep_its_files(tmp_path, capsys):
    result = tftrt_py.demo(tmp_path / "kept", backend="cpu")
    assert result.failure is None
    assert str(result).splitlines()[-1].startswith(("On the CPU engine", "On TensorRT"))
    assert result.to_dict()["conversion"]["work_share"] == 1
    assert sorted(path.name for path in (tmp_path / "kept").iterdir()) == [
        "converted",
        "original",
        "sample.npz",
    ]
    assert capsys.readouterr().out == ""


def test_the_demo_fails_if_no_engine_ran(monkeypatch):
    monkeypatch.setenv("TFTRT_BACKEND", "native")
    result = tftrt_py.demo(backend="cpu", tf32=False)
    assert "fell back" in result.failure
    assert "the speed of stock TensorFlow" not in str(result)
