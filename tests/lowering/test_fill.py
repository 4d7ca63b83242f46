import tensorflow as tf

from tests.harness import Case, check_converts, check_hands_back, given, ints, table_test

raw = tf.raw_ops

CONVERTS = [
    Case("like", lambda x: (raw.ZerosLike(x=x), raw.OnesLike(x=x), tf.fill(tf.shape(x), x[0, 0])), [2, 3]),
    Case("fed_fill", tf.fill, ints([2, 0, 3]), []),
    Case(
        "broadcast",
        lambda x, y: (tf.broadcast_to(x, tf.shape(y)), tf.broadcast_to(x, [2, 5, 3])),
        [1, 3],
        [4, 2, 3],
    ),
    Case("fed_broadcast", tf.broadcast_to, [1, 3], ints([2, 4, 3])),
    Case(
        "tile",
        lambda x: (tf.tile(x, [2, 3]), tf.tile(x[:, None], [1, tf.shape(x)[0], 1]), tf.tile(x, [1, 0])),
        [2, 3],
    ),
    Case("fed_tile", tf.tile, [2, 3], ints([2, 1])),
    Case(
        "range_of_size",
        lambda x: (tf.range(tf.shape(x)[0]), tf.range(tf.shape(x, tf.int64)[0], -3, -2)),
        [5, 2],
    ),
    Case("fed_range", tf.range, ints(9), ints(1), ints(-3)),
    Case("float_range", lambda x: tf.range(0.5, tf.cast(tf.shape(x)[0], tf.float32), 0.7), [5, 2]),
    Case("fed_float_range", tf.range, given(0.5), given(4), given(0.7)),
    Case(
        "lin_space",
        lambda a, z, n: [raw.LinSpace(start=a, stop=z, num=k) for k in (1, 5, n)],
        [],
        [],
        ints(4),
    ),
    Case(
        "one_hot",
        lambda i, on: (
            tf.one_hot(i, 3),
            tf.one_hot(i, 4, on, -1.0, axis=0),
            tf.one_hot(i, tf.shape(i)[0], axis=1),
        ),
        ints([[0, -1], [2, 3]]),
        [],
    ),
]
HANDS_BACK = [
    Case("negative_size", tf.fill, ints([2, -1]), []),
    Case("broadcast_to_one", tf.broadcast_to, [2, 3], ints([1, 3])),
    Case("negative_multiple", tf.tile, [2, 3], ints([-1, 1])),
    Case("zero_delta", tf.range, ints(1), ints(5), ints(0)),
    Case("wrong_way", tf.range, ints(5), ints(1), ints(1)),
]


test_converts = table_test(check_converts, CONVERTS)
test_hands_back = table_test(check_hands_back, HANDS_BACK, dynamic=True)
