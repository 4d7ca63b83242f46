import pytest
import tensorflow as tf

from tests.harness import Case, assert_close, check_converts, check_hands_back, check_refuses, given
from tftrt_py.runtime.build import build_plan, installed_flavour
from tftrt_py.runtime.engine import Engine


def cond(x, flag):
    return tf.cond(flag, lambda: [x * 2, tf.sin(x)], lambda: [x, tf.ones_like(x)])


def switch(x, index):
    return tf.switch_case(index, [lambda: x + 1, lambda: x * x, lambda: -x])


def stateful_switch(x, index):
    return tf.switch_case(index, [lambda: tf.debugging.check_numerics(x, "x"), lambda: -x])


def guarded(x):
    with tf.control_dependencies([tf.debugging.assert_positive(x)]):
        return tf.sqrt(x)


def gather_if(x, index, flag):
    return tf.cond(flag, lambda: tf.gather(x, index), lambda: x[0])


def write_if(x, flag):
    items = tf.TensorArray(tf.float32, 3).write(0, x)
    return tf.cond(flag, lambda: items.write(2, x * 2), lambda: items).stack()


def nested(x, flag):
    return tf.cond(flag, lambda: tf.cond(tf.reduce_sum(x) > 0, lambda: x + 1, lambda: x - 1), lambda: x)


YES, NO = given(True, "bool"), given(False, "bool")
CONVERTS = [
    Case("then", cond, [2, 3], YES),
    Case("else", cond, [2, 3], NO),
    Case("nested", nested, [3], YES),
    Case("nested_classic", nested, [2, 3], YES, flavour="classic"),
    Case("sizes_differ", lambda x, flag: tf.cond(flag, lambda: x[:1], lambda: x), [2, 3], YES),
    *(Case(f"case_{i}", switch, [3], given(i, "int32")) for i in (-1, 0, 1, 7)),
    Case("stateful_case", stateful_switch, [3], given(0, "int32")),
    Case("assert_holds", guarded, given([[1, 2], [3, 4]])),
    Case("bad_index_in_other_branch", gather_if, [2, 3], given(5, "int32"), NO),
    Case("list_written", write_if, [2, 3], YES),
    Case("list_kept", write_if, [3], NO),
]


@pytest.mark.parametrize("case", CONVERTS, ids=str)
def test_matches_tensorflow(case):
    check_converts(case)


@pytest.mark.parametrize(
    "case",
    [
        Case("assert_fails", guarded, given([1, -2])),
        Case("bad_index", gather_if, [2, 3], given(5, "int32"), YES),
    ],
    ids=str,
)
def test_a_failed_check_in_a_branch_hands_the_call_back(case):
    check_hands_back(case)


def padded_if_wide(x):
    margin = tf.shape(x)[1] - tf.shape(x)[0]
    return tf.tanh(tf.cond(margin > 0, lambda: tf.pad(x, [[margin, 0], [0, 0], [0, 0]]), lambda: x))


def doubled_or_dropped(x):
    return tf.tanh(tf.cond(x[0, 0, 0] > 0, lambda: tf.concat([x, x], 0), lambda: x[1:]))


@pytest.mark.parametrize("function", [padded_if_wide, doubled_or_dropped])
def test_branches_of_different_shapes_build_for_a_range_of_shapes(function):
    case = Case("uneven", function, [2, 4, 3])
    record, blobs = case.record(dynamic=True)
    for shape in ([1, 4, 3], [2, 4, 3], [5, 4, 3]):
        feeds = Case("other", function, shape).feeds()
        assert_close(Engine(record, blobs).run(feeds), case.run_tensorflow(feeds, dynamic=True))
    if installed_flavour() == case.flavour:
        assert build_plan(record, blobs)[0].size > 0


@pytest.mark.parametrize(
    "case",
    [
        Case("if", nested, [2, 3], YES),
        Case(
            "case",
            lambda x, i: tf.switch_case(i, [lambda: tf.sin(x), lambda: -x, lambda: x]),
            [2, 3],
            given(0, "int32"),
        ),
    ],
    ids=str,
)
def test_rtx_refuses_nested_branches_of_dynamic_shape(case):
    check_refuses(case, "cannot nest branches", dynamic=True)


def test_branches_of_one_shape_keep_it():
    case = Case("even", lambda x, flag: tf.cond(flag, lambda: tf.tanh(x), lambda: x * 2), [2, 3], YES)
    assert "Reshape" not in {node.op_type for node in case.lower(dynamic=True).graph}


def test_an_assert_guard_needs_no_if():
    case = Case("guard", guarded, [3])
    assert any(node.bodies for node in case.graph())
    assert "If" not in {node.op_type for node in case.lower().graph}


def test_a_refusal_names_the_node_in_the_branch():
    case = Case("unique", lambda x, f: tf.cond(f, lambda: tf.unique(x)[0], lambda: x), [4], YES)
    check_refuses(case, r"Unique \(Unique\) in its body: no lowering rule")
