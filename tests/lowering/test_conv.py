import numpy as np
import pytest
import tensorflow as tf

from tests.harness import Case, Input, check_converts, check_hands_back, check_refuses, given

raw = tf.raw_ops


def weights(*shape, dtype="float32"):
    return tf.cast(np.random.default_rng(1).uniform(-1, 1, shape), dtype)


def conv(x, kernel, strides, padding, dilations=1, depth=3):
    return tf.nn.conv2d(x, weights(*kernel, depth, 4, dtype=x.dtype), strides, padding, dilations=dilations)


def deconv(x, size, kernel, stride, padding, dilations=1):
    shape = tf.stack([tf.shape(x)[0], *size, 2])
    return tf.nn.conv2d_transpose(x, weights(kernel, kernel, 2, 3), shape, stride, padding, dilations=dilations)


def doubled(x):
    return [tf.shape(x)[1] * 2, tf.shape(x)[2] * 2 - 1]


IMAGE = [2, 9, 8, 3]
CONVERTS = [
    Case("same", lambda x: [conv(x, k, s, "SAME") for k, s in [((3, 2), 1), ((3, 3), 2), ((1, 1), 2)]], IMAGE),
    Case("short_kernel", lambda x: conv(x, (2, 2), [5, 4], "SAME"), IMAGE),
    Case("valid", lambda x: conv(x, (3, 2), [2, 3], "VALID"), IMAGE),
    Case("explicit", lambda x: conv(x, (3, 3), 2, [[0, 0], [1, 2], [0, 3], [0, 0]]), IMAGE),
    Case("dilated", lambda x: [conv(x, (3, 2), s, "SAME", [2, 3]) for s in (1, 2)], IMAGE),
    Case("groups", lambda x: conv(x, (3, 3), 1, "SAME", depth=2), [1, 5, 5, 4]),
    Case("fed_filter", lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), IMAGE, Input((2, 2, 3, 4), dynamic_axes=())),
    Case("float16", lambda x: conv(x, (3, 3), 1, "SAME"), Input(IMAGE, "float16")),
    Case("bfloat16", lambda x: conv(x, (3, 3), 1, "SAME"), Input(IMAGE, "bfloat16")),
    Case("three_d", lambda x: tf.nn.conv3d(x, weights(2, 3, 1, 2, 3), [1, 2, 1, 2, 1], "SAME"), [1, 5, 4, 3, 2]),
    Case(
        "any_rank",
        lambda x: raw.Conv(input=x, filter=weights(3, 2, 3, 4), strides=[1, 2, 1, 1], padding="SAME"),
        IMAGE,
    ),
    Case(
        "depthwise",
        lambda x: [tf.nn.depthwise_conv2d(x, weights(3, 2, 3, m), [1, m, m, 1], "SAME") for m in (1, 2)],
        IMAGE,
    ),
    Case("transposed_same", lambda x: [deconv(x, doubled(x), k, 2, "SAME") for k in (1, 3, 4)], [2, 4, 3, 3]),
    Case("transposed_valid", lambda x: deconv(x, [9, 8], 3, 2, "VALID"), [2, 4, 3, 3]),
    Case("transposed_unstrided", lambda x: deconv(x, tf.unstack(tf.shape(x)[1:3]), 2, 1, "SAME"), [2, 4, 3, 3]),
    Case(
        "transposed_explicit",
        lambda x: deconv(x, [7, 6], 3, 2, [[0, 0], [2, 1], [0, 1], [0, 0]]),
        [2, 4, 3, 3],
    ),
    Case(
        "transposed_three_d",
        lambda x: tf.nn.conv3d_transpose(x, weights(3, 2, 3, 4, 2), [1, 6, 3, 2, 4], [2, 2, 1], "SAME"),
        [1, 3, 2, 2, 2],
    ),
    Case(
        "transposed_depthwise",
        lambda x: tf.nn.depthwise_conv2d_backprop_input([1, 6, 5, 2], weights(3, 3, 2, 2), x, [1, 2, 2, 1], "SAME"),
        [1, 3, 3, 4],
    ),
]


@pytest.mark.parametrize("case", CONVERTS, ids=str)
def test_matches_tensorflow(case):
    check_converts(case)


def test_channels_first():
    """TensorFlow may have no CPU kernel for this layout, so the expected values come from the other."""
    kernel = weights(3, 2, 3, 4)
    case = Case(
        "nchw",
        lambda x: tf.nn.conv2d(x, kernel, [2, 1], "SAME", "NCHW"),
        Input((2, 3, 7, 6), dynamic_axes=(0, 2, 3)),
    )
    case.run_tensorflow = lambda feeds: [
        np.moveaxis(tf.nn.conv2d(np.moveaxis(feeds[0], 1, 3), kernel, [2, 1], "SAME"), 3, 1)
    ]
    check_converts(case)


def test_refuses_a_dynamic_filter():
    case = Case("fed", lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), IMAGE, [2, 2, 3, 4])
    check_refuses(case, "filter's shape must be static", dynamic=True)


def test_refuses_strides_with_dilations_when_transposed():
    check_refuses(Case("both", lambda x: deconv(x, [8, 6], 3, 2, "SAME", 2), [2, 4, 3, 3]), "stride and dilate")


def test_hands_back_an_image_smaller_than_the_kernel():
    check_hands_back(Case("small", lambda x: conv(x, (3, 3), 2, "VALID"), [1, 2, 5, 3]), dynamic=True)


def test_hands_back_sizes_that_do_not_fit():
    sizes = given([5, 6], "int32")
    check_hands_back(Case("misfit", lambda x, n: deconv(x, tf.unstack(n), 3, 2, "SAME"), [2, 4, 3, 3], sizes))
