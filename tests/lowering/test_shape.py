import tensorflow as tf

from tests.harness import (
    Case,
    Input,
    check_converts,
    check_hands_back,
    check_refuses,
    given,
    ints,
    table_test,
)

raw = tf.raw_ops


def split_heads(x, ids):
    batch, length = tf.unstack(tf.shape(ids))
    heads = tf.transpose(tf.reshape(x, [batch, length, 2, 3]), [0, 2, 1, 3])
    return heads, tf.reshape(x, [tf.shape(x)[0], -1]), tf.reshape(x, [batch * length, 6])


def shape_pieces(x):
    shape = tf.shape(x)
    swapped = tf.concat([tf.gather(shape, [1, 0]), tf.slice(shape, [2], [-1])], 0)
    flat = tf.concat([tf.expand_dims(tf.size(x) // 4, 0), tf.reshape(shape[-1], [1])], 0)
    return shape[::-1], tf.reshape(x, swapped), tf.reshape(x, flat), tf.reshape(x, tf.cast(shape, tf.int64))


def permute_format(x):
    return raw.DataFormatVecPermute(x=x, src_format="NHWC", dst_format="NCWH")


CONVERTS = [
    Case(
        "queries",
        lambda x, y: (
            raw.Shape(input=x, out_type=tf.int64),
            raw.ShapeN(input=[x, y]),
            raw.Size(input=x),
            raw.Rank(input=y),
        ),
        [2, 3, 4],
        [],
    ),
    Case("split_heads", split_heads, [2, 5, 6], Input((2, 5), dynamic_axes=(0, 1))),
    Case("shape_pieces", shape_pieces, [2, 3, 4]),
    Case("fed_shape", tf.reshape, [2, 3, 4], ints([4, -1])),
    Case("fed_size", lambda x, n: tf.reshape(x, [n, 4]), [2, 3, 4], ints(6)),
    Case("size_from_float", lambda x, n: tf.reshape(x, [tf.cast(n, tf.int32), -1]), [2, 3, 4], given(6)),
    Case("scalar", lambda x: (tf.reshape(x, []), tf.reshape(tf.reshape(x, []), [1, -1, 1])), [1, 1]),
    Case("zero_is_empty", lambda x: tf.reshape(x[:, :0], [0, 7]), [2, 3]),
    Case(
        "unit_axes",
        lambda x: (tf.squeeze(x, [0, -2]), tf.expand_dims(x, -1), tf.expand_dims(x, 1), tf.transpose(x)),
        [1, 3, 1, 2],
    ),
    Case("squeeze_all", tf.squeeze, Input((1, 3, 1), dynamic_axes=())),
    Case("ensure_shape", lambda x: tf.ensure_shape(x, [None, 3, 4]), [2, 3, 4]),
    Case("broadcast_args", tf.broadcast_dynamic_shape, ints([2, 1, 5, 1]), ints([3, 1, 0])),
    Case(
        "format",
        lambda *v: list(map(permute_format, v)),
        ints([1, 2, 3, 4]),
        ints([5, 6]),
        Input((4, 2), "int64", 0, 99, dynamic_axes=()),
    ),
]
HANDS_BACK = [
    Case("wrong_size", lambda x, n: tf.reshape(x, [n, 4]), [2, 3, 4], ints(5)),
    Case("zero_is_not_a_copy", lambda x, n: tf.reshape(x, [n, 12]), [2, 3, 4], ints(0)),
    Case("own_batch_wrong_rest", lambda x: tf.reshape(x, [tf.shape(x)[0], 4]), [2, 3, 4]),
    Case("shapes_do_not_broadcast", tf.broadcast_dynamic_shape, ints([2]), ints([3])),
]


test_converts = table_test(check_converts, CONVERTS)
test_hands_back = table_test(check_hands_back, HANDS_BACK, dynamic=True)


def test_wrong_size_of_static_input_hands_back():
    check_hands_back(HANDS_BACK[0])


def test_ensure_shape_checks_each_dimension():
    check_hands_back(Case("swapped", lambda x: tf.ensure_shape(x, [3, 2, 4]), [2, 3, 4]), dynamic=True)


def test_refuses_fed_permutation():
    check_refuses(Case("fed", tf.transpose, [2, 3], ints([1, 0])), "permutation must be constant")


def test_reshape_that_keeps_dynamic_axes_has_a_constant_shape():
    case = Case("heads", lambda x: tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], 2, 3]), [2, 5, 6])
    graph = case.lower(dynamic=True).graph
    [reshape] = [node for node in graph if node.op_type == "Reshape"]
    assert reshape.inputs[1].const_value.numpy().tolist() == [0, 0, 2, 3]
    assert len(graph.outputs) == 1
