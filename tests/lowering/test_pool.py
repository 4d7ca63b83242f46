import numpy as np
import pytest
import tensorflow as tf

from tests.harness import Case, Input, check_converts, check_hands_back, check_refuses, given

IMAGE = [2, 9, 8, 3]
WINDOWS = [(3, 2, "SAME"), ([2, 3], 1, "SAME"), (2, 2, "SAME"), ([3, 2], [2, 3], "VALID")]
# Few distinct values, so that windows have ties.
TIES = given(np.random.default_rng(0).integers(-2, 2, IMAGE), dynamic_axes=(0,))

CONVERTS = [
    Case("max", lambda x: [tf.nn.max_pool2d(x, *window) for window in WINDOWS], IMAGE),
    Case("average", lambda x: [tf.nn.avg_pool2d(x, *window) for window in WINDOWS], IMAGE),
    Case("short_window", lambda x: tf.nn.avg_pool2d(x, 2, 4, "SAME"), Input(IMAGE, dynamic_axes=(0,))),
    Case("explicit", lambda x: tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 2], [0, 1], [0, 0]]), IMAGE),
    Case(
        "v2",
        lambda x: tf.raw_ops.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 2, 1, 1], padding="SAME"),
        IMAGE,
    ),
    Case(
        "three_d",
        lambda x: [f(x, 3, 2, "SAME") for f in (tf.nn.max_pool3d, tf.nn.avg_pool3d)],
        [1, 5, 4, 6, 2],
    ),
    Case("float16", lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME"), Input(IMAGE, "float16")),
    Case("bfloat16", lambda x: tf.nn.avg_pool2d(x, 2, 2, "VALID"), Input(IMAGE, "bfloat16")),
    Case("argmax", lambda x: tf.nn.max_pool_with_argmax(x, 3, 2, "SAME"), TIES),
    Case(
        "argmax_in_batch",
        lambda x: tf.nn.max_pool_with_argmax(x, [2, 3], 1, "VALID", include_batch_in_index=True),
        TIES,
    ),
]
REFUSES = [
    (
        Case("channels", lambda x: tf.nn.max_pool2d(x, [1, 1, 1, 3], [1, 1, 1, 3], "VALID"), IMAGE),
        "channel axes",
    ),
    (Case("short_window", lambda x: tf.nn.avg_pool2d(x, 2, 4, "SAME"), IMAGE), "as long as its stride"),
    (Case("argmax", lambda x: tf.nn.max_pool_with_argmax(x, 2, 2, "SAME"), IMAGE), "static image size"),
]


@pytest.mark.parametrize("case", CONVERTS, ids=str)
def test_matches_tensorflow(case):
    check_converts(case)


@pytest.mark.parametrize("case, reason", REFUSES, ids=str)
def test_refuses_with_reason(case, reason):
    check_refuses(case, reason, dynamic=True)


@pytest.mark.parametrize("shape", [(1, 2, 5, 3), (1, 1, 5, 16)])
def test_hands_back_an_image_smaller_than_the_window(shape):
    check_hands_back(Case("small", lambda x: tf.nn.max_pool2d(x, 3, 2, "VALID"), shape), dynamic=True)


def test_hands_back_the_argmax_of_nan():
    image = given(np.reshape([1, np.nan, 3, 2], (1, 2, 2, 1)))
    check_hands_back(Case("nan", lambda x: tf.nn.max_pool_with_argmax(x, 2, 2, "VALID"), image))
