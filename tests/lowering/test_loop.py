import pytest
import tensorflow as tf
from tensorflow.python.ops import list_ops

from tests.harness import Case, check_converts, check_hands_back, check_refuses, given, ints
from tftrt_py.lowering.lower import why_not

F32 = tf.float32


def repeat(x, n):
    return tf.while_loop(lambda i, y: i <= n, lambda i, y: (i + 1, y * 0.5 + tf.cast(i, F32)), (2, x))


def halve(x):
    return tf.while_loop(lambda y: tf.reduce_max(y) > 0.1, lambda y: [y / 2], [x])


def record(x, n, size=6, **options):
    def body(i, y, items):
        return i + 1, y * 2, items.write(i, y)

    return tf.while_loop(lambda i, *_: i < n, body, (0, x, tf.TensorArray(F32, size, **options)))[2].stack()


def until_large(x, size=8, bound=None, **options):
    def body(i, y, items):
        return i + 1, y * 2, items.write(i, y)

    start = (0, x, tf.TensorArray(F32, size, **options))
    i, _, items = tf.while_loop(lambda i, y, _: tf.reduce_max(y) < 20, body, start, maximum_iterations=bound)
    return i, items.stack()


def push(x):
    start = (0, list_ops.empty_tensor_list([-1, 3], F32))
    _, items = tf.while_loop(
        lambda i, _: i < 3,
        lambda i, items: (i + 1, list_ops.tensor_list_push_back(items, x + tf.cast(i, F32))),
        start,
    )
    return list_ops.tensor_list_stack(items, F32)


def fibonacci(x):
    def body(i, items):
        return i + 1, items.write(i, items.read(i - 1) + items.read(i - 2))

    return tf.while_loop(lambda i, _: i < 5, body, (2, tf.TensorArray(F32, 5).write(0, x).write(1, -x * x)))[1].stack()


def every_other(x):
    def body(i, items):
        return i + 2, items.write(i, x * tf.cast(i, F32))

    return tf.while_loop(lambda i, _: i < 5, body, (0, tf.TensorArray(F32, 5)))[1].stack()


def branching(x):
    return tf.map_fn(lambda row: tf.cond(tf.reduce_sum(row) > 0, lambda: row * 2, lambda: -row), x)


def chase(table, start):
    """Follows links to the entry 0. From a bad link it would go round for ever."""
    return tf.while_loop(lambda i: tf.not_equal(i, 0), lambda i: [tf.gather(table, i)], [start])


def count_down(n):
    with tf.control_dependencies([tf.debugging.assert_non_negative(n)]):
        return tf.while_loop(lambda i: tf.not_equal(i, 0), lambda i: [i - 1], [tf.identity(n)])


def read_past(x, n):
    rows = tf.TensorArray(F32, 3).unstack(x)
    return tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, y + rows.read(i)), (0, x[0]))[1]


@tf.function
def with_break(x):
    total, items = x[0], tf.TensorArray(F32, tf.shape(x)[0])
    for i in tf.range(tf.shape(x)[0]):
        total += tf.abs(x[i])
        if tf.reduce_sum(total) > 32:
            break
        if i > 0:
            items = items.write(i, total)
    return total, items.stack()


@tf.function
def append(x):
    total, items = x[0], tf.TensorArray(F32, 0, dynamic_size=True)
    for row in x:
        total = tf.tanh(total + row)
        items = items.write(items.size(), total)
    return items.stack()


POSITIVE = given([[1, 2, 3], [0, 1, 1]])
CONVERTS = [
    Case("counted", repeat, [2, 3], ints(5)),
    Case("no_iteration", repeat, [3], ints(-4)),
    Case("by_data", halve, POSITIVE),
    Case("false_at_once", halve, given([0, 0])),
    Case(
        "map",
        lambda x: tf.map_fn(lambda row: (row * 2, row > 0), x, fn_output_signature=(F32, tf.bool)),
        [4, 2, 3],
    ),
    Case("nested_map", lambda x: tf.map_fn(lambda m: tf.map_fn(tf.reduce_sum, m), x), [4, 2, 3]),
    Case("scan", lambda x: tf.scan(lambda a, row: a * 0.5 + row, x), [4, 2, 3]),
    Case("scan_backwards", lambda x: tf.scan(lambda a, row: a * 0.5 + row, x, x[0], reverse=True), [4, 3]),
    Case("folds", lambda x: [fold(lambda a, row: a * 0.5 + row, x) for fold in (tf.foldl, tf.foldr)], [4, 3]),
    Case("slots_left_unset", record, [2, 3], ints(4)),
    Case("list_grows", lambda x: record(x, tf.shape(x)[0], 0, dynamic_size=True), [2, 3]),
    Case("stops_early", until_large, POSITIVE),
    Case("grows_until_it_stops", lambda x: until_large(x, 0, 10, dynamic_size=True), POSITIVE),
    Case("break", with_break, [5, 2, 3]),
    Case("append", append, [4, 2, 3]),
    Case("push", push, [2, 3]),
    Case("reads_its_own_list", fibonacci, [2, 3]),
    Case("carries_an_unwritten_list", every_other, [2, 3]),
    Case("branch_inside", branching, [4, 3]),
    Case("checks_hold", chase, ints([0, 2, 0, 1]), ints(3)),
    Case("reads_some_rows", read_past, [3, 2], ints(2)),
]
HANDS_BACK = [
    Case("writes_past_the_end", record, [3], ints(7)),
    Case("nothing_written", record, [3], ints(0)),
    Case("outruns_its_list", lambda x: until_large(x, 2), POSITIVE),
    Case("reads_past_the_end", read_past, [3, 2], ints(4)),
    Case("reads_far_past_the_end", read_past, [3, 2], ints(2**31 - 1)),
    Case("endless_after_a_bad_index", chase, ints([0, 9]), ints(1)),
    Case("endless_after_a_failed_assert", count_down, given(-1, "int64")),
]


def doubling(x):
    shapes = [tf.TensorShape([]), tf.TensorShape([None])]
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: [i + 1, tf.concat([y, y], 0)], [0, x], shapes)


REFUSES = [
    (Case("shape_changes", doubling, [2]), "may change its shape"),
    (
        Case("prefixes", lambda x: tf.map_fn(lambda i: tf.reduce_sum(x[:i]), tf.range(3), F32), [3]),
        "depends on the iteration",
    ),
    (Case("no_bound", lambda x: until_large(x, 0, dynamic_size=True), [3]), "set maximum_iterations"),
    (
        Case("unsupported", lambda x: tf.map_fn(lambda row: tf.math.erfinv(row), x), [2, 4]),
        r"Erfinv \(Erfinv\) in its body: no lowering rule",
    ),
]


@pytest.mark.parametrize("case", CONVERTS, ids=str)
def test_matches_tensorflow(case):
    check_converts(case)
    assert not any(why_not(node, "rtx") for node in case.graph(True) if node.bodies)


@pytest.mark.parametrize("case", HANDS_BACK, ids=str)
def test_hands_back(case):
    check_hands_back(case)


@pytest.mark.parametrize("case, reason", REFUSES, ids=str)
def test_refuses_with_reason(case, reason):
    check_refuses(case, reason)


def test_a_map_writes_through_a_scan_output():
    graph = Case("map", lambda x: tf.map_fn(tf.sin, x), [4, 3]).lower(dynamic=True).graph
    [loop] = [node for node in graph if node.op_type == "Loop"]
    assert {node.op_type for node in loop.attributes["body"].value} <= {"Gather", "Sin", "Add", "Identity"}
