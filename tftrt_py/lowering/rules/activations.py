"""Activations, Softmax and the losses that are built on it."""

from __future__ import annotations

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import FLOATS, lowers, rank
from tftrt_py.lowering.rules.arithmetic import (
    ALL_NUMBERS,
    apply,
    as_float32,
    clamp,
    from_float32,
    require_same_size,
    unsqueeze,
)


@lowers("Elu", "Selu", "Softplus", "Softsign", dtypes=FLOATS)
def same_name(b: Builder, node: Node) -> OnnxValue:
    return b.op(node.op, b.value(node.inputs[0]))


@lowers("Relu", dtypes=ALL_NUMBERS)
def relu(b: Builder, node: Node) -> OnnxValue:
    [x] = node.inputs
    return b.op("Relu", b.value(x)) if x.dtype in FLOATS else apply(b, "Max", b.value(x), 0, dtype=x.dtype)


@lowers("Relu6", dtypes=ALL_NUMBERS)
def relu6(b: Builder, node: Node) -> OnnxValue:
    [x] = node.inputs
    if x.dtype in FLOATS:
        return apply(b, "Clip", b.value(x), 0, 6, dtype=x.dtype)
    return clamp(b, b.value(x), 0, 6, x.dtype)


@lowers("LeakyRelu", dtypes=FLOATS)
def leaky_relu(b: Builder, node: Node) -> OnnxValue:
    return b.op("LeakyRelu", b.value(node.inputs[0]), alpha=float(node.attr("alpha")))


@lowers("Softmax", "LogSoftmax", dtypes=FLOATS)
def softmax(b: Builder, node: Node) -> OnnxValue:
    [x] = node.inputs
    if rank(x) == 0:
        raise Unsupported("its input is a scalar")
    if rank(x) > 1:
        return b.op(node.op, b.value(x), axis=-1)
    # TensorRT does not take a vector.
    return b.op("Squeeze", b.op(node.op, unsqueeze(b, b.value(x), [0]), axis=-1), b.int64s([0]))


def _log_probabilities(b: Builder, logits: Value) -> OnnxValue:
    if rank(logits) != 2:
        raise Unsupported("the logits must be a matrix")
    return b.op("LogSoftmax", as_float32(b, logits), axis=-1)


def _loss_and_gradient(b: Builder, node: Node, logs: OnnxValue, terms: OnnxValue, labels: OnnxValue) -> list[OnnxValue]:
    loss = b.op("Neg", b.op("ReduceSum", terms, b.int64s([1]), keepdims=0))
    gradient = b.op("Sub", b.op("Exp", logs), labels)
    return [from_float32(b, result, node.attr("T")) for result in (loss, gradient)]


@lowers("SoftmaxCrossEntropyWithLogits", dtypes=FLOATS)
def cross_entropy(b: Builder, node: Node) -> list[OnnxValue]:
    logits, labels = node.inputs
    logs, weights = _log_probabilities(b, logits), as_float32(b, labels)
    # TensorFlow broadcasts the logits before it normalises them.
    if rank(labels):
        require_same_size(b, logits, 1, labels, -1)
    return _loss_and_gradient(b, node, logs, b.op("Mul", logs, weights), weights)


@lowers("SparseSoftmaxCrossEntropyWithLogits", dtypes=FLOATS)
def sparse_cross_entropy(b: Builder, node: Node) -> list[OnnxValue]:
    logits, labels = node.inputs
    logs = _log_probabilities(b, logits)
    require_same_size(b, logits, 0, labels, 0)
    count = b.op("Squeeze", b.dim(logits, 1), b.int64s([0]))
    column = unsqueeze(b, b.indices(labels), [1])
    b.require(b.op("And", apply(b, "GreaterOrEqual", column, 0, dtype="int64"), b.op("Less", column, count)))
    is_label = b.op("Equal", column, apply(b, "Range", 0, count, 1, dtype="int64"))
    return _loss_and_gradient(b, node, logs, apply(b, "Where", is_label, logs, 0), b.cast(is_label, "float32"))
