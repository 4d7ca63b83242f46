"""Seeded random graphs, converted and compared with stock TensorFlow on shapes that were not samples."""

import contextlib
import os
import random as rnd

import pytest
import tensorflow as tf

import tftrt_py
from tests.harness import assert_close
from tests.models import convert_graph, dataflow_control, graph_def_of, random, run_graph_def, v1

WIDTH = 4
SEEDS = range(*map(int, os.environ.get("TFTRT_TEST_SEEDS", "0,30").split(",")))


def weights(r, *shape):
    return tf.constant(random(*shape, seed=r.randrange(1000)) / 2)


def normalized(x, axis):
    mean, variance = tf.nn.moments(x, [axis], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 0.1)


def reshaped_and_back(r, x):
    shape = tf.shape(x)
    return tf.reshape(tf.reshape(x, [shape[0], -1, WIDTH]) @ weights(r, WIDTH, WIDTH), shape)


def attention(r, x, y):
    return tf.einsum("bhqk,bhkd->bhqd", tf.nn.softmax(tf.einsum("bhqd,bhkd->bhqk", x, y) * 0.5), y)


def checked(x, y):
    with tf.control_dependencies([tf.debugging.assert_less(y, 1e6)]):
        return x + 1


def after(x, y):
    with tf.control_dependencies([y]):
        return tf.identity(x)


# Each takes and gives a [batch, height, width, WIDTH] tensor. None is discontinuous, so rounding stays small.
STEPS = [
    lambda r, x, y: r.choice(
        [tf.tanh, tf.sigmoid, tf.nn.relu, tf.nn.relu6, tf.nn.gelu, tf.nn.silu, tf.abs, tf.negative]
    )(x),
    lambda r, x, y: r.choice([tf.add, tf.subtract, tf.maximum, tf.minimum])(x, y),
    lambda r, x, y: x * tf.tanh(y),
    lambda r, x, y: x * weights(r, *r.choice([(), (WIDTH,), (1, 1, WIDTH)])) + weights(r, WIDTH),
    lambda r, x, y: tf.nn.conv2d(
        x, weights(r, k := r.choice([1, 2, 3]), k, WIDTH, WIDTH) / k, 1, "SAME", dilations=r.choice([1, 2])
    ),
    lambda r, x, y: tf.nn.depthwise_conv2d(
        tf.pad(x, [[0, 0], [2, 0], [1, 1], [0, 0]]), weights(r, 3, 3, WIDTH, 1), [1] * 4, "VALID"
    ),
    lambda r, x, y: r.choice([tf.nn.max_pool2d, tf.nn.avg_pool2d])(x, r.choice([2, 3]), 1, "SAME"),
    lambda r, x, y: (
        x + r.choice([tf.reduce_mean, tf.reduce_max])(y, r.sample(range(4), r.randint(1, 3)), keepdims=True)
    ),
    lambda r, x, y: x * tf.sigmoid(tf.reduce_mean(y, [1, 2]) @ weights(r, WIDTH, WIDTH))[:, None, None],
    lambda r, x, y: tf.concat([x, y], -1)[..., r.choice([slice(None, None, 2), slice(2, 6), slice(6, 2, -1)])],
    lambda r, x, y: tf.transpose(tf.nn.softmax(tf.transpose(x, [0, 3, 1, 2]), r.randrange(4)), [0, 2, 3, 1]),
    lambda r, x, y: tf.tensordot(x, weights(r, WIDTH, WIDTH), 1),
    lambda r, x, y: normalized(x, r.choice([-1, -1, 1])) * weights(r, WIDTH),
    lambda r, x, y: tf.reverse(tf.roll(x, 1, r.randrange(4)), [r.randrange(4)]),
    lambda r, x, y: tf.stack(r.sample(tf.unstack(x, WIDTH, -1), WIDTH), -1),
    lambda r, x, y: tf.image.resize(tf.tile(x, [1, 2, 1, 1]), tf.shape(x)[1:3]),
    lambda r, x, y: reshaped_and_back(r, x),
    attention,
    lambda r, x, y: checked(x, y),
    lambda r, x, y: after(x, y),
    lambda r, x, y: tf.function(lambda a, b: tf.tanh(a) - b)(x, y),
    lambda r, x, y: tf.cast(tf.cast(x, tf.float64) / 2, tf.float32),
    lambda r, x, y: tf.math.bessel_i1e(x),
]


def grow(r, pool, count, depth=0):
    pool = list(pool)
    for _ in range(count):
        x, y = r.choice(pool[-3:]), r.choice(pool)
        kind = r.random() if depth < 2 else 1
        if kind < 0.07:
            taken = tf.shape(y)[r.randrange(3)] % 2 > 0
            result = v1.cond(taken, *(lambda x=x, y=y: grow(r, [y, x], 2, depth + 1)[-1] for _ in range(2)))
        elif kind < 0.14:

            def body(i, z, y=y):
                return i + 1, tf.ensure_shape(tf.tanh(grow(r, [y, z], 2, depth + 1)[-1]), z.shape)

            result = v1.while_loop(lambda i, _, y=y: i < tf.shape(y)[0], body, [0, x])[1]
        else:
            result = r.choice(STEPS)(r, x, y)
        result.set_shape([None, None, None, WIDTH])
        pool.append(result)
    return pool


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_gives_tensorflow_s_answers(seed):
    r = rnd.Random(seed)
    is_static = r.random() < 0.25
    shapes = [(2, 3, 5, WIDTH)] + ([] if is_static else [(3, 4, 2, WIDTH), (1, 1, 1, WIDTH)])

    def build():
        inputs = [
            v1.placeholder(tf.float32, shapes[0] if is_static else [None, None, None, WIDTH], name) for name in "ab"
        ]
        with r.choice([dataflow_control, contextlib.nullcontext])():
            pool = grow(r, [*inputs, tf.add(*inputs)], r.randint(4, 16))
        tf.identity(pool[-1] + pool[2], "y")
        tf.identity(r.choice(pool), "z")

    graph_def = graph_def_of(build)
    feeds = [{"a:0": random(*shape, seed=seed), "b:0": random(*shape, seed=seed + 1)} for shape in shapes]
    options = {
        "segmenter": r.choice(["contraction", "forward", "pairwise"]),
        "merge_segments": r.random() < 0.8,
    }
    # With no samples there is no check, which would hide a fault by leaving the segment in TensorFlow.
    converted, _ = convert_graph(graph_def, outputs="y,z", backend="cpu" if seed % 3 else "auto", **options)
    before = tftrt_py.stats()
    for feed in feeds:
        assert_close(
            run_graph_def(converted, ["y:0", "z:0"], feed),
            run_graph_def(graph_def, ["y:0", "z:0"], feed),
            2e-4,
        )
    assert tftrt_py.stats()["engine_calls"] > before["engine_calls"]
    assert tftrt_py.stats()["fallback_calls"] == before["fallback_calls"]
