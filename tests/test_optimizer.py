import re
from pathlib import Path

import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

import tftrt_py
from tests.harness import assert_close
from tests.models import assert_same_graph_answers, counting, graph_def_of, random, v1
from tftrt_py.lowering.registry import RULES

FEEDS = {"x:0": random(2, 32)}


def build():
    x = v1.placeholder(tf.float32, [None, 32], "x")
    hidden = tf.function(lambda a: tf.nn.relu(tf.nn.bias_add(a @ (tf.ones([32, 32]) / 32), tf.ones([32]))))(x)
    tf.sin(x, "unused")
    return x, tf.tanh(hidden, "y")


def ops_of(graph_def):
    return {node.op for node in graph_def.node} - {"Const", "Placeholder", "Identity"}


def test_passes_run_in_order_and_each_is_printed(capsys):
    graph_def = graph_def_of(build)
    before = graph_def.SerializeToString(deterministic=True)
    names = ["inline", "prune", "constfold", "tensorrt"]
    result = tftrt_py.optimize(graph_def, ["y"], names, minimum_segment_size=1)
    rows = re.findall(r"^(\w+) +(\d+) -> +(\d+) nodes +[\d.]+ s$", capsys.readouterr().out, re.MULTILINE)
    assert [row[0] for row in rows] == names
    assert (int(rows[0][1]), int(rows[-1][2])) == (len(graph_def.node), len(result.node))
    assert ops_of(result) == {"TRTEngineOpV2", "If"}
    assert graph_def.SerializeToString(deterministic=True) == before
    assert_same_graph_answers(graph_def, result, ["y:0"], FEEDS)


@pytest.mark.parametrize("listed", ["", 'optimizers: ["function", "constfold", "TensorRTOptimizer", "constfold"]'])
def test_a_rewriter_config_as_tf_trt_users_wrote_it(listed):
    config = text_format.Parse(
        listed
        + """ custom_optimizers { name: "TensorRTOptimizer"
              parameter_map { key: "minimum_segment_size" value { i: 2 } }
              parameter_map { key: "precision_mode" value { s: "FP32" } }
              parameter_map { key: "is_dynamic_op" value { b: true } } }""",
        RewriterConfig(),
    )
    with tf.Graph().as_default() as graph:
        x, y = build()
        meta = v1.train.export_meta_graph()
        meta.signature_def["serve"].CopyFrom(v1.saved_model.predict_signature_def({"x": x}, {"y": y}))
    result = tftrt_py.optimize(meta, optimizers=config, verbose=False)
    assert ops_of(result) == {"TRTEngineOpV2", "If"}
    assert_same_graph_answers(graph.as_graph_def(), result, ["y:0"], FEEDS)


def test_a_graph_with_variables_keeps_its_initializer():
    def stateful():
        kernel = v1.get_variable("kernel", initializer=random(32, 32))
        tf.tanh(v1.placeholder(tf.float32, [None, 32], "x") @ kernel, "y")
        v1.global_variables_initializer()

    graph_def, results = graph_def_of(stateful), []
    optimized = tftrt_py.optimize(graph_def, "y", "fold, constfold, tensorrt", minimum_segment_size=1, verbose=False)
    for version, calls in ((graph_def, 0), (optimized, 1)):
        with v1.Session(graph=tf.Graph()) as session, counting(calls):
            tf.import_graph_def(version, name="")
            session.run("init")
            results.append(session.run(["y:0"], FEEDS))
    assert_close(*results)


def test_an_unknown_pass_is_refused_before_any_runs():
    def fail(graph_def, fetches):
        raise AssertionError

    with pytest.raises(tftrt_py.InvalidOption, match="Did you mean 'constfold'"):
        tftrt_py.optimize(graph_def_of(build), "y", [fail, "constfld"])


def test_the_documented_rule_and_pass(monkeypatch):
    monkeypatch.setitem(RULES, "Xdivy", RULES.get("Xdivy"))
    page = (Path(__file__).parents[1] / "docs/extending.md").read_text()
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, scope)
    assert "Xdivy" not in ops_of(scope["optimized"])
    assert RULES["Xdivy"].function is scope["xdivy"]
    feeds = {"x:0": [0.0, 1.0, -2.0], "y:0": [0.0, 4.0, 8.0]}
    assert_same_graph_answers(scope["graph_def"], scope["optimized"], ["z:0"], feeds, engine_calls=1)
