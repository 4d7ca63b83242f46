import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tftrt_py
from tests.harness import assert_close
from tests.models import (
    Dense,
    assert_same_answers,
    assert_same_graph_answers,
    counting,
    graph_def_of,
    random,
    run_graph_def,
    save,
    save_v1,
    v1,
)
from tftrt_py import trt_convert as trt

X = random(3, 32)
CALL = [("serving_default", {"x": X})]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(Dense(), tmp_path_factory.mktemp("compat") / "m")


@pytest.mark.parametrize("precision, tolerance", [("FP32", 1e-6), ("FP16", 1e-2), ("INT8", 5e-2)])
def test_the_example_script(tmp_path, monkeypatch, capsys, precision, tolerance):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), precision])
    with counting(1):
        runpy.run_path(str(Path(__file__).parents[2] / "examples/convert_saved_model.py"))
    printed = capsys.readouterr().out
    assert f"nodes, {precision.lower()}" in printed
    assert float(printed.split("Largest difference: ")[1].split()[0]) < tolerance


def test_convert_returns_a_function_of_positions_or_names(tmp_path):
    module = tf.Module()
    specs = [tf.TensorSpec([None, 32], name=name) for name in "ab"]
    module.serve = tf.function(lambda a, b: {"y": tf.tanh(a * 2 - b)}, input_signature=specs)
    function = trt.TrtGraphConverterV2(save(module, tmp_path / "m")).convert()
    want = [module.serve(X, X + 1)["y"].numpy()]
    with counting(2):
        assert_close([function(X, X + 1)["y"].numpy()], want)
        assert_close([function(b=tf.constant(X + 1), a=X)["y"].numpy()], want)
    assert list(function.structured_outputs) == ["y"]


@pytest.mark.parametrize(
    "strategy, wrap, batches",
    [
        ("Range", lambda x: (x,), [[2, 2, 8]]),
        ("Optimal", lambda x: [tf.constant(x)], [[2, 2, 2], [8, 8, 8]]),
        ("Range+Optimal", lambda x: {"x": x}, [[2, 2, 2], [8, 8, 8], [2, 2, 8]]),
        ("ImplicitBatchModeCompatible", lambda x: x, [[1, 2, 32]]),
    ],
)
def test_build_follows_the_profile_strategy(source, tmp_path, strategy, wrap, batches):
    converter = trt.TrtGraphConverterV2(source, use_dynamic_shape=True, dynamic_shape_profile_strategy=strategy)
    converter.convert()
    converter.build(lambda: (wrap(random(size, 32)) for size in (2, 8)))
    [engine] = converter.report.engines
    assert [[shape[0] for shape in profile["x"]] for profile in engine.profiles] == batches
    converter.save(tmp_path)
    assert_same_answers(source, tmp_path, CALL)


def test_save_replaces_only_an_earlier_model(source, tmp_path):
    converter = trt.TrtGraphConverterV2(
        source, conversion_params=trt.DEFAULT_TRT_CONVERSION_PARAMS._replace(minimum_segment_size=2)
    )
    with pytest.raises(RuntimeError, match="before save"):
        converter.save(tmp_path / "out")
    converter.convert()
    converter.save(tmp_path / "out")
    converter.save(tmp_path / "out", save_gpu_specific_engines=False)
    assert converter.report.engines[0].tensorrt_plan_bytes == 0
    for target in (tmp_path, source):
        with pytest.raises(ValueError, match=r"holds more than|overlaps"):
            converter.save(target)


def test_environment_variables(source, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_TRT_OP_DENYLIST", "Tanh, Conv2D")
    monkeypatch.setenv("TF_TRT_MAX_ALLOWED_ENGINES", "1")
    monkeypatch.setenv("TF_TRT_SHOW_DETAILED_REPORT", str(tmp_path / "report.csv"))
    converter = trt.TrtGraphConverterV2(source, minimum_segment_size=1)
    converter.convert()
    assert [engine.nodes for engine in converter.report.engines] == [["MatMul", "add"]]
    assert "Tanh;exclude_ops names its op;Tanh" in (tmp_path / "report.csv").read_text()
    lines = []
    converter.summary(line_length=60, print_fn=lines.append)
    assert "  MatMul, add" in lines
    assert max(map(len, lines)) <= 60


def test_int8_says_what_it_needs(source):
    with pytest.raises(ValueError, match="calibration_input_fn"):
        trt.TrtGraphConverterV2(source, precision_mode=trt.TrtPrecisionMode.INT8).convert()


def network(kernel=lambda: random(32, 32) / 6):
    x = v1.placeholder(tf.float32, [None, 32], "x")
    return x, tf.identity(tf.tanh(tf.matmul(x, kernel()) + 1), "y")


def test_create_inference_graph():
    graph_def = graph_def_of(network)
    assert_same_graph_answers(graph_def, trt.create_inference_graph(graph_def, ["y"], 4), ["y:0"], {"x:0": X})


@pytest.mark.parametrize(
    "source_of_data",
    [{"feed_dict_fn": lambda: {"x:0": X}}, {"input_map_fn": lambda: {"x:0": tf.constant(X)}}],
)
def test_calibrate(source_of_data):
    graph_def = graph_def_of(network)
    converter = trt.TrtGraphConverter(
        input_graph_def=graph_def, nodes_denylist=["y"], max_batch_size=4, precision_mode="INT8"
    )
    converter.convert()
    converted = converter.calibrate(["y:0"], 2, **source_of_data)
    [engine] = converter.report.engines
    assert (engine.precision, engine.profiles[0]["x"][2]) == ("int8", [4, 32])
    with counting(1):
        got = run_graph_def(converted, ["y:0"], {"x:0": X})
    np.testing.assert_allclose(got, run_graph_def(graph_def, ["y:0"], {"x:0": X}), atol=0.1)


def test_a_tensorflow_1_saved_model(tmp_path):
    def build():
        x, y = network(lambda: v1.get_variable("kernel", [32, 32]))
        return {"serving_default": ({"x": x}, {"y": y})}

    source = save_v1(tmp_path / "m", build)
    frozen = trt.create_inference_graph(
        None, None, input_saved_model_dir=source, output_saved_model_dir=tmp_path / "out"
    )
    assert_same_answers(source, tmp_path / "out", CALL)
    with counting(1):
        got = run_graph_def(frozen, ["y:0"], {"x:0": X})
    assert_close(got, [tftrt_py.load(source).signatures["serving_default"](tf.constant(X))["y"].numpy()])
