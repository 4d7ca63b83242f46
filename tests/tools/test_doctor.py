import tensorflow as tf

import tftrt_py
from tftrt_py.runtime import gpus


def checks(diagnosis):
    return {check.name: check for check in diagnosis.checks}


def test_this_machine_builds_and_runs_a_test_engine():
    diagnosis = tftrt_py.doctor()
    assert diagnosis.failure is None
    assert tf.__version__ in diagnosis.versions.values()
    assert diagnosis.builds_with == gpus.installed_flavour()
    assert "gave the right answer" in checks(diagnosis)["running"].detail


def test_a_data_centre_card_gets_the_command_for_classic_tensorrt(monkeypatch):
    monkeypatch.setattr(gpus, "visible_gpus", lambda: (gpus.Gpu(0, "NVIDIA H100", "9.0", 80 << 30, 13000),))
    monkeypatch.setattr(gpus, "_classic_works", lambda: False)
    diagnosis = tftrt_py.doctor()
    running = checks(diagnosis)["running"]
    assert (running.status, running.fix) == ("problem", gpus.INSTALL_CLASSIC)
    assert diagnosis.runs_on != "tensorrt"
    assert diagnosis.to_dict()["gpus"][0]["name"] == "NVIDIA H100"


def test_what_is_broken_is_reported_and_the_rest_is_still_tried(monkeypatch):
    def broken():
        raise ImportError("libtensorflow_cc.so.2: cannot open shared object file")

    monkeypatch.setattr(tftrt_py, "register", broken)
    monkeypatch.setenv("TFTRT_CUDA_GRAPHS", "maybe")
    diagnosis = tftrt_py.doctor()
    assert "libtensorflow_cc" in str(diagnosis)
    assert "TFTRT_CUDA_GRAPHS is 'maybe'" in checks(diagnosis)["settings"].detail
    assert "TensorFlow" in diagnosis.failure
    assert checks(diagnosis)["building"].status != "problem"
