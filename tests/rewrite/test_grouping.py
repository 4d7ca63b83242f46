import pytest
import tensorflow as tf

from tests.models import dataflow_control, graph_def_of, v1
from tftrt_py import InvalidOption, segment_graph

STRATEGIES = ["contraction", "forward", "pairwise"]


def adders(description):
    """In "2=0+1", node 2 adds nodes 0 and 1. f is a Placeholder."""

    def build():
        nodes = {"f": v1.placeholder(tf.float32, name="f")}
        for item in description.split():
            name, left, right = item.replace("=", "+").split("+")
            nodes[name] = tf.add(nodes[left], nodes[right], name)

    return graph_def_of(build)


def groups(graph_def, refused="", **options):
    found = segment_graph(graph_def, lambda node: node.name not in refused.split(), **options)
    return {frozenset(group) for group in found}


def sets(*texts):
    return {frozenset(text.split()) for text in texts}


SIMPLE = "0=f+f 1=f+f 2=0+1 3=0+2 4=2+2"


@pytest.mark.parametrize(
    "description, refused, expected",
    [
        ("", "", sets()),
        (SIMPLE, "", sets("0 1 2 3 4")),
        (SIMPLE, "2", sets()),
        ("0=f+f 1=f+f 7=f+f 2=0+1 5=2+7 8=7+7 3=0+2 4=2+5 6=5+8", "5", sets("6 8", "0 1 2 3")),
        ("0=f+f 1=0+0 2=1+1 3=2+2 4=0+0 5=4+4 6=5+5 7=3+6", "2", sets("3 4 5 6 7", "0 1")),
    ],
)
def test_reference_cases(description, refused, expected):
    graph_def = adders(description)
    before = graph_def.SerializeToString(deterministic=True)
    assert groups(graph_def, refused) == expected
    assert graph_def.SerializeToString(deterministic=True) == before


@pytest.mark.parametrize("strategy, expected", [("forward", "A B"), ("pairwise", "B C")])
def test_diamond(strategy, expected):
    assert groups(adders("A=f+f B=A+A D=A+A C=B+D"), "D", strategy=strategy) == sets(expected)


def test_exclusion_by_name_tensor_and_glob():
    graph_def = adders("a0=f+f a1=a0+a0 b0=a1+a1 c0=b0+b0 c1=c0+c0")
    assert (
        groups(graph_def, exclude_nodes=["b0"]) == groups(graph_def, exclude_nodes=["b0:0"]) == sets("a0 a1", "c0 c1")
    )
    assert groups(graph_def, exclude_nodes=["a*"]) == sets("b0 c0 c1")
    with pytest.raises(InvalidOption, match=r"'B0'\. Did you mean 'b0'"):
        groups(graph_def, exclude_nodes=["B0"])


def test_pass_through_nodes_do_not_count():
    graph_def = graph_def_of(lambda: tf.stop_gradient(tf.identity(tf.abs(v1.placeholder(tf.float32)))))
    assert groups(graph_def) == set()
    assert groups(graph_def, minimum_segment_size=1) == sets("Abs Identity StopGradient")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_stateful_ops_and_other_devices_stay_apart(strategy):
    def build():
        x = tf.abs(v1.placeholder(tf.int32, [1], "x"), "a")
        y = tf.raw_ops.RandomUniform(shape=x, dtype=tf.float32, name="random")
        with tf.device("/cpu:0"):
            y = tf.abs(y, "b")
        with tf.device("/device:CPU:0"):
            y = tf.abs(y, "c")
        with tf.device("/device:GPU:0"):
            tf.abs(y, "d")

    assert groups(graph_def_of(build), minimum_segment_size=1, strategy=strategy) == sets("a", "b c", "d")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_nodes_that_can_be_dead_apart_stay_apart(strategy):
    def build():
        x, p, q = (v1.placeholder(dtype) for dtype in (tf.float32, tf.bool, tf.bool))
        always = tf.abs(x, "always")
        on_p = tf.abs(tf.raw_ops.Switch(data=x, pred=p)[1], "on_p")
        on_q = tf.abs(tf.raw_ops.Switch(data=x, pred=q)[1], "on_q")
        tf.add(always, on_p, "also_on_p")
        tf.add(on_p, on_q, "on_both")

    found = groups(graph_def_of(build), minimum_segment_size=1, strategy=strategy)
    assert found == sets("always", "on_p also_on_p", "on_q", "on_both")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_group_never_spans_a_loop(strategy):
    def build():
        before = tf.abs(v1.placeholder(tf.float32, []), "before")
        with dataflow_control():
            # `before` reaches the loop's result only through a back edge.
            result = v1.while_loop(lambda y: y < 9, lambda y: tf.abs(y + before, "inside"), [tf.constant(0.0)])
        tf.add(result, before, "after")

    found = segment_graph(
        graph_def_of(build),
        lambda node: node.op in ("Abs", "AddV2"),
        minimum_segment_size=1,
        strategy=strategy,
    )
    assert {frozenset(group) for group in found} == sets("before", "while/add while/inside", "after")
