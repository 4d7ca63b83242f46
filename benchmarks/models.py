"""The models that the benchmarks make themselves. Each is written with a sample beside it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

NARROW = 16
DIVIDER = "Softsign"  # The op to exclude, to cut a model into segments.
VOCABULARY = 20_000

_rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return _rng.standard_normal(shape, np.float32)


def save(path: Path, owner: Any, function: Callable[[Any], Any], sample: np.ndarray) -> None:
    """The batch size is left open, and so is the length of text."""
    shape = [None, None] if sample.dtype.kind == "i" else [None, *sample.shape[1:]]
    module = tf.Module()
    module.weights = owner
    module.serve = tf.function(
        lambda x: {"y": function(x)},
        input_signature=[tf.TensorSpec(shape, sample.dtype, "x")],
        autograph=False,
    )
    tf.saved_model.save(module, str(path), module.serve)
    np.savez(path.with_suffix(".npz"), x=sample)


def save_keras(path: Path, model: Any, sample: np.ndarray) -> None:
    variables = [variable.value for variable in model.variables]
    save(path, variables, lambda x: model(x, training=False), sample)


def application(path: Path, name: str) -> None:
    """With batch norm's initial statistics the activations vanish, and any answer would look right."""
    tf.keras.utils.set_random_seed(0)
    model = getattr(tf.keras.applications, name)(weights=None, classifier_activation=None)
    side = model.input_shape[1] or 224
    images = _rng.random([5, side, side, 3], np.float32) * 255
    for layer in model.layers:
        if isinstance(layer, tf.keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images[1:], training=True)
    save_keras(path, model, images[:1])


def lstm_text(path: Path) -> None:
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            tf.keras.Input([None], dtype="int32"),
            layers.Embedding(VOCABULARY, 128, tf.keras.initializers.RandomNormal(stddev=1)),
            layers.Bidirectional(layers.LSTM(128, return_sequences=True)),
            layers.LSTM(128),
            layers.Dense(10),
        ]
    )
    save_keras(path, model, _rng.integers(VOCABULARY, size=[1, 128], dtype=np.int32))


def encoder_text(path: Path) -> None:
    """Keras's own attention layer, with a causal mask."""
    tf.keras.utils.set_random_seed(0)
    layers, width = tf.keras.layers, 256
    tokens = tf.keras.Input([None], dtype="int32")
    x = layers.Embedding(VOCABULARY, width, tf.keras.initializers.RandomNormal(stddev=1))(tokens)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, width // 4)(x, x, use_causal_mask=True))
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, "relu")(x)))
    model = tf.keras.Model(tokens, layers.Dense(10)(x))
    save_keras(path, model, _rng.integers(VOCABULARY, size=[1, 128], dtype=np.int32))


def unet(path: Path) -> None:
    tf.keras.utils.set_random_seed(0)
    layers, skips = tf.keras.layers, []

    def block(x: Any, depth: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(depth, 3, padding="same", activation="relu", kernel_initializer="he_normal")(x)
        return x

    x = image = tf.keras.Input([128, 128, 3])
    for depth in (16, 32, 64):
        skips.append(block(x, depth))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 128)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = block(layers.Concatenate()([x, skip]), skip.shape[-1])
    save_keras(path, tf.keras.Model(image, layers.Conv2D(3, 1, activation="softmax")(x)), normal(1, 128, 128, 3))


def conv1d_audio(path: Path) -> None:
    """Gated causal convolutions with growing dilations."""
    tf.keras.utils.set_random_seed(0)
    layers, depth = tf.keras.layers, 64
    wave = tf.keras.Input([4000, 1])
    x = layers.Conv1D(depth, 9, strides=2, padding="same")(wave)
    for rate in (1, 2, 4, 8, 16, 32):
        a, b = (
            layers.Conv1D(depth, 3, padding="causal", dilation_rate=rate, activation=f)(x) for f in ("tanh", "sigmoid")
        )
        x = x + layers.Conv1D(depth, 1)(a * b)
    save_keras(path, tf.keras.Model(wave, layers.Dense(10)(layers.GlobalMaxPooling1D()(x))), normal(1, 4000, 1))


def dense(path: Path, count: int, width: int, divided: bool = False) -> None:
    """A stack of `count` residual layers with one weight each."""
    weights = [tf.Variable(normal(width, width) / np.float32(width * count) ** 0.5) for _ in range(count)]

    def function(x: Any) -> Any:
        for weight in weights:
            x = x + tf.tanh(x @ weight)
            x = tf.nn.softsign(x) if divided else x
        return x

    save(path, weights, function, normal(1, width))


def alternating(path: Path, count: int) -> None:
    def function(x: Any) -> Any:
        for _ in range(count):
            x = tf.nn.softsign(tf.tanh(x))
        return x

    save(path, [], function, normal(1, NARROW))


def residual_chain(path: Path, nodes: int) -> None:
    """A GraphDef, written directly because tracing so many ops takes long. Every 200th node is a divider."""
    graph = tf.compat.v1.GraphDef()
    graph.versions.producer = tf.version.GRAPH_DEF_VERSION
    float32 = {"type": tf.float32.as_datatype_enum}
    shape = {"shape": tf.TensorShape([None, NARROW]).as_proto()}
    graph.node.add(name="n0", op="Placeholder", attr={"dtype": float32, "shape": shape})
    for i in range(1, nodes + 1):
        op = ("Sub", "Tanh", "Sin", "Tanh")[i % 4] if i % 200 else DIVIDER
        sources = [i - 4, i - 1] if op == "Sub" else [i - 1]
        graph.node.add(name=f"n{i}", op=op, input=[f"n{source}" for source in sources], attr={"T": float32})
    path.write_bytes(graph.SerializeToString())
    np.savez(path.with_suffix(".npz"), n0=normal(1, NARROW))
