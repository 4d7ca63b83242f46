import numpy as np
import tensorflow as tf

from tests.harness import Case, Input, given, ints, table

VALUES = [[-np.inf, -1, -0.5, 0], [0.5, 2, np.inf, np.nan]]


def buckets(x):
    lists = ([], [0], [-1, 0, 0, 2], np.linspace(-2, 2, 9).tolist())
    return [tf.raw_ops.Bucketize(input=x, boundaries=boundaries) for boundaries in lists]


def both_sides(rows, values):
    return tf.searchsorted(rows, values, "left"), tf.searchsorted(rows, values, "right", tf.int64)


CONVERTS = [
    Case("buckets", buckets, given(VALUES)),
    Case("integer_buckets", buckets, Input((3, 4), "int64")),
    Case("scalar_bucket", buckets, []),
    Case("sorted", both_sides, given([[-1, 0, 0, 0, 2], [0, 0.5, 1, 2, 2]]), given(VALUES)),
    Case("unsorted", both_sides, Input((3, 8), "int32"), Input((3, 6), "int32")),
]
HANDS_BACK = [Case("other_batch", both_sides, ints([[1, 2]]), ints([[1], [2]]))]
REFUSES = [(Case("dynamic_rows", both_sides, Input((2, 3), dynamic_axes=(1,)), [2, 2]), "must be static")]


@table(CONVERTS, HANDS_BACK, REFUSES)
def test_rules(check):
    check()
