import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework.graph_pb2 import GraphDef

from tests.models import dataflow_control, graph_def_of, run_graph_def, v1
from tftrt_py.errors import InvalidModel
from tftrt_py.graph.graphdef import read_graph, split_name
from tftrt_py.graph.library import Library


def parse(text):
    return text_format.Parse(text, GraphDef())


def round_trip(graph_def):
    return Library(graph_def).write_graph(read_graph(graph_def))


@tf.function
def branchy(x):
    first, second = tf.split(x, 2)
    return tf.cond(tf.reduce_sum(x) > 0, lambda: first + 1, lambda: second * 2)


def test_read_then_write_loses_nothing():
    def build():
        x = v1.placeholder(tf.float32, [4], "x")
        with tf.device("/device:GPU:1"), tf.control_dependencies([tf.no_op("first")]):
            y = tf.nn.top_k(branchy(x), name="y")
        with v1.colocate_with(y.values), dataflow_control():
            tf.while_loop(lambda i: i < 3, lambda i: i + 1, [y.indices[0]])

    graph_def = graph_def_of(build)
    graph_def.MergeFrom(
        parse("""
        node { name: "odd" op: "NotRegistered" input: "x" attr { key: "k" value { list { s: "\\377" } } }
               experimental_debug_info { original_node_names: "before" } }
        node { name: "after" op: "AlsoUnknown" input: "odd:3" input: "^first" }
        versions { min_consumer: 12 bad_consumers: 3 }
        library { gradient { function_name: "f" gradient_func: "g" } }
        """)
    )
    assert round_trip(graph_def) == graph_def


def test_a_function_survives_being_read_and_written():
    graph_def = graph_def_of(lambda: tf.identity(branchy(v1.placeholder(tf.float32, [4], "x")), "y"))
    library, graph = Library(graph_def), read_graph(graph_def)
    [call] = [node for node in graph if node.op.endswith("PartitionedCall")]
    call.bodies = {"f": library.template(call.attr("f")).copy()}
    rewritten = library.write_graph(graph, keep=())
    assert rewritten.library != graph_def.library
    for x in ([1, 2, 3, 4], [-1, -2, -3, -4]):
        np.testing.assert_array_equal(
            run_graph_def(rewritten, ["y:0"], {"x:0": x}), [branchy(tf.constant(x, "float32"))]
        )


def test_depth_needs_no_recursion():
    graph_def = parse('node { name: "n0" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }')
    for index in range(1, 20_000):
        graph_def.node.add(name=f"n{index}", op="Relu", input=[f"n{index - 1}"]).attr["T"].type = 1
    graph = read_graph(graph_def)
    assert [node.name for node in graph.copy().order()] == [node.name for node in graph_def.node]


@pytest.mark.parametrize("producer, shape", [(0, None), (21, None), (22, ())])
def test_an_old_placeholder_with_no_dimensions_has_an_unknown_rank(producer, shape):
    graph_def = parse("""node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
                                attr { key: "shape" value { shape {} } } }""")
    graph_def.versions.producer = producer
    assert read_graph(graph_def).find("x").outputs[0].shape == shape


@pytest.mark.parametrize(
    "text, message",
    [
        ('node { name: "a" op: "NoOp" } node { name: "a" op: "NoOp" }', "Two nodes are named 'a'"),
        ('node { name: "a" op: "Relu" input: "b" }', "'a' reads 'b', which is not in the graph"),
        ('node { name: "a" op: "NoOp" input: "^b" }', "reads '\\^b'"),
        ('node { name: "a" op: "Relu" input: "a:1" }', "reads 'a:1'"),
        ('node { name: "a" op: "Relu" input: "b" } node { name: "b" op: "Relu" input: "a" }', "a.*b|b.*a"),
    ],
)
def test_a_malformed_graph_is_named(text, message):
    with pytest.raises(InvalidModel, match=message):
        read_graph(parse(text)).order()


def test_split_name():
    assert list(map(split_name, ["x", "x:0", "a/b:12", "^x"])) == [("x", 0), ("x", 0), ("a/b", 12), ("x", -1)]
