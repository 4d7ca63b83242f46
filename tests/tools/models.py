"""Small models for the tests of the tools and of the command."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import tftrt_py

WEIGHTS = np.random.default_rng(0).standard_normal((24, 24)).astype(np.float32) / 5
ROWS = tf.TensorSpec([None, 24], tf.float32, "x")
_FOLDER = tempfile.TemporaryDirectory()


def layer(x):
    return tf.tanh(x @ WEIGHTS + 1)


def interrupted(x):
    """Two layers with an op between them that no engine takes."""
    return layer(tf.strings.to_number(tf.strings.as_string(layer(x), precision=9)))


def rows(count=2, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 24)).astype(np.float32)


def save(path, function, *specs, module=None):
    """`function` returns a dict, or else the output "y"."""

    def serve(*inputs):
        result = function(*inputs)
        return result if isinstance(result, dict) else {"y": result}

    module = module or tf.Module()
    module.serve = tf.function(serve, input_signature=specs or [ROWS], autograph=False)
    tf.saved_model.save(module, str(path), signatures=module.serve)
    return path


def graph_def(function, name="x"):
    with tf.Graph().as_default() as graph:
        tf.identity(function(tf.compat.v1.placeholder(tf.float32, [None, 24], name)), "y")
    return graph.as_graph_def()


def freeze(path, function, name="x"):
    tf.io.write_graph(graph_def(function, name), str(path.parent), path.name, as_text=path.suffix == ".pbtxt")
    return path


def converted(original, **options):
    path = original.with_name(f"converted_{original.name}")
    tftrt_py.convert(original, path, **{"minimum_segment_size": 1, "backend": "cpu", **options})
    return path


@functools.cache
def pair(function=layer):
    """A SavedModel and its conversion, which tests share and must not change."""
    original = save(Path(_FOLDER.name, function.__name__), function)
    return original, converted(original)
