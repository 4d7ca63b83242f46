import tensorflow as tf

from tests.harness import Case, Input, check_converts, check_hands_back, ints, table_test


def positions(x):
    return tf.where(x > 0), tf.where(x[0, 0]), tf.where(x > 9), tf.boolean_mask(x, x[:, :, 0] > 0)


CONVERTS = [
    Case("where", positions, [2, 3, 4]),
    Case("where_classic", positions, [2, 3, 4], flavour="classic"),
    Case("fed_mask", tf.where, Input((3, 4), "bool")),
    Case(
        "partition",
        lambda x, p: (tf.dynamic_partition(x, p, 3), tf.dynamic_partition(x, [1, 0, 1, 1], 2)),
        [4, 2],
        ints([2, 0, 2, 0]),
    ),
]
HANDS_BACK = [Case("no_such_partition", lambda x, p: tf.dynamic_partition(x, p, 2), [2, 2], ints([2, 0]))]


test_converts = table_test(check_converts, CONVERTS)
test_hands_back = table_test(check_hands_back, HANDS_BACK, dynamic=True)
