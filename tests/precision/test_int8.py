import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf

from tests.harness import Case, Input
from tests.models import random
from tests.precision.derived import Derived, l2_error, op_types
from tests.runtime.models import model_of, stored
from tftrt_py._proto.engine_pb2 import TensorRange
from tftrt_py.conversion.precision.calibration import Extremes
from tftrt_py.precision.floats import float_values
from tftrt_py.precision.grids import quantize_weights

KERNEL, W = random(3, 3, 8, 8) / 8, random(8, 8) / 3
BIAS = random(8, seed=1)
IMAGES = Input((2, 8, 8, 8), dynamic_axes=(0,))


def conv(x, kernel=KERNEL):
    return tf.nn.conv2d(x, kernel, 1, "SAME") + BIAS


def residual(x):
    x = tf.nn.max_pool2d(tf.nn.relu(conv(x)), 2, 2, "VALID")
    x = tf.nn.relu(conv(tf.nn.relu6(conv(x))) + x)
    return tf.reduce_mean(conv(x), (1, 2)) @ W


def gated(x):
    x = tf.nn.silu(conv(x))
    return tf.nn.depthwise_conv2d(x, KERNEL[..., :1], [1, 2, 2, 1], "SAME")


def calibrated(case, **recipe):
    record, blobs = case.record(dynamic=True)
    model = Derived(record, blobs).model("cpu")
    extremes = Extremes(model, record.has_validity_flag, {value.name for value in float_values(model.graph)})
    extremes.run(case.feeds())
    return Derived(record, blobs, "int8", ranges=extremes.ranges.values(), **recipe)


RESIDUAL = Case("residual", residual, IMAGES)
CASES = [
    RESIDUAL,
    Case("gated", gated, IMAGES),
    Case("two_outputs", lambda x: (y := tf.nn.relu(conv(x)), conv(y)), IMAGES),
    Case("shape_is_read", lambda x: tf.reshape(y := conv(x), [tf.shape(y)[0], -1, 8]) @ W, IMAGES),
    Case("padded", lambda x: conv(tf.pad(conv(x), [[0, 0], [1, 1], [2, 0], [0, 0]], "REFLECT")), IMAGES),
    Case("transposed", lambda x: tf.nn.conv2d_transpose(conv(x), KERNEL, [2, 16, 16, 8], 2), IMAGES),
    Case("uneven_channels", lambda x: conv(x, KERNEL * np.float32([1, 0, 1e-12, 1, 1, 1, 1, 1])), IMAGES),
    Case("one_dimension", lambda x: tf.nn.conv1d(x, KERNEL[0], 1, "SAME"), Input((2, 9, 8), dynamic_axes=(0,))),
    Case("product_of_a_product", lambda x: x @ W @ W.T, [3, 5, 8]),
    Case("shared_weights", lambda x: tf.tanh(x @ W) @ W, [3, 5, 8]),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_both_placements_are_near_tensorflow_and_tensorrt_builds(case):
    derived, feeds = calibrated(case), case.feeds()
    for backend in ("cpu", "simulation"):
        for got, want in zip(derived.run(backend, feeds), case.run_tensorflow(feeds), strict=True):
            assert 1e-4 < l2_error(got, want) < 0.03
    derived.build()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_scaling_rows_is_near_tensorflow(case):
    derived, feeds = calibrated(case, cpu_scales_rows=True), case.feeds()
    for got, want in zip(derived.run("cpu", feeds), case.run_tensorflow(feeds), strict=True):
        assert 1e-4 < l2_error(got, want) < 0.03


@pytest.mark.parametrize("width", [7, 24, 96])
def test_each_row_is_right_at_any_size_and_whatever_its_neighbours(width):
    matrix = random(width, 16)
    derived = calibrated(Case("dense", lambda x: x @ matrix, [2, 5, width]), cpu_scales_rows=True)
    x = random(1, 4, width) * np.float32([[0], [1e-6], [1], [1e6]])
    [y] = derived.run("cpu", [x])
    assert not y[0, 0].any() and all(1e-4 < l2_error(y[0, n], x[0, n] @ matrix) < 0.03 for n in (1, 2, 3))
    np.testing.assert_array_equal(derived.run("cpu", [x[:, 2:3]])[0], y[:, 2:3])


def test_a_layer_can_stay_in_fp32_on_one_backend():
    record, blobs = RESIDUAL.record(dynamic=True)
    layers = [node.name for node in Derived(record, blobs).model("cpu").graph if node.op_type in ("Conv", "MatMul")]
    for field, plain, low in (("cpu_fp32_nodes", "cpu", "tensorrt"), ("tensorrt_fp32_nodes", "tensorrt", "cpu")):
        derived = calibrated(RESIDUAL, **{field: layers})
        assert "QuantizeLinear" in set(op_types(derived.model(low))) - set(op_types(derived.model(plain)))


def test_the_cpu_stays_in_integers_from_the_first_layer_to_the_last():
    ops = op_types(calibrated(RESIDUAL).model("cpu"))
    assert (ops.count("QuantizeLinear"), ops.count("QLinearConv"), ops.count("QLinearAdd")) == (1, 4, 1)
    assert not {"DequantizeLinear", "Relu", "Clip"} & set(ops)


def test_tensorrt_gets_symmetric_pairs_before_layers_and_skips():
    graph = calibrated(RESIDUAL).model("tensorrt").graph
    pairs = [node for node in graph if node.op_type == "DequantizeLinear"]
    readers = [reader.op_type for node in pairs for reader in node.outputs[0].consumers()]
    assert sorted(readers) == ["Add", *["Conv"] * 8, *["MatMul"] * 2]
    zeros = [node.inputs[2].const_value for node in pairs]
    assert all(zero.dtype == ir.DataType.INT8 and not zero.numpy().any() for zero in zeros)
    assert {node.inputs[1].shape.numpy() for node in pairs if node.inputs[0].is_initializer()} == {(8,)}


def test_the_simulation_is_the_graph_that_tensorrt_gets():
    derived, feeds = calibrated(RESIDUAL), RESIDUAL.feeds()
    assert l2_error(derived.run("simulation", feeds)[0], derived.run("tensorrt", feeds)[0]) < 1e-3


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
def test_kept_layers_and_those_with_no_range_stay_as_they_are(backend):
    record, blobs = RESIDUAL.record(dynamic=True)
    plain = Derived(record, blobs).model(backend)
    layers = [node.name for node in plain.graph if node.op_type in ("Conv", "MatMul")]
    assert op_types(calibrated(RESIDUAL, fp32_nodes=layers).model(backend)) == op_types(plain)
    assert op_types(Derived(record, blobs, "int8").model(backend)) == op_types(plain)


def test_an_activation_still_clamps_inside_a_wider_range():
    text = "one (float[1, 1, 4] x) => (float[1, 1, 4] y) { a = Conv(x, w) y = Relu(a) }"
    ranges = [TensorRange(name=name, low=-2, high=2) for name in "xy"]
    derived = Derived(*stored(model_of(text, w=np.ones((1, 1, 1), np.float32))), "int8", ranges=ranges)
    assert "QLinearConv" in op_types(derived.model("cpu"))
    [y] = derived.run("cpu", [np.float32([[[-2, -1, 1, 2]]])])
    np.testing.assert_allclose(y.ravel(), [0, 0, 1, 2], atol=0.02)


def test_the_largest_products_do_not_saturate():
    text = "one (float[1, 64] x) => (float[1, 8] y) { y = MatMul(x, w) }"
    record = stored(model_of(text, w=np.ones((64, 8), np.float32)))
    derived = Derived(*record, "int8", ranges=[TensorRange(name="x", high=1)])
    np.testing.assert_allclose(derived.run("cpu", [np.ones((1, 64), np.float32)])[0], 64, rtol=1e-5)


@pytest.mark.parametrize("step", [0.01, np.linspace(0.01, 0.03, 8)], ids=["per_tensor", "per_channel"])
def test_trained_weights_keep_their_grid(step):
    weights = (np.random.default_rng(0).integers(-100, 100, (64, 8)) * step).astype(np.float32)
    [layer] = model_of("one (float[1, 64] x) => (float[1, 8] y) { y = MatMul(x, w) }", w=weights).graph
    steps, scales = quantize_weights(layer, trained=True)
    np.testing.assert_allclose(steps * scales, weights, atol=1e-6)
