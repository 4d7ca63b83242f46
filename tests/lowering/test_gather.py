import pytest
import tensorflow as tf

from tests.harness import Case, Input, check_converts, check_hands_back, check_refuses, ints, table_test

raw = tf.raw_ops


def batched(x, indices):
    return [raw.GatherV2(params=x, indices=indices, axis=a, batch_dims=n) for a, n in ((1, 1), (-1, 1), (2, -1))]


def move_about(x, i):
    """One op for each kind of ONNX node that data passes through."""
    column = i[:, None]
    return [
        tf.gather(x, i),
        tf.gather_nd(x, column),
        raw.GatherV2(params=x, indices=i, axis=1, batch_dims=1),
        tf.tensor_scatter_nd_update(x, column, x),
        tf.concat([x, x[::-1]], 0),
        tf.split(tf.transpose(x), 2),
        tf.tile(x, [2, 1]),
        tf.broadcast_to(x, [2, 2, 4]),
        tf.pad(x, [[1, 0], [0, 1]]),
        tf.linalg.band_part(x, 0, 1),
        tf.nn.depth_to_space(x[None, None], 2),
    ]


CONVERTS = [
    Case(
        "gather",
        lambda x, i: (
            raw.Gather(params=x, indices=i),
            tf.gather(x, i, axis=-1),
            tf.gather(x, i[0, 1]),
            tf.gather(x, [2, 0]),
        ),
        [3, 4],
        ints([[0, 2], [1, 1]]),
    ),
    Case("batch_dims", batched, [2, 3, 4, 5], Input((2, 3, 2), "int64", 0, 3)),
    Case(
        "gather_nd",
        lambda x, i: [tf.gather_nd(x, j) for j in (i, i[0], i[:, :1], [[1, 2, 3]])],
        [2, 3, 4],
        ints([[0, 2], [1, 1]]),
    ),
    Case("no_coordinates", lambda x: tf.gather_nd(x, tf.zeros([2, 0], tf.int32)), [2, 3]),
]
HANDS_BACK = [
    Case("negative", tf.gather, [3, 4], ints([0, -1])),
    Case("too_large", tf.gather, [3, 4], ints([3])),
    Case("constant_too_large", lambda x: tf.gather(x, [3]), [3, 4]),
    Case("one_coordinate_too_large", tf.gather_nd, [3, 4], ints([[0, 4]])),
]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32", "int64", "uint8", "bool"])
def test_moves_every_type(dtype):
    check_converts(Case(dtype, move_about, Input((2, 4), dtype, 0, 100), ints([1, 0])), ["static"])


def test_refuses_fed_axis():
    check_refuses(Case("fed", lambda x, a: tf.gather(x, [0], axis=a), [3, 4], ints(1)), "rank|axis")


test_converts = table_test(check_converts, CONVERTS)
test_hands_back = table_test(check_hands_back, HANDS_BACK, dynamic=True)
