import numpy as np
import pytest
import tensorflow as tf

from tests.harness import Case, Input, assert_close
from tests.lowering.optimize.support import check_becomes, conv, ops_of, weights
from tftrt_py.runtime.engine import Engine

IMAGE = [2, 6, 8, 3]


def squeeze_excite(x):
    pooled = tf.reshape(tf.reduce_mean(x, [1, 2]), [tf.shape(x)[0], 1, 1, 4])
    return x * tf.sigmoid(conv(conv(pooled, 2, 1), 4, 1))


BETWEEN = {
    "elementwise": lambda x: tf.where(x > 0, tf.nn.silu(x), weights(4) * x),
    "residual": lambda x: x + conv(tf.nn.relu6(x)),
    "pad": lambda x: tf.pad(x, [[0, 0], [1, 2], [2, 0], [0, 0]], "REFLECT"),
    "concat": lambda x: tf.concat([x, tf.nn.max_pool2d(x, 2, 1, "SAME")], -1),
    "reduce": lambda x: x - tf.reduce_mean(x, [1, 2], keepdims=True) * tf.reduce_sum(x, -1, keepdims=True),
    "resize": lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 2),
    "slice": lambda x: x[:, 1:, ::2, :3],
    "split": lambda x: tf.multiply(*tf.split(x, 2, -1)),
    "tile": lambda x: tf.tile(x, [1, 2, 1, 3]),
    "squeeze_excite": squeeze_excite,
}


@pytest.mark.parametrize("name", BETWEEN)
def test_no_transpose_is_left_between_convolutions(name):
    check_becomes(Case(name, lambda x: conv(BETWEEN[name](conv(x))), IMAGE), Transpose=2)


def test_one_dimensional_convolutions_follow_each_other():
    def layer(x):
        return tf.nn.relu(tf.nn.conv1d(x, weights(3, 4, 4), 1, "SAME") + weights(4))

    check_becomes(Case("conv1d", lambda x: layer(layer(x)), [2, 7, 4]), Transpose=2, Add=0)


def test_an_input_is_transposed_before_it_is_scaled():
    case = Case("scaled", lambda x: conv((x - weights(3)) / weights(3, low=0.5)), IMAGE)
    check_becomes(case, Transpose=2)
    assert [user.op_type for user, _ in case.lower().graph.inputs[0].uses()] == ["Transpose"]


def test_a_loop_body_is_optimized():
    def repeat(x, count):
        def step(i, y):
            return i + 1, conv(tf.tanh(conv(y) * weights(4)), 3)

        return tf.while_loop(lambda i, y: i < count, step, [0, x])[1]

    check_becomes(Case("loop", repeat, IMAGE, Input((), "int32", data=2)), ("static",), Transpose=2, Mul=0)


def _random_step(rng, x, earlier):
    rank = x.shape.rank
    axis, perm = int(rng.integers(rank)), rng.permutation(rank)
    alike = next(y for y in earlier if y.shape.as_list() == x.shape.as_list())
    sizes = [size if size and rng.random() < 0.5 else 1 for size in x.shape[axis:]]
    steps = [
        *[lambda: tf.transpose(x, perm)] * 4,
        lambda: tf.tanh(x),
        lambda: x * weights(*sizes) - weights(*sizes[1:]),
        lambda: x + tf.reduce_mean(x, axis, keepdims=True),
        lambda: tf.concat([x, alike], axis) if None not in x.shape else x * x,
        lambda: tf.pad(x, rng.integers(0, 2, (rank, 2))),
        lambda: x[(slice(None),) * axis + (slice(None, None, -2),)],
        lambda: tf.nn.softmax(x, axis),
        lambda: tf.expand_dims(x, axis) if rank < 5 else tf.reduce_sum(x, axis),
        lambda: tf.gather(x, 0, axis=axis) if rank > 2 else x,
        lambda: tf.reshape(tf.reshape(x, [-1]), tf.reverse(tf.shape(x), [0])),
        lambda: tf.tensordot(x, weights(x.shape[-1], 3), 1) + weights(3) if x.shape[-1] else x,
        lambda: conv(x, 3) * weights(3) if rank == 4 and x.shape[-1] else x,
    ]
    return steps[rng.integers(len(steps))]()


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_keep_their_results(seed):
    def function(x):
        rng, made = np.random.default_rng(seed), [x]
        for _ in range(14):
            made.append(_random_step(rng, made[-1] if rng.random() < 0.8 else made[len(made) // 2], made))
        return made[7], made[-1]

    case = Case("random", function, Input((2, 3, 4, 5), dynamic_axes=(0, 2)))
    for dynamic in (False, True):
        want = case.run_tensorflow(case.feeds(), dynamic)
        assert_close(Engine(*case.record(dynamic)).run(case.feeds()), want)


def test_a_transpose_stops_where_it_would_multiply():
    case = Case("join", lambda x, y, z: tf.concat([tf.transpose(x), y, z], 0), [3, 4], [2, 3], [5, 3])
    assert ops_of(case)["Transpose"] == 1
