import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice

from tests.harness import Case, Input, check_converts, check_hands_back, given, ints, table_test

raw = tf.raw_ops


def every_scatter(x, indices, updates):
    ops = (
        raw.TensorScatterUpdate,
        raw.TensorScatterAdd,
        raw.TensorScatterSub,
        raw.TensorScatterMin,
        raw.TensorScatterMax,
    )
    return tf.scatter_nd(indices, updates, tf.shape(x)), [op(tensor=x, indices=indices, updates=updates) for op in ops]


def fixed(*shape, dtype="float32"):
    return Input(shape, dtype, -50, 50, dynamic_axes=())


DUPLICATES = [[1, 2], [0, 0], [1, 2]]


def update_slices(x, update, start):
    return [dynamic_update_slice(x, part, where) for part in (update, update[:, :1]) for where in (start, [0, 1, 0])]


CONVERTS = [
    Case("update_slice", update_slices, [2, 6, 3], [2, 2, 3], ints([0, 3, 0])),
    Case("update_slice_clamps", update_slices, [3, 6, 4], [2, 2, 3], ints([-1, 9, 1])),
    Case("distinct", every_scatter, [2, 3, 4], ints([[1, 2], [0, 0], [1, 0]]), [3, 4]),
    Case("duplicates", every_scatter, [2, 3, 4], given(DUPLICATES, "int32", dynamic_axes=()), fixed(3, 4)),
    Case(
        "constant_duplicates",
        lambda x, u: every_scatter(x, DUPLICATES, u),
        fixed(2, 3, dtype="int32"),
        fixed(3, dtype="int32"),
    ),
    Case(
        "sparse_add",
        lambda x, i, v: raw.SparseTensorDenseAdd(a_indices=i, a_values=v, a_shape=[2, 3], b=x),
        [2, 3],
        ints([[0, 1], [1, 2]]),
        [2],
    ),
    Case("invert", tf.math.invert_permutation, given([2, 0, 3, 1], "int32", dynamic_axes=(0,))),
    Case(
        "stitch",
        lambda x, y, i: (
            tf.dynamic_stitch([[2, 0], 1], [x, y]),
            tf.dynamic_stitch([[1, 0], 1], [x, y]),
            raw.ParallelDynamicStitch(indices=[i, 0], data=[x, y]),
        ),
        [2, 3],
        [3],
        ints([2, 1]),
    ),
]
HANDS_BACK = [
    Case("update_too_large", dynamic_update_slice, [2, 3], [3, 3], ints([0, 0])),
    Case("dynamic_duplicates", every_scatter, [2, 3, 4], ints(DUPLICATES), [3, 4]),
    Case("out_of_range", every_scatter, [2, 3, 4], ints([[0, 3]]), [1, 4]),
    Case("not_a_permutation", tf.math.invert_permutation, ints([1, 1, 0])),
]


test_converts = table_test(check_converts, CONVERTS)
test_hands_back = table_test(check_hands_back, HANDS_BACK, dynamic=True)
