import contextlib

import numpy as np
import pytest
import tensorflow as tf

import tftrt_py
from tests.harness import assert_close
from tests.models import (
    TESTDATA,
    assert_same_graph_answers,
    convert,
    convert_graph,
    counting,
    dataflow_control,
    graph_def_of,
    random,
    run_graph_def,
    v1,
)
from tftrt_py.errors import BuildError, Unsupported
from tftrt_py.lowering.registry import FLOATS, RULES, Rule
from tftrt_py.tf.files import read_graph_def
from tftrt_py.tf.python_op import register_op


def layer(x, name=None, seed=0):
    width = x.shape[-1] if x.shape.rank else 32
    return tf.tanh(tf.matmul(x, random(width, 32, seed=seed) / 6) + 1, name)


def barrier(x):
    """An op with no lowering rule."""
    return tf.math.bessel_i0e(x)


def placeholder(name="x", shape=(None, 32)):
    return v1.placeholder(tf.float32, shape, name)


def mlp():
    return graph_def_of(lambda: layer(barrier(layer(placeholder(), "hidden")), "y", seed=1))


@pytest.mark.parametrize("suffix", [".pb", ".pbtxt"])
def test_a_file_converts_to_one_file_with_plans(tmp_path, suffix):
    tf.io.write_graph(mlp(), str(tmp_path), f"model{suffix}", as_text=suffix == ".pbtxt")
    target, report = convert(tmp_path / f"model{suffix}", samples=[{"x": random(2, 32)}], backend="auto")
    summary = report.to_dict()
    assert (summary["nodes_total"], summary["nodes_converted"]) == (7, 6)
    assert [(r["op"], r["reason"]) for r in summary["refused"]] == [("BesselI0e", "no lowering rule for this op")]
    assert [engine["tensorrt_plan_bytes"] > 0 for engine in summary["engines"]] == [True, True]
    assert "x [1..32, 32]" in str(report)
    assert_same_graph_answers(mlp(), read_graph_def(target), ["y:0"], {"x:0": random(5, 32, seed=3)}, engine_calls=2)


def test_the_same_input_gives_the_same_bytes():
    first, second = (convert_graph(mlp())[0].SerializeToString(deterministic=True) for _ in range(2))
    assert first == second


def test_static_shapes_are_kept():
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(convert_graph(mlp())[0], name="")
    assert graph.get_tensor_by_name("y:0").shape.as_list() == [None, 32]


def test_given_shapes_reach_an_engine_in_mid_graph():
    graph_def = graph_def_of(lambda: layer(barrier(tf.tile(placeholder(), [3, 1])), "y"))
    _, report = convert_graph(graph_def, shapes={"x:0": ([2, 32], [4, 32], [100, 32])}, backend="tensorrt")
    profiles = sorted(list(engine.profiles[0].values()) for engine in report.engines)
    assert profiles == [[[[2, 32], [4, 32], [100, 32]]], [[[6, 32], [12, 32], [300, 32]]]]


def test_exclusions():
    _, report = convert_graph(mlp(), exclude_nodes="hidden", exclude_ops=["MatMul", "Conv3D"])
    assert sorted(node.node for node in report.refused) == [
        "MatMul",
        "MatMul_1",
        "bessel_i0e/BesselI0e",
        "hidden",
    ]
    for options, message in [
        ({"exclude_nodes": "hiden"}, "Did you mean 'hidden'"),
        ({"exclude_ops": "Matmul"}, "'MatMul'"),
    ]:
        with pytest.raises(tftrt_py.InvalidOption, match=message):
            convert_graph(mlp(), **options)


def test_the_default_makes_no_engine_that_cannot_pay_for_its_call():
    _, small = convert_graph(mlp(), [{"x": random(1, 32)}], minimum_segment_size=None)
    _, large = convert_graph(mlp(), [{"x": random(100_000, 32)}], minimum_segment_size=None)
    _, sized = convert_graph(mlp(), [{"x": random(1, 32)}], minimum_segment_size=3)
    assert [len(report.engines) for report in (small, large, sized)] == [0, 2, 2]
    assert any("too little work" in node.reason for node in small.refused)


@pytest.mark.parametrize("control_flow", [contextlib.nullcontext, dataflow_control])
@pytest.mark.parametrize("side, engines", [(8, 0), (256, 1)])
def test_an_engine_in_a_loop_needs_more_work_to_pay(control_flow, side, engines):
    def step(x):
        for seed in range(2):
            x = tf.nn.relu(tf.nn.conv2d(x, random(3, 3, 8, 8, seed=seed) / 8, 1, "SAME"))
        return barrier(x)

    def planned(function):
        with control_flow():
            graph_def = graph_def_of(lambda: tf.identity(function(placeholder(shape=(1, side, side, 8))), "y"))
        return len(tftrt_py.plan(graph_def).engines)

    def loop(x):
        return v1.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, step(x)), (0, x))[1]

    assert (planned(step), planned(loop)) == (1, engines)


def towers():
    x = placeholder()
    wide = tf.matmul(tf.tanh(x), random(32, 512))
    tf.concat([barrier(layer(x)), barrier(wide)], 1, "y")


def test_independent_segments_merge_unless_told_not_to():
    graph_def = graph_def_of(towers)
    for merges, engines in ((True, 2), (False, 3)):
        converted, _ = convert_graph(graph_def, merge_segments=merges)
        assert_same_graph_answers(graph_def, converted, ["y:0"], {"x:0": random(3, 32)}, engine_calls=engines)


def test_max_engines_keeps_the_most_work_and_reports_the_rest():
    _, report = convert_graph(graph_def_of(towers), merge_segments=False, max_engines=1)
    assert [engine.nodes for engine in report.engines] == [["Tanh", "MatMul"]]
    assert sum("max_engines" in node.reason for node in report.refused) == 4


def test_one_output_can_still_be_fetched_without_the_inputs_of_another():
    def build():
        logits = layer(placeholder(), "logits")
        tf.reduce_sum(logits * placeholder("labels"), name="loss")
        layer(placeholder("other"), "unrelated")

    graph_def = graph_def_of(build)
    converted, _ = convert_graph(graph_def, outputs="logits, loss, unrelated")
    assert_same_graph_answers(graph_def, converted, ["logits:0"], {"x:0": random(2, 32)}, engine_calls=1)
    assert_same_graph_answers(graph_def, converted, ["unrelated:0"], {"other:0": random(2, 32)}, engine_calls=1)


def test_feeds_in_mid_graph_and_outputs_of_one_node():
    def build():
        tf.nn.top_k(layer(layer(placeholder(), "middle"), seed=1), 3, name="top")

    graph_def = graph_def_of(build)
    converted, _ = convert_graph(graph_def, inputs=["middle:0"], outputs=["top:1"])
    assert_same_graph_answers(graph_def, converted, ["top:0", "top:1"], {"middle:0": random(2, 32)})
    assert_same_graph_answers(graph_def, converted, ["top:1"], {"x:0": random(2, 32)})


def test_a_placeholder_with_a_default_can_still_be_fed():
    graph_def = graph_def_of(lambda: layer(placeholder() * v1.placeholder_with_default(2.0, [], "scale"), "y"))
    converted, _ = convert_graph(graph_def, [{"x": random(1, 32)}])
    for extra in ({}, {"scale:0": 5.0}):
        assert_same_graph_answers(graph_def, converted, ["y:0"], {"x:0": random(2, 32)} | extra)


def test_an_unknown_rank_is_taken_from_the_samples_and_guarded():
    def build():
        x = placeholder(shape=None)
        tf.reduce_sum(tf.tanh(x) * tf.cast(tf.rank(x), tf.float32), tf.rank(x) - 1, name="y")

    graph_def = graph_def_of(build)
    assert "samples would supply it" in convert_graph(graph_def)[1].refused[0].reason
    for options in ({}, {"exclude_ops": "Rank"}):
        converted, _ = convert_graph(graph_def, [{"x": random(2, 3)}], **options)
        assert_same_graph_answers(graph_def, converted, ["y:0"], {"x:0": random(4, 5)})
        assert_same_graph_answers(
            graph_def, converted, ["y:0"], {"x:0": random(4, 5, 6)}, engine_calls=0, fallback_calls=1
        )


def test_a_constant_that_rests_on_a_guess_is_guarded():
    def build():
        rank = tf.rank(placeholder("other", None))
        tf.multiply(layer(placeholder()), tf.cast(rank, tf.float32), "y")

    graph_def = graph_def_of(build)
    converted, _ = convert_graph(graph_def, [{"x": random(1, 32), "other": random(2)}], exclude_ops="Rank")
    feeds = {"x:0": random(2, 32), "other:0": random(2, 2, 2)}
    assert_same_graph_answers(graph_def, converted, ["y:0"], feeds, engine_calls=0, fallback_calls=1)


@pytest.mark.parametrize("control", [dataflow_control, contextlib.nullcontext])
def test_the_inside_of_a_loop_that_cannot_convert_does(control):
    def build():
        x, weights = layer(placeholder()), tf.constant(random(32, 32) / 6)

        def body(i, y):
            step = v1.cond(i < 2, lambda: tf.matmul(y, weights), lambda: layer(y, seed=2))
            return i + 1, barrier(step + x)

        with control():
            result = v1.while_loop(lambda i, _: i < 4, body, [0, tf.zeros_like(x)])[1]
        layer(result + x, "y")

    graph_def = graph_def_of(build)
    converted, report = convert_graph(graph_def, [{"x": random(2, 32)}])
    assert not any(node.op == "MatMul" for node in report.refused)
    assert_same_graph_answers(graph_def, converted, ["y:0"], {"x:0": random(3, 32, seed=4)})


def test_control_dependencies_hold_across_an_engine():
    def build():
        state = v1.get_variable("state", initializer=tf.zeros([1, 32]), use_resource=True)
        with tf.control_dependencies([state.initializer]):
            before = state.read_value()
        y = layer(before + placeholder())
        with tf.control_dependencies([y]):
            write = state.assign(tf.ones([1, 32]))
        with tf.control_dependencies([write]):
            tf.add(layer(placeholder("z")), y + state.read_value(), "y")

    graph_def = graph_def_of(build)
    converted, _ = convert_graph(graph_def, outputs="y")
    assert_same_graph_answers(graph_def, converted, ["y:0"], {"x:0": random(2, 32), "z:0": random(2, 32, seed=1)})


def test_a_pinned_device_is_kept():
    def build():
        with tf.device("/device:GPU:0"):
            layer(placeholder(), "y")

    graph_def = graph_def_of(build)
    converted, _ = convert_graph(graph_def, [{"x": random(1, 32)}])
    assert [node.device for node in converted.node if node.op == "TRTEngineOpV2"] == ["/device:GPU:0"]
    assert_same_graph_answers(graph_def, converted, ["y:0"], {"x:0": random(2, 32)})


def test_a_failed_assert_is_still_an_error():
    def build():
        x = placeholder()
        with tf.control_dependencies([tf.debugging.assert_less(x, 100.0, "too large")]):
            layer(x, "y")

    graph_def = graph_def_of(build)
    converted, report = convert_graph(graph_def)
    assert (len(report.engines), report.refused) == (1, [])
    assert_same_graph_answers(graph_def, converted, ["y:0"], {"x:0": random(2, 32)})
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        run_graph_def(converted, ["y:0"], {"x:0": random(2, 32) + 200})


def test_a_custom_op_is_named_until_it_is_registered_and_then_stays_in_tensorflow():
    graph_def = mlp()
    [node] = [node for node in graph_def.node if node.op == "BesselI0e"]
    node.op = "TftrtTestNegate"
    node.ClearField("attr")
    node.attr["_output_shapes"].list.shape.append(tf.TensorShape([None, 32]).as_proto())
    with pytest.raises(tftrt_py.InvalidModel, match=r"TftrtTestNegate.*--op_library"):
        convert_graph(graph_def)

    def negate(call):
        x = call.input(0, np.dtype(np.float32))
        call.allocate(0, tf.float32.as_datatype_enum, x.dtype, x.shape)[...] = -x

    register_op(node.op, ["x: float"], ["y: float"], [], lambda _: negate)
    converted, report = convert_graph(graph_def, [{"x": random(1, 32)}])
    assert [refused.op for refused in report.refused] == [node.op]
    assert_same_graph_answers(graph_def, converted, ["y:0"], {"x:0": random(2, 32)}, engine_calls=2)


def with_rule(monkeypatch, op, function):
    convert_graph(mlp())  # The real rules load on first use.
    monkeypatch.setitem(RULES, op, Rule(function, FLOATS))


def test_a_segment_that_disagrees_stays_in_tensorflow(monkeypatch):
    with_rule(monkeypatch, "Sin", lambda b, node: b.op("Cos", b.value(node.inputs[0])))
    graph_def = graph_def_of(lambda: tf.argmax(barrier(layer(barrier(tf.sin(placeholder() * 2)))), 1, name="y"))
    converted, report = convert_graph(graph_def, [{"x": random(2, 32)}])
    assert {node.op for node in report.refused if "differs from TensorFlow" in node.reason} == {"Mul", "Sin"}
    assert_same_graph_answers(graph_def, converted, ["y:0"], {"x:0": random(3, 32)}, engine_calls=2)


def test_a_segment_that_is_refused_only_as_a_whole_stays_in_tensorflow(monkeypatch):
    def sine(b, node):
        if b.nodes:
            raise Unsupported("it comes after another op")
        return b.op("Sin", b.value(node.inputs[0]))

    with_rule(monkeypatch, "Sin", sine)
    graph_def = graph_def_of(lambda: layer(barrier(tf.sin(placeholder() * 2)), "y"))
    converted, report = convert_graph(graph_def)
    assert {node.op for node in report.refused if "after another op" in node.reason} == {"Mul", "Sin"}
    assert_same_graph_answers(graph_def, converted, ["y:0"], {"x:0": random(3, 32)}, engine_calls=1)


def test_a_node_that_tensorrt_refuses_splits_its_segment(monkeypatch):
    if tftrt_py.runtime.build.installed_flavour() is None:
        pytest.skip("no TensorRT can build here")
    with_rule(monkeypatch, "MatrixDeterminant", lambda b, node: b.op("Det", b.value(node.inputs[0])))
    graph_def = graph_def_of(lambda: tf.tanh(tf.linalg.det(tf.tanh(placeholder(shape=[2, 3, 3]))), "y"))
    converted, report = convert_graph(graph_def, backend="auto")
    assert [(node.op, node.reason[:24]) for node in report.refused] == [
        ("MatrixDeterminant", "TensorRT cannot build it")
    ]
    assert [engine.tensorrt_plan_bytes > 0 for engine in report.engines] == [True, True]
    assert_same_graph_answers(graph_def, converted, ["y:0"], {"x:0": random(2, 3, 3)}, engine_calls=2)


def test_a_failed_build_is_reported_and_the_model_still_works(monkeypatch):
    def fail(record, blobs):
        raise BuildError("no tactic")

    monkeypatch.setattr("tftrt_py.conversion.building.build_plan", fail)
    converted, report = convert_graph(mlp(), backend="auto")
    assert "no TensorRT plan: no tactic" in str(report)
    assert_same_graph_answers(mlp(), converted, ["y:0"], {"x:0": random(2, 32)})
    with pytest.raises(BuildError, match="no tactic"):
        convert_graph(mlp(), backend="tensorrt")


def test_a_detector_that_finds_nothing_keeps_its_heavy_engine():
    def build():
        scores = layer(placeholder())
        found = tf.unique(tf.boolean_mask(tf.reshape(scores, [-1]), tf.reshape(scores, [-1]) > 2))[0]
        tf.add(tf.reduce_sum(found), layer(barrier(scores), seed=1), "y")

    graph_def = graph_def_of(build)
    converted, report = convert_graph(graph_def, [{"x": random(2, 32)}], exclude_ops="Where")
    assert not any(node.op == "MatMul" for node in report.refused)
    assert_same_graph_answers(graph_def, converted, ["y:0"], {"x:0": random(3, 32)})


@pytest.mark.parametrize("wanted, engines", [(0, 2), (1000, 0)])
def test_min_speedup_keeps_only_the_winners(wanted, engines):
    _, report = convert_graph(mlp(), [{"x": random(2, 32)}], min_speedup=wanted)
    assert [engine.speedup > 0 for engine in report.engines] == [True] * engines
    assert sum("min_speedup" in node.reason for node in report.refused) == 6 - 3 * engines


def test_a_graph_past_two_gigabytes_is_refused_with_a_way_forward(monkeypatch):
    monkeypatch.setattr("tftrt_py.tf.graphdef_model.MAX_PROTO_BYTES", 5000)
    with pytest.raises(tftrt_py.InvalidModel, match=r"2 GB\. Convert a SavedModel"):
        convert_graph(mlp())


def test_converting_again_and_restoring(tmp_path):
    (tmp_path / "model.pb").write_bytes(mlp().SerializeToString())
    once, _ = convert(tmp_path / "model.pb")
    twice, report = convert(once)
    assert report.nodes_converted == 6
    feeds = {"x:0": random(2, 32)}
    assert_same_graph_answers(mlp(), read_graph_def(twice), ["y:0"], feeds, engine_calls=2)
    tftrt_py.restore(twice, tmp_path / "plain.pb")
    assert b"TRT" not in (tmp_path / "plain.pb").read_bytes()
    restored = run_graph_def(read_graph_def(tmp_path / "plain.pb"), ["y:0"], feeds)
    np.testing.assert_array_equal(restored, run_graph_def(mlp(), ["y:0"], feeds))


def test_a_graph_from_the_old_tf_trt_converts_afresh():
    converted, report = convert_graph(read_graph_def(TESTDATA / "legacy/frozen_trt.pb"))
    assert (len(report.engines), report.refused) == (1, [])
    arrays = np.load(TESTDATA / "legacy/io.npz")
    with counting(1):
        assert_close(run_graph_def(converted, ["y:0"], {"x:0": arrays["x"]}), [arrays["y"]])
