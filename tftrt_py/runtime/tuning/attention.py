"""Runs attention as one op, which gives each thread whole heads and transposes nothing."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tftrt_py.precision.edit import CONTRIB, array_of, attr, operand, sole_reader
from tftrt_py.runtime.tuning.tuner import Tuner, dims, float_array, maker

# A score this low gets no weight beside any that a model produces.
_MASKED_SCORE = -1e9
# Added to a score, this leaves no trace of it.
_SWAMPING = -1e30
_ADDEND = "tftrt.addend"

_BY_HEAD, _BY_HEAD_TURNED = [0, 2, 1, 3], [0, 2, 3, 1]
# The share of the threads' time that the heads must fill.
_LEAST_LOAD = 0.8


class _Heads(NamedTuple):
    """Queries, keys or values, as they were before they were split into heads."""

    source: ir.Value  # Batch, position, channel.
    bias: np.ndarray  # To be added to it.
    sizes: tuple[int, int]  # How many heads, and the channels of each.
    steps: list[ir.Value]  # What lies between, with the batch and the position first.


def fuse_attention(t: Tuner, softmax: ir.Node) -> None:
    """For softmax(queries x keys x scale) x values. A mask may be added to the scores, or choose among them."""
    [weights], masked = softmax.outputs, operand(softmax)
    if weights.dtype != ir.DataType.FLOAT or attr(softmax, "axis", -1) not in (-1, 3):
        return
    masking = maker(masked, "Add", "Where")
    scaled = operand(masking, int(masking.op_type == "Where")) if masking else masked
    scores, scale = _unscaled(scaled)
    product, mix = maker(scores, "MatMul"), _reader(weights, "MatMul")
    merge = mix and _reader(mix.outputs[0], "Transpose")
    if not (product and mix and merge) or attr(merge, "perm") != _BY_HEAD or (masking and not _is_mask(masking)):
        return
    queries, query_scale = _unscaled(operand(product))
    found = _heads(queries, _BY_HEAD), _heads(operand(product, 1), _BY_HEAD_TURNED), _heads(operand(mix, 1), _BY_HEAD)
    parts = [part for part in found if part]
    if len(parts) < 3 or len({part.sizes for part in parts}) > 1 or not 0 < scale * query_scale < math.inf:
        return
    count, width = parts[0].sizes
    if count < _LEAST_LOAD * math.ceil(count / t.machine.threads) * t.machine.threads:
        return

    q, k, v = (part.source for part in parts)
    if len({dims(x)[:1] for x in (q, k, v, weights)}) > 1:
        return
    # The op refuses dynamic sizes that would have been broadcast, so these are the same.
    for value in {scores, scaled, masked, weights}:
        _measure_instead(value, {0: (q, 0), 2: (q, 1), 3: (k, 1)})
    for part in parts:
        for value in part.steps:
            _measure_instead(value, {axis: (part.source, axis) for axis in (0, 1)})
    mask = _addend(t, masking) if masking else None
    if mask is not None:
        lengths = (t.before(merge, "Shape", x, start=1, end=2) for x in (q, k))
        mask = t.before(merge, "Expand", mask, t.before(merge, "Concat", t.int64s([1, 1]), *lengths, axis=0))
    bias = t.constant(np.concatenate([part.bias for part in parts]))
    settings = {"num_heads": count, "scale": scale * query_scale}
    y = t.before(merge, f"{CONTRIB}.MultiHeadAttention", q, k, v, bias, None, mask, **settings)
    t.model.opset_imports[CONTRIB] = 1
    if masking and masking.op_type == "Where":
        t.require_finite(y)  # Choosing hides a masked score that is NaN or infinite, and adding does not.
    t.substitute(merge, t.reshape(merge, y, [0, 0, count, width]))
    fused = _take_in_projections(t, y).producer()
    assert fused is not None
    for slot, x in enumerate(fused.inputs[: 1 if fused.op_type == "Attention" else 2]):
        if x is not None and not any(dims(x)[1:2]):
            # This fails on a length of 0, which some versions of the op crash on.
            fused.replace_input_with(slot, t.reshape(fused, x, [-1, 0, 0]))


def _is_mask(node: ir.Node) -> bool:
    if node.op_type == "Add":
        return True
    filler = float_array(node.inputs[2])
    return filler is not None and filler.size == 1 and filler.ndim <= 4 and -math.inf < filler.item() <= _MASKED_SCORE


def _addend(t: Tuner, masking: ir.Node) -> ir.Value:
    if masking.op_type == "Add":
        return operand(masking, 1)
    kept = operand(masking)
    if _ADDEND not in kept.meta:  # Layers share one mask.
        kept.meta[_ADDEND] = t.before(masking, "Where", kept, t.constant(0), t.constant(_SWAMPING))
    return kept.meta[_ADDEND]


def _take_in_projections(t: Tuner, result: ir.Value) -> ir.Value:
    """For self-attention whose three layers are in fp32. Gives what then stands for the result."""
    node = result.producer()
    assert node is not None
    layers = [layer for slot in range(3) if (layer := maker(operand(node, slot), "MatMul"))]
    matrices = [matrix for layer in layers if (matrix := float_array(layer.inputs[1])) is not None]
    if [matrix.ndim for matrix in matrices] != [2] * 3 or len({operand(layer) for layer in layers}) > 1:
        return result
    x = operand(layers[0])
    for layer in layers:
        _measure_instead(layer.outputs[0], {axis: (x, axis) for axis in (0, 1)})
    operands = x, t.constant(np.concatenate(matrices, axis=1)), node.inputs[3], None, None, node.inputs[5]
    t.substitute(node, result := t.before(node, f"{CONTRIB}.Attention", *operands, **node.attributes))
    return result


def _measure_instead(value: ir.Value, places: dict[int, tuple[ir.Value, int]]) -> None:
    """Reads these sizes of the value from other tensors, or it would be computed only to be measured."""
    for reader in value.consumers():
        axes = range(len(dims(value)))[attr(reader, "start") : attr(reader, "end")] if reader.op_type == "Shape" else ()
        if len(axes) == 1 and axes[0] in places:
            source, axis = places[axes[0]]
            reader.replace_input_with(0, source)
            reader.attributes.update(start=ir.AttrInt64("start", axis), end=ir.AttrInt64("end", axis + 1))


def _reader(value: ir.Value, op: str) -> ir.Node | None:
    """The one node that reads the value's contents, if it is this op and does so only as its first input."""
    node = sole_reader(value)
    return node if node is not None and node.op_type == op and value not in node.inputs[1:] else None


def _unscaled(x: ir.Value) -> tuple[ir.Value, float]:
    node = maker(x, "Mul", "Div")
    number = float_array(node.inputs[1]) if node else None
    if node is None or number is None or number.size != 1 or number.ndim > 4 or not number.all():
        return x, 1.0
    return operand(node), number.item() if node.op_type == "Mul" else 1 / number.item()


def _heads(x: ir.Value, perm: list[int]) -> _Heads | None:
    transpose = maker(x, "Transpose")
    if transpose is None or attr(transpose, "perm") != perm:
        return None
    reshape = maker(split := operand(transpose), "Reshape")
    target = array_of(reshape.inputs[1]) if reshape else None
    if reshape is None or target is None or target.size != 4 or attr(reshape, "allowzero"):
        return None
    source, shape = operand(reshape), dims(operand(reshape))
    *leading, count, width = target.tolist()
    if len(shape) != 3 or min(count, width) < 1 or shape[2] != count * width:
        return None
    # The batch and the length must stay as they are. A -1 does that if the other is sure to.
    if any(size not in (0, -1, old) for size, old in zip(leading, shape, strict=False)):
        return None
    add = maker(source, "Add")
    bias = float_array(add.inputs[1]) if add else None
    if add and bias is not None and bias.shape == shape[2:] and dims(operand(add))[2:] == shape[2:]:
        return _Heads(operand(add), bias, (count, width), [source, split])
    return _Heads(source, np.zeros(count * width, np.float32), (count, width), [split])
