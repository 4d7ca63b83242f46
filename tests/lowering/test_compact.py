import pytest
import tensorflow as tf

from tests.harness import Case, Input, check_converts, check_hands_back, ints

raw = tf.raw_ops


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


@pytest.mark.parametrize("case", CONVERTS, ids=str)
def test_converts(case):
    check_converts(case)


@pytest.mark.parametrize("case", HANDS_BACK, ids=str)
def test_hands_back(case):
    check_hands_back(case, dynamic=True)
