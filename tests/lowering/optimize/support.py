"""Checks a case against TensorFlow, and counts the ops that a backend is given."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from tests.harness import check_converts
from tftrt_py.runtime.fold import fold_weights


def weights(*shape, low=-1.0):
    return tf.constant(np.random.default_rng(sum(shape)).uniform(low, 1, shape), tf.float32)


def conv(x, depth=4, kernel=3, strides=1, padding="SAME"):
    return tf.nn.conv2d(x, weights(kernel, kernel, x.shape[-1], depth), strides, padding)


def randomized(layer, *shapes):
    """A built Keras layer in which no weight is left at 0 or 1."""
    layer(*map(tf.zeros, shapes))
    layer.set_weights([weights(*w.shape, low=0.1).numpy() for w in layer.weights])
    return layer


def ops_of(case, dynamic=False):
    model = case.lower(dynamic)
    fold_weights(model)
    return Counter(node.op_type for node in ir.traversal.RecursiveGraphIterator(model.graph))


def check_becomes(case, shapes=("static", "dynamic"), **counts):
    check_converts(case, shapes)
    for form in shapes:
        found = ops_of(case, form == "dynamic")
        assert {op: found[op] for op in counts} == counts, found
