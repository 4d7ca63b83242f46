import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.harness import Case, Input, check_hands_back, given
from tests.lowering.optimize.support import check_becomes, conv, randomized, weights
from tftrt_py.graph.types import Constant
from tftrt_py.lowering.builder import source_of

IMAGE = [2, 9, 7, 3]
BATCHES = Input(IMAGE, dynamic_axes=(0,))
PADS = [[0, 0], [1, 2], [0, 1], [0, 0]]
BATCH_NORM = randomized(keras.layers.BatchNormalization(), [1, 1, 1, 4])


def deconv(x):
    return tf.nn.conv2d_transpose(x, weights(2, 2, 4, 3), [2, 18, 14, 4], 2)


def heads(x):
    return (tf.einsum("abc,cde->abde", x, weights(4, 2, 3)) + weights(2, 3)) * 0.5


def twice(x):
    y = conv(x)
    return y * weights(4), y


def causal(x):
    for _ in range(2):
        x = tf.nn.conv1d(tf.pad(x, [[0, 0], [2, 0], [0, 0]]), weights(3, 4, 4), 1, "VALID")
        x = x * tf.sigmoid(x)
    return x


FOLDS = [
    (Case("causal", causal, Input((2, 9, 4), dynamic_axes=(0,))), {"Pad": 1, "Squeeze": 1}),
    (Case("batch_norm", lambda x: BATCH_NORM(conv(x) + weights(4)), IMAGE), {"Mul": 0, "Add": 0}),
    (Case("transposed", lambda x: BATCH_NORM(deconv(x)), IMAGE), {"Mul": 0, "Sub": 0}),
    (
        Case("dense", lambda x: (x @ weights(3, 4) - weights(4)) / weights(4) + 1, [2, 3]),
        {"Add": 1, "Div": 0},
    ),
    (Case("heads", heads, [2, 5, 4]), {"Add": 1, "Mul": 0, "Reshape": 1}),
    (Case("pad", lambda x: conv(tf.pad(x, PADS), strides=2, padding="VALID"), IMAGE), {"Pad": 0}),
    (
        Case("pool", lambda x: tf.nn.max_pool2d(tf.pad(tf.nn.relu(x), PADS), 3, 2, "VALID"), BATCHES),
        {"Pad": 0},
    ),
    (
        Case("no_convolution", lambda x: conv(BATCH_NORM(tf.nn.relu(conv(x)))), IMAGE),
        {"BatchNormalization": 1},
    ),
]
STAYS = [
    (Case("by_position", lambda x: conv(x) * weights(7, 1), IMAGE), {"Mul": 1}),
    (Case("infinite", lambda x: conv(x) * [1, np.inf, 2, 3], IMAGE), {"Mul": 1}),
    (Case("read_twice", twice, IMAGE), {"Mul": 1, "Conv": 1}),
    (Case("pad_of_ones", lambda x: conv(tf.pad(x, PADS, constant_values=1)), IMAGE), {"Pad": 1}),
    (
        Case("pool_of_negatives", lambda x: tf.nn.max_pool2d(tf.pad(conv(x) - 9, PADS), 3, 2, "VALID"), IMAGE),
        {"Pad": 1},
    ),
]


@pytest.mark.parametrize("case, counts", FOLDS + STAYS, ids=lambda x: x.name if isinstance(x, Case) else "")
def test_folds_only_what_it_may(case, counts):
    check_becomes(case, **counts)


def dilated(x):
    return tf.nn.depthwise_conv2d(x, weights(3, 3, 3, 1), [1] * 4, "SAME", dilations=[2, 3]) * weights(3)


def test_space_to_batch_becomes_a_dilated_convolution():
    check_becomes(Case("2d", dilated, IMAGE), ("static",), Reshape=0, Pad=0, Slice=0, Mul=0, Transpose=2)
    check_becomes(Case("2d", dilated, IMAGE), ("dynamic",), Transpose=2)
    line = Case("1d", lambda x: tf.nn.convolution(x, weights(3, 2, 4), padding="SAME", dilations=4), [2, 9, 2])
    check_becomes(line, ("static",), Transpose=2)


def test_a_dilated_convolution_hands_back_partial_blocks():
    def function(x):
        nothing = [[0, 0], [0, 0]]
        return tf.batch_to_space(conv(tf.space_to_batch(x, [2, 2], nothing), padding="VALID"), [2, 2], nothing)

    check_hands_back(Case("odd", function, IMAGE), dynamic=True)


def test_large_weights_are_stored_as_they_are_and_never_read(monkeypatch):
    kernel = weights(3, 3, 32, 4)
    case = Case("large", lambda x: BATCH_NORM(tf.nn.conv2d(x, kernel, 1, "SAME", name="layer")), [1, 4, 4, 32])
    graph, read = case.graph(), Constant.array

    def guarded(constant):
        assert constant.shape != (3, 3, 32, 4)
        return read.__get__(constant)

    with monkeypatch.context() as patch:
        patch.setattr(case, "graph", lambda dynamic: graph)
        patch.setattr(Constant, "array", property(guarded))
        model = case.lower()
    assert kernel.numpy().tobytes() in [v.const_value.tobytes() for v in model.graph.initializers.values()]
    assert [source_of(node.name) for node in model.graph if node.op_type == "Conv"] == ["layer"]
    assert len({node.name for node in model.graph}) == len(model.graph)


def test_tensordot_is_one_matmul():
    case = Case("tensordot", lambda x: tf.tensordot(x, weights(4, 5), 1), [2, 3, 4])
    check_becomes(case, MatMul=1, Reshape=0, Shape=0, Transpose=0)


def test_repeats_and_round_trips_go():
    def function(x, mask):
        same = tf.cast(tf.cast(mask, tf.int64), tf.int32)
        return tf.exp(x) + tf.exp(tf.reshape(tf.reshape(x, [-1]), tf.shape(x))), same + 1

    check_becomes(Case("repeats", function, [2, 3, 4], Input((3,), "int32")), Exp=1, Reshape=0, Cast=0)


def test_a_cast_that_rounds_stays():
    case = Case("rounds", lambda x: tf.cast(tf.cast(x, tf.int32), tf.float32), [2, 3])
    check_becomes(case, ("static",), Cast=2)


def test_a_reshape_that_may_fail_stays():
    case = Case("misfit", lambda x: tf.reshape(tf.reshape(x, [-1, 4]), [-1]), [3, 2])
    check_hands_back(case, dynamic=True)


def test_checks_survive():
    def function(x, ids):
        return tf.gather(x, ids) + tf.gather(x, ids) + tf.gather(x, ids + 1)

    check_hands_back(Case("bad_index", function, [3, 2], given([0, 2], "int32")))
