"""Runs attention as one op, which gives each thread whole heads and transposes nothing."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tftrt_py.precision.edit import CONTRIB, array_of, operand, sole_reader
from tftrt_py.runtime.tuning.tuner import Tuner, attr, dims, float_array, only_from

_BY_HEAD, _BY_HEAD_TURNED = [0, 2, 1, 3], [0, 2, 3, 1]
# The share of the threads' time that the heads must fill.
_LEAST_LOAD = 0.8


class _Heads(NamedTuple):
    """Queries, keys or values, as they were before they were split into heads."""

    source: ir.Value  # Batch, position, channel.
    bias: np.ndarray  # To be added to it.
    sizes: tuple[int, int]  # How many heads, and the channels of each.


def fuse_attention(t: Tuner, softmax: ir.Node) -> None:
    """For softmax(queries x keys x scale + mask) x values, where the scale and the mask are optional."""
    [weights], scores, mask = softmax.outputs, operand(softmax), None
    if weights.dtype != ir.DataType.FLOAT or attr(softmax, "axis", -1) not in (-1, 3):
        return
    if add := only_from(scores, "Add"):
        scores, mask = operand(add), operand(add, 1)
    scores, scale = _unscaled(scores)
    product, mix = only_from(scores, "MatMul"), _only_reader(weights, "MatMul")
    merge = mix and _only_reader(mix.outputs[0], "Transpose")
    if not (product and mix and merge) or attr(merge, "perm") != _BY_HEAD:
        return
    queries, query_scale = _unscaled(operand(product))
    found = _heads(queries, _BY_HEAD), _heads(operand(product, 1), _BY_HEAD_TURNED), _heads(operand(mix, 1), _BY_HEAD)
    parts = [part for part in found if part]
    if len(parts) < 3 or len({part.sizes for part in parts}) > 1 or not 0 < scale * query_scale < math.inf:
        return
    count, width = parts[0].sizes
    if count < _LEAST_LOAD * math.ceil(count / t.machine.threads) * t.machine.threads:
        return

    sources = [part.source for part in parts]
    if mask is not None:
        lengths = (t.before(merge, "Shape", x, start=1, end=2) for x in sources[:2])
        mask = t.before(merge, "Expand", mask, t.before(merge, "Concat", t.int64s([1, 1]), *lengths, axis=0))
    bias = t.constant(np.concatenate([part.bias for part in parts]))
    settings = {"num_heads": count, "scale": scale * query_scale}
    y = t.before(merge, f"{CONTRIB}.MultiHeadAttention", *sources, bias, None, mask, **settings)
    t.model.opset_imports[CONTRIB] = 1
    t.substitute(merge, t.reshape(merge, y, [0, 0, count, width]))
    _take_in_projections(t, y)


def _take_in_projections(t: Tuner, result: ir.Value) -> None:
    """For self-attention whose three layers are in fp32."""
    node = result.producer()
    assert node is not None
    layers = [layer for slot in range(3) if (layer := operand(node, slot).producer()) and layer.op_type == "MatMul"]
    matrices = [matrix for layer in layers if (matrix := float_array(layer.inputs[1])) is not None]
    if [matrix.ndim for matrix in matrices] != [2] * 3 or len({operand(layer) for layer in layers}) > 1:
        return
    x = operand(layers[0])
    readers = [reader for layer in layers for reader, _ in layer.outputs[0].uses()]
    lengths = [reader for reader in readers if reader.op_type == "Shape" and attr(reader, "end") in (1, 2)]
    if len(readers) != 3 + len(lengths) or any(layer.outputs[0].is_graph_output() for layer in layers):
        return
    for length in lengths:
        length.replace_input_with(0, x)
    operands = x, t.constant(np.concatenate(matrices, axis=1)), node.inputs[3], None, None, node.inputs[5]
    t.substitute(node, t.before(node, f"{CONTRIB}.Attention", *operands, **node.attributes))


def _only_reader(value: ir.Value, op: str) -> ir.Node | None:
    """The one node that reads the value, as its first input."""
    reader = sole_reader(value)
    return reader if reader and reader.op_type == op and list(value.uses()) == [(reader, 0)] else None


def _unscaled(x: ir.Value) -> tuple[ir.Value, float]:
    node = only_from(x, "Mul", "Div")
    number = float_array(node.inputs[1]) if node else None
    if node is None or number is None or number.size != 1 or number.ndim > 4 or not number.all():
        return x, 1.0
    return operand(node), number.item() if node.op_type == "Mul" else 1 / number.item()


def _heads(x: ir.Value, perm: list[int]) -> _Heads | None:
    transpose = only_from(x, "Transpose")
    if transpose is None or attr(transpose, "perm") != perm:
        return None
    reshape = only_from(operand(transpose), "Reshape")
    target = array_of(reshape.inputs[1]) if reshape else None
    if reshape is None or target is None or attr(reshape, "allowzero"):
        return None
    source, shape = operand(reshape), dims(operand(reshape))
    *leading, count, width = target.tolist()
    if len(shape) != 3 or len(leading) != 2 or min(count, width) < 1 or shape[2] != count * width:
        return None
    # The batch and the length must stay as they are. A -1 does that if the other is sure to.
    if any(size not in (0, -1, old) for size, old in zip(leading, shape, strict=False)):
        return None
    add = only_from(source, "Add")
    bias = float_array(add.inputs[1]) if add else None
    if add and bias is not None and bias.shape == shape[2:] and dims(operand(add))[2:] == shape[2:]:
        return _Heads(operand(add), bias, (count, width))
    return _Heads(source, np.zeros(count * width, np.float32), (count, width))
