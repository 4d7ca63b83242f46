import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import tensorflow as tf

from tests.harness import Case, Input
from tests.models import random
from tests.precision.derived import Derived, l2_error, op_types
from tests.runtime.models import model_of, stored
from tftrt_py.precision import DEFAULT_TOLERANCES
from tftrt_py.precision.half_choice import HALF_TYPES, choose_half

W, V, KERNEL = random(32, 32) / 6, random(32, 32, seed=1) / 6, random(3, 3, 4, 4) / 6
TABLE = random(200, 32)


def layer_norm(x, axis=-1):
    mean = tf.reduce_mean(x, axis, keepdims=True)
    variance = tf.reduce_mean(tf.square(x - mean), axis, keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-12)


def attention(x, mask):
    scores = tf.matmul(x @ W, x @ V, transpose_b=True) / 6 + (1 - tf.cast(mask, tf.float32)) * -1e9
    return tf.nn.softmax(scores) @ x @ W


def convolutions(x):
    y = tf.nn.relu(tf.nn.conv2d(x, KERNEL, 1, "SAME"))
    z = tf.image.resize(tf.nn.max_pool2d(y, 2, 2, "VALID"), (8, 8))
    return y, tf.reduce_mean(tf.nn.conv2d(y + z, KERNEL, 1, "SAME"), (1, 2))


def loop(x):
    outer = x @ V
    return tf.while_loop(lambda i, y: i < tf.shape(x)[0], lambda i, y: (i + 1, tf.tanh(y @ W + outer) @ V), (0, x))[1]


def branch(x):
    return tf.cond(tf.reduce_sum(x * x) > 0, lambda: x @ W, lambda: tf.nn.relu(x @ V)) @ V


IMAGES = Input((2, 8, 8, 4), dynamic_axes=(0,))
NEAR_300 = Input((4, 32), low=299, high=301)
# Its second row is masked throughout, where an infinite mask would give NaN.
MASK = Input((2, 1, 5), "int32", data=[[[1, 1, 1, 0, 0]], [[0] * 5]])
CASES = [
    Case("norm_near_300", lambda x: layer_norm(x) @ W, NEAR_300),
    Case("norm_between_layers", lambda x: layer_norm(x @ W + 300) @ V, [4, 32]),
    Case("unfused_norm", lambda x: layer_norm(x @ W + 300, axis=0) @ V, [16, 32]),
    Case("wide_variance", lambda x: layer_norm(x @ (W * 300), axis=0) @ V, [16, 32]),
    Case("masked_attention", attention, Input((2, 5, 32), low=-1, high=1), MASK),
    Case("wide_sum", lambda x: tf.reduce_sum(tf.abs(x @ W) * 100, 0, keepdims=True) / 4096 @ V, [4096, 32]),
    Case("tiny_epsilon", lambda x: (y := tf.nn.relu(x @ W) * (x @ V * 0)) / (y + 1e-10) + x @ V, [4, 32]),
    Case("huge_factor", lambda x: (tf.tanh(x @ V) @ W * 1e6) @ V, [4, 32]),
    Case("tiny_factor", lambda x: (tf.tanh(x @ V) @ W * 1e-9) @ V, [4, 32]),
    Case("huge_weights", lambda x: (x @ W) @ (V * 1e7), [4, 32]),
    Case("embedding", lambda ids: tf.gather(TABLE, ids) @ W, Input((3, 4), "int32", 0, 200)),
    Case("convolutions", convolutions, IMAGES),
    Case("upsampling", lambda x: tf.nn.conv2d_transpose(convolutions(x)[0], KERNEL, [2, 16, 16, 4], 2), IMAGES),
    Case("loop", loop, [3, 32]),
    Case("branch", branch, [3, 32]),
]


@pytest.mark.parametrize("precision", HALF_TYPES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_is_right_without_samples_and_builds(case, precision):
    derived, feeds = Derived(*case.record(dynamic=True), precision), case.feeds()
    for got, want in zip(derived.run("simulation", feeds), case.run_tensorflow(feeds), strict=True):
        assert 1e-5 < l2_error(got, want) < DEFAULT_TOLERANCES[precision]
    model, original = derived.model("tensorrt"), derived.model("cpu")
    assert HALF_TYPES[precision] in {value.dtype for value in model.graph.initializers.values()}
    for side in ("inputs", "outputs"):
        described = [[(x.name, x.dtype) for x in getattr(m.graph, side)] for m in (model, original)]
        assert described[0] == described[1]
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    derived.build()


CHAIN = "chain (float[N, 32] x) => (float[N, 32] y) { a = MatMul(x, w) b = Add(a, c) y = MatMul(b, v) }"


def chain(precision, **recipe):
    """No tensor in it has a stated type."""
    return Derived(*stored(model_of(CHAIN, w=W, v=V, c=V[0])), precision, **recipe)


@pytest.mark.parametrize("precision, dtype", [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_the_simulation_rounds_weights_and_every_result(precision, dtype):
    def low(array):
        return array.astype(dtype).astype(np.float32)

    x = random(16, 32, seed=2)
    want = low(low(low(low(x) @ low(W)) + low(V[0])) @ low(V))
    assert np.mean(chain(precision).run("simulation", [x])[0] == want) > 0.97  # Sums may differ in order.


def test_the_simulation_overflows_where_the_type_does():
    x = np.sign(W[:, :1].T) * 6e4
    assert not np.isfinite(chain("fp16").run("simulation", [x])[0]).any()
    assert np.isfinite(chain("bf16").run("simulation", [x])[0]).all()


def test_the_cpu_engine_stays_in_fp32():
    assert op_types(chain("fp16").model("cpu")) == ["MatMul", "Add", "MatMul"]


def test_casts_are_only_at_the_edges():
    assert op_types(chain("fp16").model("tensorrt")) == ["Cast", "MatMul", "Add", "MatMul", "Cast"]


def test_a_kept_layer_takes_the_light_ops_after_it_along():
    graph = chain("fp16").model("cpu").graph
    assert [node.name for node in choose_half(graph, ir.DataType.FLOAT16, {"scope/a"}).slots] == ["scope/y"]
