"""Chooses the nodes that run in fp16 or bf16, in a way that is safe without samples.

A layer (a convolution, a matrix product or an embedding) is lowered for its own sake. A light op is lowered
only between two such layers. So norms, sums, powers, quotients and all that leads up to them stay in fp32.
"""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tftrt_py.precision.edit import array_of, operand, walk
from tftrt_py.precision.floats import float_values

HALF_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}

_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_SQUASHING = {"Erf", "HardSigmoid", "Sigmoid", "Softmax", "Tanh"}
_LIGHT = _SQUASHING.union(
    ("Abs", "Add", "Clip", "Div", "Elu", "Gelu", "HardSwish", "LeakyRelu", "Max", "Min", "Mul", "Neg"),
    ("PRelu", "Relu", "Selu", "Sub", "Where", "AveragePool", "MaxPool", "ReduceMax", "ReduceMin", "Resize"),
    ("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice"),
    ("SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_BOUNDED = {*_SQUASHING, "Cos", "Sin", "InstanceNormalization", "LayerNormalization"}
# What TensorRT lacks in each type.
_UNBUILDABLE = {ir.DataType.FLOAT16: (), ir.DataType.BFLOAT16: ("ConvTranspose", "HardSwish")}
# Beside a larger constant, fp16 has no digits left after the point.
_LARGE = 1024.0
_SMALLEST_TABLE = 4096


class _Need(enum.IntEnum):
    """What a tensor asks of the ops that read it."""

    NOTHING = 0
    DIGITS = 1  # Light ops stay in fp32, up to the next layer.
    RANGE = 2  # That layer does too.


@dataclass
class HalfChoice:
    layers: list[ir.Node] = field(default_factory=list)
    # The layers and the light ops, in order, each with the positions of its inputs that are lowered.
    slots: dict[ir.Node, list[int]] = field(default_factory=dict)


def choose_half(graph: ir.Graph, dtype: ir.DataType, kept: Collection[str]) -> HalfChoice:
    floats, limits = float_values(graph), ml_dtypes.finfo(dtype.numpy())
    needs: dict[ir.Value, _Need] = {}
    low: set[ir.Value] = set()
    choice = HalfChoice()
    for node in walk(graph):
        if not floats.intersection(node.outputs):
            continue
        # The other floats of a Resize are coordinates.
        slots = [i for i, x in enumerate(node.inputs[: 1 if node.op_type == "Resize" else None]) if x in floats]
        inputs = [operand(node, slot) for slot in slots]
        need = max((needs.get(x, _Need.NOTHING) for x in inputs), default=_Need.NOTHING)
        is_free, is_layer = node.name not in kept and node.op_type not in _UNBUILDABLE[dtype], _is_layer(node)
        if is_layer:
            own = _constant_need(node, inputs, limits)
            is_low = is_free and need < _Need.RANGE and not own
            need = _Need.NOTHING if is_low else max(own, _Need.DIGITS)
        else:
            own = _Need.NOTHING if is_free and _is_light(node) else _Need.DIGITS
            need = max(need, own, _constant_need(node, inputs, limits))
            is_low = not need and not low.isdisjoint(inputs)
            if node.op_type in _BOUNDED:
                need = min(need, _Need.DIGITS)
        needs.update(dict.fromkeys(node.outputs, need))
        if is_low:
            low.update(node.outputs)
            choice.slots[node] = slots
            choice.layers += [node] * is_layer
    layers = set(choice.layers)
    for node in reversed(list(choice.slots)):
        readers = (reader for value in node.outputs for reader in value.consumers())
        if node not in layers and not any(reader in choice.slots for reader in readers):
            del choice.slots[node]
    return choice


def _is_layer(node: ir.Node) -> bool:
    table = array_of(node.inputs[0]) if node.op_type == "Gather" else None
    return node.op_type in _PRODUCTS or (table is not None and table.ndim > 1 and table.size >= _SMALLEST_TABLE)


def _is_light(node: ir.Node) -> bool:
    if node.op_type == "Cast":  # A mask is exact in any type.
        return operand(node).dtype == ir.DataType.BOOL
    if node.op_type == "Div":
        return array_of(node.inputs[1]) is not None
    if node.op_type == "Mul":  # A square overflows fp16 from 256 on.
        return node.inputs[0] is not node.inputs[1]
    return node.op_type in _LIGHT


def _constant_need(node: ir.Node, inputs: list[ir.Value], limits: np.finfo) -> _Need:
    need = _Need.NOTHING
    for value in inputs:
        array = array_of(value)
        size = 0.0 if array is None else _largest_finite(array)
        if node.op_type == "Div" and size and value is node.inputs[1]:
            size = max(size, 1 / size)
        is_tiny = 0 < size < float(limits.smallest_normal)
        if size > (float(limits.max) / 2 if node.op_type in _PRODUCTS else _LARGE):
            return _Need.RANGE
        # A tiny factor makes all values tiny, and a tiny term is an epsilon. A tiny bias is just no bias.
        if is_tiny and not (node.op_type in _PRODUCTS and value in node.inputs[2:]):
            need = max(need, _Need.RANGE if node.op_type in ("Mul", *_PRODUCTS) else _Need.DIGITS)
    return need


def _largest_finite(array: np.ndarray) -> float:
    """An infinity is exact in every float type."""
    size = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return size if np.isfinite(size) else float(np.abs(array[np.isfinite(array)]).max(initial=0))
