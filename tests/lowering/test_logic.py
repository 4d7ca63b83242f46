"""Comparisons, Select, Cast, the types that are carried in wider ones, and checks."""

import numpy as np
import tensorflow as tf

from tests.harness import Case, Input, given, table

raw = tf.raw_ops
BOUNDARY_TYPES = ("float32", "float16", "bfloat16", "int32", "int64", "uint8", "int8", "bool")
MASK = Input((3, 3), "bool")


def comparisons(x, y):
    return x < y, x <= y, x > y, x >= y, tf.equal(x, y), tf.not_equal(x, y)


def logic(x, y):
    return x & y, x | y, ~x, tf.equal(x, y), tf.not_equal(x, y)


def selects(mask, x, y):
    rows = [raw.Select(condition=c, x=x, y=y) for c in (mask, mask[0], mask[0, 0])]
    return rows, tf.where(mask[0], x, y[:, :1])


def casts(x):
    return [tf.cast(x, dtype) for dtype in BOUNDARY_TYPES if dtype != x.dtype]


def through_16_bits(x):
    return [tf.cast(tf.reverse(tf.cast(x, dtype), [0]) * 3, "int32") for dtype in ("int16", "uint16")]


def moves(x):
    table = tf.cast(np.arange(40).reshape(10, 4), x.dtype)
    joined = tf.concat([tf.transpose(tf.reshape(x, [4, -1])), tf.zeros_like(x), tf.ones_like(x), table], 0)
    padded = tf.pad(joined[1::2], [[1, 0], [0, 2]], constant_values=7)
    return padded, tf.gather(x, [1, 0]), tf.tile(x, [2, 1]), tf.stack([x, x]), tf.fill(tf.shape(x), x[0, 0])


def dense(x):
    weights = tf.cast(np.linspace(-1, 1, 16).reshape(4, 4), x.dtype)
    features = tf.nn.relu(tf.nn.conv2d(x, weights[None, None], 1, "SAME"))
    return tf.nn.softmax(tf.reduce_mean(tf.nn.max_pool2d(features, 2, 2, "VALID"), [1, 2]) @ weights)


def asserted(x):
    with tf.control_dependencies([raw.Assert(condition=tf.reduce_all(x > 0), data=["negative", x])]):
        return x + 1


def checked(x):
    return raw.CheckNumerics(tensor=x, message="x") + raw.CheckNumericsV2(tensor=x, message="x")


CONVERTS = [
    Case("compare_nan", comparisons, given([[0], [1], [np.nan]]), given([-0.0, 1, np.inf, np.nan])),
    *(Case(f"compare_{t}", comparisons, Input((4, 3), t, 0), given([0, 1, 2], t)) for t in BOUNDARY_TYPES[1:-1]),
    Case("logic", logic, MASK, Input((3,), "bool")),
    Case("approximate", lambda x, y: raw.ApproximateEqual(x=x, y=y, tolerance=2.0), [4, 3], [4, 3]),
    *(Case(f"select_{t}", selects, MASK, Input((3, 3), t, 0), Input((3, 3), t, 0)) for t in BOUNDARY_TYPES),
    *(Case(f"cast_{t}", casts, Input((4, 5), t, 0, 100)) for t in BOUNDARY_TYPES),
    Case("cast_wraps", casts, given([-1, 128, 300, -129, 2**20 + 1], "int32")),
    Case("cast_truncates", lambda x: [tf.cast(x, t) for t in ("int32", "int8", "bool")], given([-1.7, 0.4, 0])),
    Case("cast_sign", casts, given([-128, -1, 127], "int8")),
    Case("image", lambda x: tf.cast(tf.cast(x, "float32") / 2, "uint8"), Input((2, 3, 3), "uint8", 0, 256)),
    *(
        Case(f"rounds_to_{t}", lambda x, t=t: tf.cast(tf.cast(x, t), "float32") * 2, [4, 5])
        for t in ("float16", "bfloat16")
    ),
    Case("uint8_in_and_out", lambda x: (x, x[::-1]), Input((4,), "uint8", 0, 256)),
    Case("16_bits", through_16_bits, given([-1, 40000, 70000, 12000], "int32")),
    Case("bfloat16_rounds_each_step", lambda x: (x + 256) - 256 > 0, given([0.25, 8], "bfloat16")),
    *(Case(f"moves_{t}", moves, Input((2, 4), t, 0, 100)) for t in ("uint8", "int8", "float16", "bfloat16")),
    *(Case(f"network_{t}", dense, Input((2, 4, 4, 4), t)) for t in ("float16", "bfloat16")),
    Case("assert", asserted, Input((2, 3), low=1)),
    Case("check_numerics", checked, [2, 3]),
]
HANDS_BACK = [
    Case("assert", asserted, given([1, -1])),
    Case("infinite", checked, given([1, np.inf])),
    Case("nan", checked, given([np.nan, 1], "float16")),
    Case("beyond_uint8", lambda x: tf.cast(x, "uint8"), given([256])),
    Case("select_does_not_broadcast", lambda c, x, y: raw.Select(condition=c, x=x, y=y), MASK, [3, 3], [1, 3]),
]
REFUSES = [
    (Case("to_float64", lambda x: tf.cast(x, "float64"), [2]), "float64"),
    (Case("truncating", lambda x: raw.Cast(x=x, DstT="float16", Truncate=True), [2]), "truncating"),
]


@table(CONVERTS, HANDS_BACK, REFUSES)
def test_rules(check):
    check()
