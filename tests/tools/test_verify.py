import numpy as np
import pytest
import tensorflow as tf

import tftrt_py
from tests.tools.models import ROWS, converted, freeze, interrupted, layer, pair, rows, save


def test_a_faithful_conversion_is_verified_on_random_inputs():
    result = tftrt_py.verify(*pair(interrupted))
    assert result.failure is None
    assert (result.loader, result.random_inputs) == ("tf.saved_model.load", True)
    assert [(check.output, check.status) for check in result.outputs] == [("y", "ok")]
    assert [(engine.calls, engine.fallbacks) for engine in result.engines] == [(1, {}), (1, {})]
    assert {engine.backend for engine in result.engines} <= {"cpu", "tensorrt"}


def test_another_model_differs_unless_the_tolerance_allows_it(tmp_path):
    other = save(tmp_path / "other", lambda x: layer(x) * 1.1)
    result = tftrt_py.verify(other, pair()[1], [rows()])
    assert "'y' differs" in result.failure
    assert result.outputs[0].error == pytest.approx(1 / 11, rel=0.05)
    assert tftrt_py.verify(other, pair()[1], [rows()], tolerance=0.1).failure is None


def test_int8_is_held_to_a_tolerance_and_not_to_rounding(tmp_path):
    weights = np.random.default_rng(0).standard_normal((2, 256, 256)).astype(np.float32) / 16
    samples = list(np.random.default_rng(1).standard_normal((4, 16, 256)))
    spec = tf.TensorSpec([None, 256], tf.float32, "x")
    original = save(tmp_path / "model", lambda x: tf.nn.relu(x @ weights[0]) @ weights[1], spec)
    new = converted(original, precision="int8", samples=samples[1:], tolerance=0.05)
    result = tftrt_py.verify(original, new, samples[:1])
    assert (result.failure, result.tolerance) == (None, pytest.approx(0.1))
    assert 1e-3 < result.outputs[0].l2_error < 0.1
    assert "differs" in tftrt_py.verify(original, new, samples[:1], tolerance=1e-3).failure


def test_one_fallback_fails_although_the_outputs_match():
    result = tftrt_py.verify(*pair(), [rows(2), rows(0)])
    assert result.outputs[0].status == "ok"
    assert "1 engine call fell back to TensorFlow (an input is empty)" in result.failure
    assert "Not verified" in str(result)


def test_a_random_output_is_set_apart_and_a_stateful_one_is_compared(tmp_path):
    module = tf.Module()
    module.calls = tf.Variable(0.0)

    def serve(x):
        noise = tf.raw_ops.RandomUniform(shape=[4], dtype=tf.float32)
        return {"noise": noise, "y": layer(x) + module.calls.assign_add(1.0)}

    original = save(tmp_path / "model", serve, module=module)
    result = tftrt_py.verify(original, converted(original), [rows(seed=seed) for seed in range(3)])
    assert {check.output: check.status for check in result.outputs} == {"noise": "random", "y": "ok"}
    assert result.failure is None


def test_a_graph_is_run_for_the_outputs_that_it_was_converted_for(tmp_path):
    original = freeze(tmp_path / "model.pb", lambda x: tf.identity(layer(x), "middle") * 2)
    result = tftrt_py.verify(original, converted(original, outputs="middle"), batch_size=3)
    assert result.failure is None
    assert [check.output for check in result.outputs] == ["middle:0"]


def test_a_sparse_input_goes_through_the_v1_loader(tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.sparse_placeholder(tf.float32, [None, 24])
        y = layer(tf.reshape(tf.sparse.to_dense(x), [-1, 24]))
        tf.compat.v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": y})
    sample = {"x.indices": np.array([[0, 3]]), "x.values": np.ones(1), "x.dense_shape": np.array([2, 24])}
    result = tftrt_py.verify(tmp_path / "model", converted(tmp_path / "model"), [sample])
    assert (result.failure, result.loader) == (None, "tf.compat.v1.saved_model.load")


def test_models_that_are_not_a_pair_are_refused(tmp_path):
    original, new = pair()
    with pytest.raises(tftrt_py.InvalidModel, match="Give the original first"):
        tftrt_py.verify(new, original)
    with pytest.raises(tftrt_py.InvalidModel, match="has no engines"):
        tftrt_py.verify(original, original)
    with pytest.raises(tftrt_py.InvalidModel, match="not a pair"):
        tftrt_py.verify(freeze(tmp_path / "model.pb", layer), new)
    with pytest.raises(tftrt_py.InvalidModel, match="differ in the signature"):
        tftrt_py.verify(save(tmp_path / "other", lambda x: {"z": x}), new)


def test_random_inputs_that_the_model_rejects_ask_for_samples(tmp_path):
    text = tf.TensorSpec([], tf.string, "text")
    original = save(tmp_path / "model", lambda x, text: layer(x) * tf.strings.to_number(text), ROWS, text)
    with pytest.raises(tftrt_py.TftrtError, match="pass --samples"):
        tftrt_py.verify(original, converted(original))
