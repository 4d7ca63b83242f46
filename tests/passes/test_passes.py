import collections

import numpy as np
import pytest
import tensorflow as tf

from tests.harness import Case, assert_close
from tests.models import convert_graph, dataflow_control, graph_def_of, random, run_graph_def, v1
from tftrt_py import optimize
from tftrt_py.errors import InvalidModel
from tftrt_py.passes.execute import run_graph


def ops_in(graph):
    return collections.Counter(node.op for node in graph if node.op not in ("Const", "_Arg"))


def simplified(graph_def, *fetches):
    return optimize(graph_def, fetches, ["inline", "fold"], verbose=False)


def test_calls_identities_and_constant_arithmetic_vanish():
    inner = tf.function(lambda x: tf.identity(x) * (tf.ones([3]) + 2))
    case = Case("", lambda x: tf.function(lambda y: inner(inner(y)))(x), [2, 3])
    assert ops_in(case.graph()) == {"Mul": 2}
    assert_close(run_graph(case.graph(), case.feeds()), case.run_tensorflow(case.feeds()))


def test_known_entries_of_a_dynamic_shape_are_followed():
    def flatten(x):
        shape = tf.shape(x)
        return tf.reshape(x, [shape[0], -1, shape[2] * 2])

    graph = Case("", flatten, [2, 4, 3]).graph(dynamic=True)
    assert graph.outputs[0].shape == (None, None, 6)
    assert "Mul" not in ops_in(graph)


def test_a_large_result_is_not_folded():
    graph = Case("", lambda x: x + tf.fill([1000, 1000], tf.constant(1.0) + 1), [1]).graph()
    assert ops_in(graph) == {"Fill": 1, "AddV2": 1}


def test_random_ops_and_file_reads_are_not_folded(tmp_path):
    (tmp_path / "f").write_text("a")
    graph_def = graph_def_of(lambda: (tf.random.normal([2], name="r"), tf.io.read_file(str(tmp_path / "f"), "t")))
    assert {"RandomStandardNormal", "ReadFile"} <= {node.op for node in simplified(graph_def, "r", "t").node}


def test_a_constant_that_raises_still_raises():
    graph_def = graph_def_of(lambda: tf.gather(tf.constant([1.0]), tf.constant(5), name="y"))
    with pytest.raises(tf.errors.InvalidArgumentError):
        run_graph_def(simplified(graph_def, "y"), ["y:0"], {})


def test_a_loop_whose_tensor_grows_loses_that_dimension():
    def grow(x):
        shapes = [tf.TensorShape([]), tf.TensorShape([None, 3])]
        return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.concat([y, y], 0)), [0, x], shapes)[1]

    case = Case("", grow, [2, 3])
    assert case.graph().outputs[0].shape == (None, 3)
    assert_close(run_graph(case.graph(), case.feeds()), case.run_tensorflow(case.feeds()))


@pytest.mark.parametrize("control", [dataflow_control, lambda: tf.name_scope("")], ids=["switch", "if"])
@pytest.mark.parametrize("training", [False, True])
def test_a_constant_predicate_leaves_only_its_branch(control, training):
    def build():
        x = v1.placeholder(tf.float32, [3], "x")
        with control():
            tf.identity(v1.cond(tf.identity(tf.constant(training)), lambda: tf.sin(x) + 1, lambda: tf.cos(x) * 2), "y")

    graph_def = graph_def_of(build)
    result = simplified(graph_def, "y")
    left = {node.op for node in result.node} - {"Const", "Identity", "Placeholder"}
    assert left == ({"Sin", "AddV2"} if training else {"Cos", "Mul"})
    feeds = {"x:0": random(3)}
    assert_close(run_graph_def(result, ["y:0"], feeds), run_graph_def(graph_def, ["y:0"], feeds))


def test_side_effects_keep_their_order_when_inlined():
    def build():
        counter = v1.get_variable("counter", initializer=1.0, use_resource=True)
        double = tf.function(lambda: counter.assign(counter * 2))
        increment = tf.function(lambda: counter.assign_add(3))

        @tf.function
        def both():
            counter.assign(5)
            double()
            increment()
            double()
            return counter + 0

        tf.identity(both(), "y")

    result = simplified(graph_def_of(build), "y")
    assert not result.library.function
    assert run_graph_def(result, ["y:0"], {}) == [26]


def test_a_call_inside_a_tensorflow_1_loop_stays_in_its_frame():
    step = tf.function(lambda x: x * tf.constant([2.0, 3.0]) + tf.random.uniform([], 1, 1))

    def build():
        x = v1.placeholder(tf.float32, [2], "x")
        with dataflow_control():
            tf.identity(v1.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, step(y)), [0, x])[1], "y")

    [result] = run_graph_def(simplified(graph_def_of(build), "y"), ["y:0"], {"x:0": [1, 1]})
    np.testing.assert_allclose(result, [15, 40])


def nested_calls(depth, calls_per_level):
    graph_def = graph_def_of(lambda: v1.placeholder(tf.float32, [1], "x"))
    for level in range(depth):
        function = graph_def.library.function.add(
            signature={
                "name": f"f{level}",
                "input_arg": [{"name": "a", "type": 1}],
                "output_arg": [{"name": "r", "type": 1}],
            }
        )
        source = "a"
        for index in range(calls_per_level if level else 0):
            function.node_def.add(name=f"call{index}", op=f"f{level - 1}", input=[source])
            source = f"call{index}:r:0"
        function.ret["r"] = source
    graph_def.node.add(name="y", op=f"f{depth - 1}", input=["x"])
    return graph_def


@pytest.mark.parametrize("depth, calls, message", [(2000, 1, "nest too deeply"), (40, 2, "The limit is 2,000,000")])
def test_a_graph_past_a_limit_is_refused_before_it_is_expanded(depth, calls, message):
    with pytest.raises(InvalidModel, match=message):
        convert_graph(nested_calls(depth, calls))


def test_a_graph_at_the_nesting_limit_converts():
    result, _ = convert_graph(nested_calls(100, 1))
    assert run_graph_def(result, ["y:0"], {"x:0": [3]}) == [3]
