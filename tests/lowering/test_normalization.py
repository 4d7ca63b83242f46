import numpy as np
import pytest
import tensorflow as tf

from tests.harness import Case, Input, check_converts, check_refuses

raw = tf.raw_ops
IMAGE = [2, 4, 5, 3]
VECTORS = dict(
    zip(
        ("scale", "offset", "mean", "variance"),
        np.random.default_rng(1).uniform(0.5, 2, (4, 3)).astype("float32"),
        strict=True,
    )
)


def batch_norm(op=raw.FusedBatchNormV3, outputs=3, **attrs):
    return lambda x: op(x=x, **VECTORS, **attrs)[:outputs]


CONVERTS = [
    Case("v1", batch_norm(raw.FusedBatchNorm, 1, is_training=False), IMAGE),
    Case("v2_float16", batch_norm(raw.FusedBatchNormV2, 1, is_training=False), Input(IMAGE, "float16")),
    Case("v3", batch_norm(is_training=False, epsilon=0.1), IMAGE),
    Case("channels_first", batch_norm(is_training=False, data_format="NCHW"), [2, 3, 4, 5]),
    Case("five_d", batch_norm(is_training=False, data_format="NDHWC"), [2, 2, 3, 4, 3]),
    Case("training", batch_norm(is_training=True), IMAGE),
    Case("running_average", batch_norm(is_training=True, exponential_avg_factor=0.25), IMAGE),
    Case("lrn", lambda x: [tf.nn.lrn(x), tf.nn.lrn(x, 2, 2.0, 0.1, 0.75), tf.nn.lrn(x, 0)], [2, 3, 4, 9]),
]


@pytest.mark.parametrize("case", CONVERTS, ids=str)
def test_matches_tensorflow(case):
    check_converts(case)


def test_refuses_a_used_reserve_space():
    check_refuses(Case("reserve", batch_norm(outputs=4), IMAGE), "output 3 is used")


def test_refuses_a_wide_lrn():
    check_refuses(Case("wide", lambda x: tf.nn.lrn(x, 8), IMAGE), "depth_radius")
