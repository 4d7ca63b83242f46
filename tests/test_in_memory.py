import keras
import numpy as np
import pytest
import tensorflow as tf

import tftrt_py
from tests.harness import assert_close
from tests.models import Dense, counting, random

OPTIONS = {"minimum_segment_size": 1, "backend": "cpu"}


def assert_same(fast, model, *arguments):
    with counting():
        got = fast(*arguments)
    want = model(*arguments)
    tf.nest.assert_same_structure(got, want, check_types=False)
    assert_close(*([np.asarray(y) for y in tf.nest.flatten(result)] for result in (got, want)))


def test_a_keras_model_needs_no_samples():
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.5)])
    fast = tftrt_py.accelerate(model, **OPTIONS)
    assert fast.report.refused == []
    assert_same(fast, model, random(5, 8).astype(np.float64))


def test_structures_are_kept(tmp_path):
    inputs = {"words": keras.Input((3,), dtype="string"), "scale": keras.Input((1,))}
    ids = keras.layers.StringLookup(vocabulary=["a", "b"])(inputs["words"])
    pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(3, 4)(ids))
    model = keras.Model(inputs, {"scaled": pooled * inputs["scale"], "plain": pooled})
    sample = {"words": tf.constant([["a", "b", "z"]]), "scale": tf.ones([1, 1]) * 3}
    assert_same(tftrt_py.accelerate(model, [sample], output=tmp_path / "kept", **OPTIONS), model, sample)
    assert (tmp_path / "kept/saved_model.pb").exists()


@pytest.mark.parametrize("wrap", [lambda x: {"z": x}, lambda x: [x], lambda x: (x, x)], ids=["dict", "list", "pair"])
def test_the_structure_of_a_keras_model_s_input_is_kept(wrap):
    inputs = tf.nest.map_structure(lambda _: keras.Input((4,)), wrap(0))
    model = keras.Model(inputs, keras.layers.Dense(2)(sum(tf.nest.flatten(inputs))))
    fast = tftrt_py.accelerate(model, [wrap(random(1, 4))], **OPTIONS)
    assert_same(lambda x: fast(x, training=False), model, wrap(random(3, 4)))


def test_a_function_takes_its_signature_from_the_samples():
    module = Dense()
    function = tf.function(lambda x, scale: module.forward(x)["y"] * scale)
    assert_same(tftrt_py.accelerate(function, [(random(2, 32), 2.0)], **OPTIONS), function, random(7, 32), 5.0)
    fast = tftrt_py.accelerate(module.serve, **OPTIONS)
    assert_same(lambda x: fast(x=x), module.serve, random(7, 32))
    with pytest.raises(tftrt_py.InvalidOption, match="Pass samples or input_signature"):
        tftrt_py.accelerate(function)
