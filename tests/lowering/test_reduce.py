"""Activations and losses, reductions, ranking, scans and segments."""

import itertools

import numpy as np
import tensorflow as tf

from tests.harness import Case, Input, given, table

raw = tf.raw_ops
REDUCTIONS = (tf.reduce_sum, tf.reduce_prod, tf.reduce_max, tf.reduce_min, tf.reduce_mean)
LOGICAL = (tf.reduce_all, tf.reduce_any)
KINDS = ("sum", "prod", "max", "min")
TIES = [[1, 3, 3, 0, 0], [2, 2, 2, 2, 2]]
WITH_NAN = given([[1, np.nan, 2]])
IDS = [0, 0, 2, 2, 2, 3]
SHUFFLED_IDS = [3, -1, 0, 3, 1, 0]


def ints(data):
    return given(data, "int32", dynamic_axes=())


def activations(x):
    nn = tf.nn
    return [f(x) for f in (nn.relu, nn.relu6, nn.elu, nn.selu, nn.softplus, nn.softsign, nn.leaky_relu)]


def softmaxes(x):
    return tf.nn.softmax(x), tf.nn.log_softmax(x), tf.nn.softmax(x[0]), tf.nn.log_softmax(x[0])


def sparse_loss(x, labels):
    return raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=labels)


def over(functions, *axes):
    return lambda x: [f(x, a, keepdims=bool(i % 2)) for f in functions for i, a in enumerate(axes)]


def ranks(x):
    return (
        tf.argmax(x, 1),
        tf.argmin(x, 0, "int32"),
        tf.argmax(x[0]),
        tf.math.top_k(x, 3),
        tf.math.top_k(x[0], 2),
    )


def scans(x):
    flags = list(itertools.product((False, True), repeat=2))
    return [f(x, -1, *pair) for f in (tf.cumsum, tf.math.cumprod) for pair in flags], tf.cumsum(x, 0)


def segments(x, ids=IDS):
    return [getattr(tf.math, f"segment_{kind}")(x, ids) for kind in (*KINDS, "mean")]


def unsorted(x, ids=SHUFFLED_IDS, count=5):
    return [getattr(tf.math, f"unsorted_segment_{kind}")(x, ids, count) for kind in KINDS]


def bins(x, weights):
    binary = raw.DenseBincount(input=x, size=6, weights=tf.zeros([0]), binary_output=True)
    return tf.math.bincount(x), raw.Bincount(arr=x, size=3, weights=weights), binary


def bins_by_row(x, weights):
    forms = [(tf.zeros([0]), True), (tf.zeros([0]), False), (weights, False)]
    return [raw.DenseBincount(input=x, size=20, weights=w, binary_output=binary) for w, binary in forms]


def bins_of_lengths(x):
    return [tf.math.bincount(x, None, least, most, axis=-1) for least, most in ((9, 9), (2, 9), (7, None))]


def mean_in_a_branch(x):
    rest = x[2:]
    return tf.cond(x[0, 0] < 9, lambda: tf.reduce_mean(rest, 0), lambda: x[0])


CONVERTS = [
    *(Case(f"activations_{t}", activations, Input((3, 4), t, -8, 8)) for t in ("float32", "float16")),
    Case("activation_corners", activations, given([np.nan, np.inf, 0, -100, 100])),
    Case("integer_relu", lambda x: (tf.nn.relu(x), tf.nn.relu6(x)), Input((3, 4), "int32", -8, 9)),
    *(Case(f"softmax_{t}", softmaxes, Input((3, 4), t)) for t in ("float32", "float16")),
    Case("loss", lambda x, y: raw.SoftmaxCrossEntropyWithLogits(features=x, labels=y), [3, 4], [3, 4]),
    Case("sparse_loss", sparse_loss, given([[1, -np.inf, 2], [0, 1, 5]]), ints([2, 0])),
    *(
        Case(f"reduce_{t}", over(REDUCTIONS, None, [0, -1], 1, []), Input((2, 3, 2), t))
        for t in ("float32", "float16", "int32", "int64")
    ),
    Case("reduce_uint8", over(REDUCTIONS[:4], 1), Input((2, 3), "uint8", 100, 256)),
    Case("sum_wraps", over([tf.reduce_sum, tf.reduce_mean], 0), ints([2**31 - 1, 2**30, 5])),
    Case("reduce_infinity", over(REDUCTIONS, 1), given([[-np.inf, -np.inf], [np.inf, 1]])),
    Case("reduce_scalar", lambda x: tf.reduce_sum(x) + tf.nn.l2_loss(x), []),
    Case("reduce_empty", lambda x: over(REDUCTIONS, 1, 1, 0)(x[:, :0]), [2, 3]),
    Case("logical", over(LOGICAL, None, 0, -1, []), Input((4, 2), "bool")),
    Case("logical_empty", lambda x: over(LOGICAL, 1)(x[:, :0] > 0), [2, 3]),
    Case("size_of_shape", lambda x: tf.reshape(x, [tf.reduce_prod(tf.shape(x)[:2]), -1]), [2, 3, 4]),
    Case("norms", lambda x: (tf.math.reduce_euclidean_norm(x, 1), tf.nn.l2_loss(x)), [2, 3]),
    *(Case(f"ties_{t}", ranks, given(TIES, t)) for t in ("float32", "float16", "int32", "int64", "uint8")),
    Case("argmax_bool", lambda x: tf.argmax(x, 1), Input((4, 3), "bool")),
    Case("fed_k", tf.math.top_k, [2, 6], ints(3)),
    Case("nth", lambda x: [raw.NthElement(input=x, n=2, reverse=r) for r in (False, True)], [2, 6]),
    Case(
        "in_top_k",
        lambda x, y: (tf.math.in_top_k(y, x, 1), raw.InTopK(predictions=x, targets=y, k=3)),
        given(TIES),
        ints([0, 4]),
    ),
    *(Case(f"scans_{t}", scans, Input((2, 5), t)) for t in ("float32", "float16", "int32", "int64")),
    *(Case(f"segments_{t}", segments, Input((6, 2), t)) for t in ("float32", "int32")),
    Case("fed_segments", segments, Input((6, 2), dynamic_axes=()), ints(IDS)),
    *(Case(f"unsorted_{t}", unsorted, Input((6, 2), t)) for t in ("float32", "int64")),
    Case("fed_unsorted", unsorted, [2, 3, 2], given(np.reshape(SHUFFLED_IDS, (2, 3)), "int32")),
    Case("fed_count", unsorted, [6], ints(SHUFFLED_IDS), ints(4)),
    Case("bincount_by_row", bins_by_row, ints([[1, 4, 1], [0, 30, 19]]), [2, 3]),
    Case("bincount_lengths", bins_of_lengths, ints([[1, 4, 1], [0, 3, 2]])),
    Case("bincount", bins, ints([1, 4, 1, 0]), [4]),
]
HANDS_BACK = [
    Case("nan_max", tf.reduce_max, WITH_NAN),
    Case("nan_min", tf.reduce_min, WITH_NAN),
    Case("nan_argmax", lambda x: tf.argmax(x, 1), WITH_NAN),
    Case("nan_top_k", tf.math.top_k, WITH_NAN),
    Case("mean_of_nothing", lambda x: tf.reduce_mean(x[2:], 0), [2, 3]),
    Case("mean_of_nothing_later", lambda x: tf.reduce_mean(tf.tanh(x[2:]) + 1, 0), [2, 3]),
    Case("mean_of_nothing_in_a_branch", mean_in_a_branch, [2, 3]),
    Case("large_sum", tf.reduce_sum, given([2**62, 1], "int64")),
    Case("product_overflows", tf.reduce_prod, ints([2**20, 2**20])),
    Case("bad_label", sparse_loss, [2, 3], ints([3, 0])),
    Case("k_too_large", tf.math.top_k, [2, 3], ints(4)),
    Case("unsorted_ids", segments, [6], ints(IDS[::-1])),
    Case("id_too_large", unsorted, [2], ints([0, 5])),
    Case("negative_bin", bins, ints([1, -1]), [2]),
]
REFUSES = [
    (
        Case("fed_axes", lambda x, a: tf.reduce_sum(x, a, keepdims=True), [2, 3], ints([1])),
        "must be constant",
    ),
    (Case("unsorted_top_k", lambda x: tf.math.top_k(x, 2, sorted=False), [2, 3]), "unsorted"),
    (Case("large_k", lambda x: tf.math.top_k(x, 4000), [5000]), "3840"),
    (Case("dynamic_cumprod", tf.math.cumprod, [2, 3]), "must be static"),
    (Case("many_segments", lambda x, i: unsorted(x, i, 100), [2, 3], ints([0, 1])), "too many segments"),
]


@table(CONVERTS, HANDS_BACK, REFUSES)
def test_rules(check):
    check()
