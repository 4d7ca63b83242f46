import pytest
import tensorflow as tf

import tftrt_py
from tests.harness import assert_close
from tests.models import (
    assert_same_answers,
    convert,
    counting,
    random,
    save,
    save_v1,
    v1,
)

X = random(3, 32, seed=7)
CALL = [("serving_default", {"x": X})]


def test_a_tensorflow_1_model_that_was_saved_again_converts_again(tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [None, 32])
        return {"serving_default": ({"x": x}, {"y": tf.tanh(x @ v1.get_variable("kernel", [32, 32]))})}

    source = save_v1(tmp_path / "m", build)
    loaded = tftrt_py.load(convert(source)[0])
    assert_same_answers(source, convert(save(loaded, tmp_path / "again", loaded.signatures))[0], CALL)


def test_one_output_of_a_tensorflow_1_signature_needs_only_its_own_inputs(tmp_path):
    def build():
        x, labels = (v1.placeholder(tf.float32, [None, 32], name) for name in ("x", "labels"))
        y = tf.tanh(x @ v1.get_variable("kernel", [32, 32]), "y")
        return {"serving_default": ({"x": x, "labels": labels}, {"y": y, "loss": tf.reduce_sum(y * labels)})}

    source = save_v1(tmp_path / "m", build)
    results = []
    for path, calls in ((source, 0), (convert(source)[0], 1)):
        with v1.Session(graph=tf.Graph()) as session, counting(calls):
            v1.saved_model.load(session, ["serve"], str(path))
            results.append(session.run(["y:0"], {"x:0": X}))
    assert_close(*results)


def test_a_variable_that_the_saver_skips_does_not_stop_the_load(tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [None, 32])
        v1.get_variable("unsaved", [1])
        return {"serving_default": ({"x": x}, {"y": tf.tanh(x @ v1.get_variable("kernel", [32, 32]))})}

    source = save_v1(tmp_path / "m", build, saver=lambda: v1.train.Saver(v1.global_variables("kernel")))
    assert_same_answers(source, convert(source)[0], CALL)


def v1_network(use_resource, vocabulary=None):
    serialized = v1.placeholder(tf.string, [None])
    x = tf.identity(tf.io.parse_example(serialized, {"x": tf.io.FixedLenFeature([32], tf.float32)})["x"])
    with v1.variable_scope("", use_resource=use_resource):
        kernel = v1.get_variable("kernel", [32, 32], partitioner=v1.fixed_size_partitioner(2))
        bias, count = v1.get_variable("bias", [32]), v1.get_variable("count", initializer=0.0)
    features = tf.tanh(tf.matmul(x, kernel) + bias)
    labels = v1.placeholder(tf.float32, [None, 32])
    loss = tf.reduce_sum(tf.square(features - labels))
    v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
    v1.summary.scalar("loss", loss)
    signatures = {
        "serving_default": ({"x": x}, {"y": features}),
        "parse": ({"examples": serialized}, {"y": features}),
        "loss": ({"x": x, "labels": labels}, {"loss": loss}),
        "count": ({"x": x}, {"y": features + v1.assign_add(count, 1.0)}),
    }
    if vocabulary:
        table = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1), 0
        )
        signatures["lookup"] = (
            {"x": x},
            {"y": features * tf.cast(table.lookup(tf.constant("c")), tf.float32)},
        )
    return signatures


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_tensorflow_1_model_with_a_training_graph(tmp_path, use_resource):
    (tmp_path / "vocabulary.txt").write_text("a\nb\nc\n")
    source = save_v1(
        tmp_path / "m",
        lambda: v1_network(use_resource, tmp_path / "vocabulary.txt"),
        main_op=v1.tables_initializer,
        assets_collection=lambda: v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
    )
    (tmp_path / "vocabulary.txt").unlink()
    target, report = convert(source, samples=[{"x": X}])
    assert sum("MatMul" in engine.nodes for engine in report.engines) == 1
    example = tf.train.Example(
        features={"feature": {"x": tf.train.Feature(float_list={"value": X[0]})}}
    ).SerializeToString()
    calls = [*CALL, ("parse", {"examples": [example]}), ("loss", {"x": X, "labels": X}), ("lookup", {"x": X})]
    # TensorFlow 2's loader cannot call a signature that writes a reference variable.
    assert_same_answers(source, target, [*calls, *[("count", {"x": X})] * 2], ["v1", "v2"] if use_resource else ["v1"])
    names = dict(tf.train.list_variables(str(target / "variables/variables")))
    assert "count" in names
    assert "kernel" not in names


def test_other_meta_graphs_are_kept(tmp_path):
    with v1.Session(graph=tf.Graph()) as session:
        x = v1.placeholder(tf.float32, [None, 32])
        y = tf.tanh(tf.matmul(x, v1.get_variable("kernel", [32, 32])))
        signatures = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(tmp_path / "m"))
        builder.add_meta_graph_and_variables(session, ["train"], signatures)
        builder.add_meta_graph(["serve"], signatures)
        builder.save()
    target, _ = convert(tmp_path / "m")
    assert_same_answers(tmp_path / "m", target, CALL)
    assert_same_answers(tmp_path / "m", target, CALL, tags=["train"], engine_calls=0)
    with pytest.raises(tftrt_py.InvalidOption, match="one of: train; serve"):
        convert(tmp_path / "m", tags="gpu", overwrite=True)
