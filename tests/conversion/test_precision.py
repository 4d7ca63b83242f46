"""Whole conversions in reduced precision. TensorRT's numbers are simulated here, and its plans only built."""

import json
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import tftrt_py
from tests.models import Dense, convert, counting, graph_def_of, opened, random, run_graph_def, save, v1
from tests.precision.derived import Derived, l2_error, op_types
from tftrt_py.api import converting
from tftrt_py.conversion import building
from tftrt_py.conversion.precision.calibration import Extremes, Histograms
from tftrt_py.errors import BuildError, InvalidOption
from tftrt_py.options import CALIBRATIONS, Options
from tftrt_py.runtime.build import installed_flavour

needs_tensorrt = pytest.mark.skipif(not installed_flavour(), reason="TensorRT is not installed")
WIDTH = 64
SAMPLES = [{"x": random(8, WIDTH, seed=seed)} for seed in range(10)]


def dense(x, seed, scale=1):
    """Its kernel is orthogonal, so it neither grows nor shrinks an error."""
    return tf.matmul(x, np.linalg.qr(random(WIDTH, WIDTH, seed=seed))[0] * np.float32(scale), name=f"dense_{seed}")


def graph_of(function, shape=(None, WIDTH)):
    return graph_def_of(lambda: tf.identity(function(v1.placeholder(tf.float32, shape, "x")), "y"))


class Converted(Derived):
    """A converted GraphDef, with its first engine at hand."""

    def __init__(self, original, precision, samples=SAMPLES, **options):
        options = Options.of(**{"minimum_segment_size": 1, "backend": "cpu"} | options, precision=precision)
        with converting(original, options, samples) as conversion:
            rewritten = conversion.convert()
            self.graph_def = conversion.model.to_graph_def(rewritten)
        super().__init__(rewritten.records[0], rewritten.blobs)
        self.original, self.report, self.records = original, conversion.report, rewritten.records
        self.summary = self.report.precision
        self.raised = [layer.node for layer in self.summary.raised]

    def error(self, backend, x):
        [want] = run_graph_def(self.original, ["y:0"], {"x:0": x})
        if backend == "simulation":
            return l2_error(self.run(backend, [x])[0], want)
        with counting():
            return l2_error(run_graph_def(self.graph_def, ["y:0"], {"x:0": x})[0], want)


def plain(x):
    return dense(tf.nn.relu(dense(x, 0)), 1)


def fragile(x):
    """One layer of five gets a small signal on a large offset."""
    x = dense(dense(x, 0), 1)
    offset = np.full((1, WIDTH), 500, np.float32)
    x = dense(x + offset, 2) - offset @ np.linalg.qr(random(WIDTH, WIDTH, seed=2))[0]
    return dense(dense(tf.sin(x), 3), 4)


ALL_SAMPLES = np.concatenate([sample["x"] for sample in SAMPLES])


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8"])
def test_the_guard_raises_just_the_layer_at_fault(precision):
    tolerance = 0.05 if precision == "int8" else None
    converted = Converted(graph_of(fragile), precision, tolerance=tolerance)
    summary = converted.summary
    assert (converted.raised, summary.layers, summary.within_tolerance) == (["dense_2"], 4, True)
    assert [e.backend for e in summary.errors] == ["cpu"] * (precision == "int8") + ["simulation"]
    for entry in summary.errors:
        assert entry.after <= summary.tolerance < entry.before
        assert entry.after == pytest.approx(converted.error(entry.backend, ALL_SAMPLES), rel=0.02)
    assert "dense_2" in str(converted.report) and "simulation of TensorRT" in str(converted.report)
    assert json.loads(json.dumps(converted.report.to_dict()))["precision"]["raised"][0]["node"] == "dense_2"


def test_a_wide_tolerance_raises_nothing_and_an_impossible_one_everything():
    assert not Converted(graph_of(fragile), "fp16", tolerance=10).raised
    strict = Converted(graph_of(lambda x: tf.math.erfc(fragile(x))), "int8", tolerance=0)
    assert len(strict.raised) == 5 and strict.report.engines[0].precision == "fp32"
    assert strict.summary.within_tolerance is False and "Even in fp32" in str(strict.report)


def test_the_guard_sees_through_several_engines_and_judges_labels():
    def labels(x):
        return tf.argmax(dense(tf.math.digamma(tf.abs(fragile(x)) + 1), 5), 1)

    converted = Converted(graph_of(labels), "fp16", exclude_ops="Digamma", tolerance=0.02)
    assert len(converted.records) == 2 and converted.raised == ["dense_2"]
    assert converted.summary.errors[0].before > 0.1


@pytest.mark.parametrize("scale, words", [(1e5, "reach"), (1e-7, "stay below")])
def test_samples_show_what_is_out_of_range(scale, words):
    def model(x):
        return dense(tf.math.l2_normalize(dense(x, 0), 1, epsilon=1e-30), 1)

    # The last sample is not among those that are checked.
    sizes = [scale] * 17 if scale < 1 else [1] * 16 + [scale]
    converted = Converted(graph_of(model), "fp16", [{"x": SAMPLES[0]["x"] * size} for size in sizes])
    assert converted.raised == ["dense_0"] and words in converted.summary.raised[0].reason
    assert converted.error("simulation", SAMPLES[0]["x"] * scale) < 2e-3


def conv_net(x):
    x = tf.nn.bias_add(tf.nn.conv2d(x, random(3, 3, 4, 4), 1, "SAME", name="conv"), random(4), name="bias")
    return tf.matmul(tf.reduce_mean(tf.nn.relu(x), (1, 2)), random(4, 4), name="head")


@pytest.mark.parametrize("names, layers", [("head", 1), ("Conv2D", 1), ("bias", 1), ("h*,conv", 0), ("LRN", 2)])
def test_keep_fp32_takes_nodes_globs_and_op_types(names, layers):
    converted = Converted(graph_of(conv_net, (1, 6, 6, 4)), "fp16", None, keep_fp32=names)
    assert converted.summary.layers == layers
    assert converted.summary.within_tolerance is None and "not measured" in str(converted.report)


def test_keep_fp32_refuses_an_unknown_name():
    with pytest.raises(InvalidOption, match=r"keep_fp32.*'dense0'.*dense_0"):
        tftrt_py.plan(graph_of(plain), precision="fp16", keep_fp32="dense0")


def test_int8_without_ranges_fails_at_once_but_not_in_a_dry_run():
    said = []
    with (
        pytest.raises(InvalidOption, match="Pass --samples"),
        converting(graph_of(plain), Options.of(precision="int8"), progress=said.append) as conversion,
    ):
        conversion.convert()
    assert said == ["Reading the model"]
    assert tftrt_py.plan(graph_of(plain), precision="int8", minimum_segment_size=1).engines


@pytest.mark.parametrize("calibration", CALIBRATIONS)
def test_each_calibration_holds_on_other_inputs(calibration):
    converted = Converted(graph_of(plain), "int8", iter(SAMPLES), calibration=calibration, tolerance=0.2)
    assert (converted.summary.calibration, converted.summary.layers) == (calibration, 2)
    assert 1e-3 < converted.error("cpu", random(32, WIDTH, seed=99)) < 0.1
    assert converted.record.precision.ByteSize() < 400


def test_uneven_channels_are_evened_out():
    sizes = np.float32([200] * 2 + [1] * (WIDTH - 2))
    graph_def = graph_of(lambda x: tf.matmul(tf.sin(x) * sizes, random(WIDTH, WIDTH) / sizes[:, None]))
    converted = Converted(graph_def, "int8", tolerance=10)
    assert max(converted.error(backend, random(32, WIDTH, seed=99)) for backend in ("cpu", "simulation")) < 0.03
    converted.build()


def test_the_cpu_engine_stays_right_at_lengths_that_no_sample_had():
    def model(x):
        return dense(tf.cumsum(x, 1), 0)  # Later positions are larger.

    samples = [{"x": random(8, 4, WIDTH, seed=seed)} for seed in range(4)]
    converted = Converted(graph_of(model, (None, None, WIDTH)), "int8", samples)
    assert not converted.raised and 1e-3 < converted.error("cpu", random(1, 400, WIDTH)) < 0.025


def test_a_layer_is_raised_only_on_the_backend_that_needs_it():
    x = random(64, WIDTH)
    x[0] *= 1000  # With one scale for all rows, the others vanish.
    converted = Converted(graph_of(lambda x: tf.math.l2_normalize(dense(x, 0), 1)), "int8", [{"x": x}])
    assert [(layer.node, layer.only_on) for layer in converted.summary.raised] == [("dense_0", "tensorrt")]
    assert 1e-3 < converted.error("cpu", x) < 0.025 and converted.error("simulation", x) < 1e-5
    assert "Raised to fp32: 0, and 1 more in TensorRT" in str(converted.report)


def test_the_cpu_engine_leaves_in_fp32_what_would_be_slower_in_int8():
    def model(x):
        x = tf.nn.conv2d(x, random(1, 1, 16, 64) / 4, 1, "SAME", name="light")
        x = tf.nn.conv2d(tf.tanh(x), random(3, 3, 64, 64) / 24, 1, "SAME", name="heavy")
        return tf.reduce_max(x, 1)

    x = random(1, 48, 48, 16)
    converted = Converted(graph_of(model, (None, 48, 48, 16)), "int8", [{"x": x}], tolerance=0.1)
    assert [(layer.node, layer.only_on) for layer in converted.summary.raised] == [("light", "cpu")]
    assert op_types(converted.model("cpu")).count("QLinearConv") == 1 and 1e-3 < converted.error("cpu", x) < 0.1
    assert op_types(converted.model("tensorrt")).count("QuantizeLinear") == 2


def test_calibration_memory_is_flat():
    converted = Converted(graph_of(plain), "fp16", None)
    name, x = converted.record.inputs[0].name, random(256, WIDTH)
    extremes = Extremes(converted.model("cpu"), False, {name})
    extremes.run([x])
    histograms = Histograms(converted.model("cpu"), False, extremes.ranges)
    tracemalloc.start()
    for _ in range(100):
        extremes.run([x]), histograms.run([x])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < x.nbytes and extremes.ranges[name].high == x.max()


FAKE_QUANT = {
    "args": lambda x, r: tf.quantization.fake_quant_with_min_max_args(x, -r, r, narrow_range=True),
    "vars": lambda x, r: tf.quantization.fake_quant_with_min_max_vars(x, -r / 2, r),
    "qdq": lambda x, r: tf.quantization.quantize_and_dequantize_v2(x, -r, r, range_given=True, narrow_range=True),
}


@pytest.mark.parametrize("kind", FAKE_QUANT)
def test_a_model_trained_with_fake_quant_needs_no_samples(kind):
    def model(x):
        quantized = FAKE_QUANT[kind]
        kernel = FAKE_QUANT["args"](random(3, 3, 4, 4) / 6, 0.7)
        x = tf.nn.relu(tf.nn.conv2d(quantized(x, 4.0), kernel, 1, "SAME"))
        x = tf.nn.max_pool2d(quantized(x, 5.0), 2, 2, "VALID")
        return tf.reshape(x, [-1, 36]) @ FAKE_QUANT["args"](random(36, 8) / 6, 0.7)

    converted, x = Converted(graph_of(model, (None, 6, 6, 4)), "int8", None), random(8, 6, 6, 4)
    assert (converted.summary.calibration, converted.summary.layers) == ("fake-quant", 2)
    ops = op_types(converted.model("cpu"))
    assert {"QLinearConv", "MatMulIntegerToFloat"} <= set(ops) and not {"Floor", "Round"} & set(ops)
    assert converted.error("cpu", x) < 1e-3
    # TensorRT has only symmetric grids.
    assert converted.error("simulation", x) < (0.03 if kind == "vars" else 1e-3)
    converted.build()


def test_an_engine_that_no_sample_reaches_stays_in_fp32():
    def model(x):
        stays = tf.math.digamma(tf.reduce_sum(x * x) + 9) > 0
        return tf.cond(stays, lambda: plain(x), lambda: dense(tf.tanh(x), 7))

    converted = Converted(graph_of(model), "int8", exclude_ops="Digamma,StatelessIf", tolerance=0.1)
    assert converted.summary.layers == 2 and ["dense_7" in name for name in converted.raised] == [True]
    assert "no sample reached it" in str(converted.report)


def test_a_keras_export_runs_in_int8_under_both_loaders(tmp_path):
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([WIDTH], name="x"), keras.layers.Dense(WIDTH, "relu"), keras.layers.Dense(8)])
    model.export(str(tmp_path / "model"), verbose=False)
    path, report = convert(tmp_path / "model", samples=SAMPLES, precision="int8", tolerance=0.1)
    assert {engine.precision for engine in report.engines} == {"int8"}
    for loader in ("v1", "v2"):
        with opened(path, loader) as call, counting(1):
            assert 1e-3 < l2_error(call(x=ALL_SAMPLES)[0], np.asarray(model(ALL_SAMPLES))) < 0.1


@needs_tensorrt
def test_plans_shrink(tmp_path):
    source = save(Dense(1024), tmp_path / "model")
    options = {"samples": [{"x": random(2, 1024)}], "backend": "tensorrt", "overwrite": True}
    sizes = {
        precision: convert(source, precision=precision, **options)[1].engines[0].tensorrt_plan_bytes
        for precision in ("fp32", "fp16", "bf16", "int8")
    }
    assert 0 < sizes["int8"] < min(sizes["fp16"], sizes["bf16"])
    assert max(sizes["fp16"], sizes["bf16"]) < 0.6 * sizes["fp32"]


@needs_tensorrt
def test_an_engine_that_does_not_build_in_the_low_type_is_built_in_fp32(monkeypatch):
    def build_plan(record, blobs, real=building.build_plan):
        if record.precision.precision != "fp32":
            raise BuildError("this card has no bf16")
        return real(record, blobs)

    monkeypatch.setattr(building, "build_plan", build_plan)
    converted = Converted(graph_of(plain), "bf16", backend="tensorrt")
    [engine] = converted.report.engines
    assert engine.precision == "fp32" and engine.tensorrt_plan_bytes
    assert "this card has no bf16" in str(converted.report)
