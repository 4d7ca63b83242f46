import numpy as np
import pytest
import tensorflow as tf

from tests.harness import (
    Case,
    Input,
    check_converts,
    check_hands_back,
    check_refuses,
    ints,
    table_test,
)

raw = tf.raw_ops

MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
TABLE = np.arange(24, dtype=np.float32).reshape(6, 4)


def positions(x):
    return x + tf.slice(TABLE, [0, 0], [tf.shape(x)[0], -1])


CONVERTS = [
    Case("slice", lambda x: (tf.slice(x, [1, 0, 1], [-1, 2, 2]), tf.slice(x, [0, 3, 0], [2, 0, -1])), [2, 3, 4]),
    Case("fed_slice", tf.slice, [4, 3], ints([1, 1]), ints([-1, 2])),
    Case("fed_start", lambda x, i: tf.slice(x, [i, 1], [2, -1]), [4, 3], ints(2)),
    Case("position_table", positions, [5, 4]),
    Case(
        "strided",
        lambda x: (x[-1, ..., None, 1::2], x[::-1, 0], x[:, -9::-1], x[1:, 2:0:-1], x[1, 2, 3]),
        [2, 3, 4],
    ),
    Case("fed_bounds", lambda x, i, j: (x[i:j], x[j, :i], x[:, j:i:-1]), [5, 4], ints(1), ints(-2)),
    Case(
        "reverse",
        lambda x: (tf.reverse(x, [0, -1]), raw.Reverse(tensor=x, dims=[False, True, False])),
        [2, 3, 4],
    ),
    Case(
        "reverse_sequence",
        lambda x, n: (
            tf.reverse_sequence(x, n, 1, 0),
            tf.reverse_sequence(x, n, 1, 2),
            tf.reverse_sequence(x, [4, 1, 2], 1, 0),
        ),
        [3, 4, 3],
        ints([0, 4, 3]),
    ),
    Case("roll", lambda x: (tf.roll(x, [1, -6, 1], [0, -1, 0]), tf.roll(x, 3, 0)), [3, 4]),
    Case("fed_roll", tf.roll, [3, 4], ints([-4, 7]), ints([0, -1])),
]
HANDS_BACK = [
    Case("table_too_short", positions, [7, 4]),
    Case("past_the_end", lambda x, i: tf.slice(x, [i, 1], [2, -1]), [4, 3], ints(3)),
    Case("negative_start", tf.slice, [4, 3], ints([-1, 1]), ints([1, 2])),
    Case("fed_index", lambda x, i: x[i], [4, 3], ints(-5)),
    Case("constant_index", lambda x: x[4], [4, 3]),
    Case("sequence_too_long", lambda x, n: tf.reverse_sequence(x, n, 1, 0), [2, 3], ints([1, 4])),
]


def random_slices(rng, x, count):
    """Masks and (begin, end, strides) that TensorFlow accepts."""
    while count:
        length = rng.integers(1, 5)
        masks = {name: int(rng.integers(1 << length) & rng.integers(1 << length)) for name in MASKS}
        bounds = np.array([*rng.integers(-6, 7, (2, length)), rng.choice([1, 1, 1, 2, 3, -1, -1, -2], length)])
        try:
            tf.strided_slice(x, *bounds, **masks)
        except tf.errors.InvalidArgumentError:
            continue
        count -= 1
        yield masks, bounds


@pytest.mark.parametrize("fed", [(), (0, 1)], ids=["constant", "fed_bounds"])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_random_strided_slices(fed, dynamic):
    shape = (3, 5, 4)
    specs = list(random_slices(np.random.default_rng([len(fed), dynamic]), np.zeros(shape), 40))

    def slices(x, *inputs):
        rest = iter(inputs)
        return [
            tf.strided_slice(x, *(next(rest) if i in fed else row for i, row in enumerate(bounds)), **masks)
            for masks, bounds in specs
        ]

    inputs = [ints(bounds[i], "int64") for _, bounds in specs for i in fed]
    case = Case("sweep", slices, Input(shape, dynamic_axes=(0, 1, 2)), *inputs)
    check_converts(case, ["dynamic" if dynamic else "static"])


def test_refuses_fed_strides():
    check_refuses(Case("fed", lambda x, i: x[::i], [4, 3], ints(2)), "rank|strides")


test_converts = table_test(check_converts, CONVERTS)
test_hands_back = table_test(check_hands_back, HANDS_BACK, dynamic=True)
