import pytest
import tensorflow as tf
from tensorflow.python.ops import list_ops

from tests.harness import Case, Input, check_converts, check_hands_back, check_refuses, ints
from tftrt_py.lowering.lower import why_not

F32 = tf.float32


def rows(x):
    return tf.TensorArray(x.dtype, tf.shape(x)[0]).unstack(x)


def write_and_read(x, i, j):
    items = tf.TensorArray(F32, 4).write(i, x).write(0, x * 2)
    return items.stack(), items.read(j), items.gather([3, 0])


def push_and_pop(x):
    items = list_ops.empty_tensor_list([-1, 3], F32)
    for item in (x, x + 1, x + 2):
        items = list_ops.tensor_list_push_back(items, item)
    items, last = list_ops.tensor_list_pop_back(items, F32)
    return last, list_ops.tensor_list_stack(items, F32), list_ops.tensor_list_length(items)


def resize(x):
    items = list_ops.tensor_list_from_tensor(x, [3])
    return [list_ops.tensor_list_stack(list_ops.tensor_list_resize(items, n), F32) for n in (1, 5)]


def scatter(x, indices):
    return tf.TensorArray(F32, 5).write(1, x[0] * 2).scatter(indices, x).stack()


def new_scatter(x, indices):
    sized = list_ops.tensor_list_scatter(x, [3, 0], [3])
    fixed = tf.raw_ops.TensorListScatterV2(tensor=x, indices=indices, element_shape=-1, num_elements=6)
    old = tf.raw_ops.TensorListScatter(tensor=x, indices=[1, 0], element_shape=[3])
    return [list_ops.tensor_list_stack(items, F32) for items in (sized, fixed, old)]


def split_and_concat(x):
    items = tf.TensorArray(F32, 2).split(x, [2, 2])
    return items.stack(), items.write(1, x[:2] * 2).concat()


def unwritten(x):
    return tf.TensorArray(F32, 2, element_shape=[3]).stack() + x


def grow(x):
    return tf.TensorArray(F32, 0, dynamic_size=True).write(0, x).write(2, -x).stack()


CONVERTS = [
    Case("write_and_read", write_and_read, [2, 3], ints(2), ints(1)),
    Case("bool", lambda x, i: rows(x).write(i, x[0]).stack(), Input((3, 2), "bool"), ints(2)),
    Case("int64", lambda x, i: rows(x).read(i), Input((3, 2), "int64"), ints(2)),
    Case("bfloat16", lambda x, i: rows(x).write(i, x[0]).stack(), Input((3,), "bfloat16"), ints(1)),
    Case("gather", lambda x, i: rows(x).gather(i), [4, 3], ints([3, 3, 0])),
    Case("push_and_pop", push_and_pop, [2, 3]),
    Case("resize", resize, [2, 3]),
    Case("scatter", scatter, [2, 3], ints([4, 0])),
    Case("new_scatter", new_scatter, [2, 3], ints([4, 1])),
    Case("split_and_concat", split_and_concat, [4, 3]),
    Case("unwritten", unwritten, [3]),
    Case("grow", grow, [2, 3]),
]
HANDS_BACK = [
    Case("write_past_the_end", write_and_read, [3], ints(4), ints(1)),
    Case("negative_write", write_and_read, [3], ints(-1), ints(1)),
    Case("negative_read", write_and_read, [3], ints(1), ints(-1)),
    Case("repeated_scatter", scatter, [2, 3], ints([4, 4])),
    Case(
        "concat_of_unwritten",
        lambda x: tf.TensorArray(F32, 2, infer_shape=False).write(0, x).concat(),
        [2, 3],
    ),
    Case(
        "shapes_differ",
        lambda x, y: tf.TensorArray(F32, 2).write(0, x).write(1, y).stack(),
        [1, 3],
        [2, 3],
    ),
]


@pytest.mark.parametrize("case", CONVERTS, ids=str)
def test_matches_tensorflow(case):
    check_converts(case)
    assert not any(why_not(node, "rtx") for node in case.graph(True) if node.op.startswith("TensorList"))


@pytest.mark.parametrize("case", HANDS_BACK, ids=str)
def test_hands_back(case):
    check_hands_back(case, dynamic=True)


def test_refuses_elements_of_different_shapes():
    def ragged(x):
        return tf.TensorArray(F32, 2, infer_shape=False).write(0, x).write(1, x[:1]).concat()

    check_refuses(Case("ragged", ragged, [2, 3]), "differ in shape")
