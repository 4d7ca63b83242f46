import tensorflow as tf

from tests.harness import Case, Input, check_converts, check_hands_back, ints, table_test

raw = tf.raw_ops

CONVERTS = [
    Case("pack", lambda x, y: (tf.stack([x, y]), tf.stack([x, y, x], -1), tf.stack([x], 1)), [2, 3], [2, 3]),
    Case("pack_scalars", lambda m, n: tf.stack([m, 4, n]), ints(3), ints(-2)),
    Case(
        "concat",
        lambda x, y: (tf.concat([x, y, x[:, :0]], -1), raw.Concat(concat_dim=0, values=[x, x])),
        [2, 3],
        [2, 1],
    ),
    Case(
        "parallel_concat",
        lambda x, y: raw.ParallelConcat(values=[x, y], shape=[2, 3]),
        *[Input((1, 3), dynamic_axes=())] * 2,
    ),
    Case("unpack", lambda x: (tf.unstack(x, 2), tf.unstack(x, 1, 1), tf.unstack(x, axis=-1)), [2, 1, 3]),
    Case(
        "split",
        lambda x: (tf.split(x, 2), tf.split(x, 3, -1), tf.split(x, [1, -1, 0]), tf.split(x, [2, 4], 1)),
        [4, 6],
    ),
    Case("fed_sizes", tf.split, [5, 2], ints([1, -1, 2])),
]
HANDS_BACK = [
    Case("uneven_split", lambda x: tf.split(x, 2), [5, 2]),
    Case("sizes_too_large", tf.split, [5, 2], ints([4, -1, 2])),
    Case("wrong_count", lambda x: tf.unstack(x, 2), [4, 2]),
]


test_converts = table_test(check_converts, CONVERTS)
test_hands_back = table_test(check_hands_back, HANDS_BACK, dynamic=True)
