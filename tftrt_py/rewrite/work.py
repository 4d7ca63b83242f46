"""Estimates of what nodes cost: arithmetic, time saved in an engine, and activation memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tftrt_py.graph import ops
from tftrt_py.graph.ir import Node, Value
from tftrt_py.graph.types import HANDLE_DTYPES, UNKNOWN_DTYPE, numpy_dtype
from tftrt_py.segment import peak_bytes

# Stand-ins for what is not known before the model runs.
ASSUMED_DIMENSION = 16
ASSUMED_ITERATIONS = 32

# Moving one element takes about as long as this many operations of a matrix product.
_ELEMENT_WORK = 16

# Microseconds on a CPU, fitted to small trained models. What a call of an engine costs:
_CALL = 40
_EACH_TENSOR = 8
# Times this in a loop, where TensorFlow hides its own costs by overlapping iterations, and engine calls take turns.
_IN_A_LOOP = 3
# And what it saves. On small tensors most ops are no faster in an engine, so they save nothing.
_SAVED_FOR_EACH_OPERATION = 5e-6
_SAVED_FOR_EACH_CONVOLUTION = 50
_SAVED_FOR_EACH_PRODUCT = 3
_SAVED_FOR_EACH_ITERATION = 10

# An engine spells these out in many steps, where TensorFlow has one kernel.
SLOWER_IN_AN_ENGINE = frozenset({"CropAndResize"})

_FREE = ops.PASS_THROUGH | ops.INPUTS | {"Const", "Shape", "Reshape", "Squeeze", "ExpandDims", "ReadVariableOp"}


def _dims(value: Value) -> list[int]:
    return [ASSUMED_DIMENSION if size is None else size for size in value.shape or ()]


def _size(value: Value) -> int:
    return math.prod(_dims(value))


def _products_per_result(node: Node) -> int:
    """How many multiply-adds make one element of a convolution's or a matrix product's result."""
    if len(node.inputs) < 2 or not all(value.shape for value in node.inputs[:2]):
        return 0
    left, right = _dims(node.inputs[0]), _dims(node.inputs[1])
    if node.op in ("Conv", "Conv2D", "Conv3D"):
        return math.prod(right[:-1])
    if node.op == "DepthwiseConv2dNative":
        return math.prod(right[:2])
    if node.op in ("Conv2DBackpropInput", "Conv3DBackpropInputV2"):
        return math.prod(right[:-2]) * right[-1] // math.prod(node.attr("strides"))
    if "MatMul" in node.op and len(left) > 1:
        return left[-2 if node.attr("transpose_a") or node.attr("adj_x") else -1]
    if node.op == "Einsum":
        operands, _, result = node.attr("equation").partition("->")
        head, _, tail = operands.split(",")[0].partition("...")
        sizes = dict(zip(head, left, strict=False)) | dict(zip(tail[::-1], left[::-1], strict=False))
        return math.prod(size for letter, size in sizes.items() if letter not in result)
    return 0


def _repeats(node: Node) -> float:
    if node.op not in ops.WHILES:
        return 1 / len(node.bodies)
    # A loop over a sequence runs once for each of its rows.
    sequences = (v.producer.inputs[0].shape for v in node.inputs if v.producer.op == "TensorListFromTensor")
    return next((shape[0] for shape in sequences if shape and shape[0]), ASSUMED_ITERATIONS)


def work_of(nodes: Iterable[Node]) -> int:
    """Roughly the floating-point operations, with memory traffic on the same scale."""
    total = 0
    for node in nodes:
        if node.bodies:
            total += int(_repeats(node) * sum(map(work_of, node.bodies.values())))
        elif node.op not in _FREE:
            results = sum(map(_size, node.outputs))
            reads = 0 if "Gather" in node.op or "Slice" in node.op else max(map(_size, node.inputs), default=0)
            total += 2 * results * _products_per_result(node) + _ELEMENT_WORK * max(results, reads)
    return total


def _overhead_saved(nodes: Iterable[Node]) -> float:
    saved = 0.0
    for node in nodes:
        if node.bodies:
            saved += _repeats(node) * (_SAVED_FOR_EACH_ITERATION + sum(map(_overhead_saved, node.bodies.values())))
        elif _products_per_result(node):
            # A convolution at a single position is a product.
            slides = "Conv" in node.op and _size(node.outputs[0]) > max(_dims(node.outputs[0]), default=0)
            saved += _SAVED_FOR_EACH_CONVOLUTION if slides else _SAVED_FOR_EACH_PRODUCT
    return saved


def pays_for_its_call(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value], in_loop: bool) -> bool:
    work = work_of(nodes) - _ELEMENT_WORK * sum(map(_size, outputs))
    saved = _SAVED_FOR_EACH_OPERATION * work + _overhead_saved(nodes)
    return saved > (_CALL + _EACH_TENSOR * (len(inputs) + len(outputs))) * (_IN_A_LOOP if in_loop else 1)


def peak_activation_bytes(order: Sequence[Node], outputs: Iterable[Value]) -> int:
    """With each tensor freed after its last use. Weights and the segment's inputs are not counted."""
    members = set(order)

    def size_of(value: Value) -> int:
        opaque = value.dtype in (*HANDLE_DTYPES, UNKNOWN_DTYPE)
        return 0 if opaque else _size(value) * numpy_dtype(value.dtype).itemsize

    def reads(node: Node) -> list[Value]:
        return [value for value in node.inputs if value.producer in members]

    return peak_bytes(order, reads, lambda node: node.outputs, set(outputs), size_of)
