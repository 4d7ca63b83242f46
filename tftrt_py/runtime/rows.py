"""Whether a graph treats the rows of a batch apart, so that it can be given a few at a time."""

from __future__ import annotations

import math

import onnx_ir as ir

from tftrt_py.precision.edit import array_of, attr, operand
from tftrt_py.runtime.tuning.tuner import ELEMENTWISE, dims, fed_inputs, static_tail

# These read a batch from their first input, and weights from the rest.
_LAYERS = {
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "BatchNormalization", "InstanceNormalization"),
    *("Conv", "ConvTranspose", "DepthToSpace", "SpaceToDepth", "LRN"),
}
# The default of each op's `axis`.
_ALONG_AN_AXIS = {"LayerNormalization": -1, "LogSoftmax": -1, "Softmax": -1, "Split": 0}
# Which input lists the axes that the op works along.
_ALONG_AXES = {"ReduceMax": 1, "ReduceMean": 1, "ReduceSum": 1, "Slice": 3, "Squeeze": 1, "Unsqueeze": 1}


def largest_row_bytes(graph: ir.Graph) -> int | None:
    """What one row takes in the largest tensor. None unless the rows are sure to be independent."""
    batched = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    tails = [static_tail(value) for value in batched]
    if not graph.inputs or None in tails or any(dims(value)[0] for value in batched):
        return None
    if any(value.is_initializer() for value in graph.outputs) or not all(map(_keeps_rows_apart, graph)):
        return None
    return max(4 * math.prod(tail) for tail in tails if tail is not None)


def _keeps_rows_apart(node: ir.Node) -> bool:
    """Every input that is not a constant has the batch as its first axis."""
    op, rank = node.op_type, len(dims(node.outputs[0]))
    fed = fed_inputs(node)
    constants = [dims(x) for x in node.inputs if x is not None and x.is_initializer()]
    if not fed or node.domain:
        return False
    if op in ELEMENTWISE:
        return all(len(dims(x)) == rank for x in fed) and all(len(c) < rank or c[0] == 1 for c in constants)
    if op == "Concat":
        return not constants and attr(node, "axis") % rank != 0
    if fed != [node.inputs[0]]:
        return False
    x = operand(node)
    if op in _ALONG_AN_AXIS:
        return bool(attr(node, "axis", _ALONG_AN_AXIS[op]) % rank)
    if op in _ALONG_AXES:
        axes = _integers(node, _ALONG_AXES[op])
        return bool(axes) and all(axis % max(rank, len(dims(x))) for axis in axes)
    if op == "Transpose":
        return attr(node, "perm", [])[:1] == [0]
    if op == "Reshape":
        sizes = (math.prod(static_tail(value) or ()) for value in (x, node.outputs[0]))
        return _integers(node, 1)[0] in (0, -1) and len(set(sizes)) == 1
    if op == "Pad":
        return len(node.inputs) < 4 and not any(_integers(node, 1)[::rank])
    if op == "MatMul":
        return len(constants[0]) == 2 and len(dims(x)) > 1
    return op in _LAYERS and len(node.outputs) == 1


def _integers(node: ir.Node, slot: int) -> list[int]:
    array = array_of(node.inputs[slot]) if slot < len(node.inputs) else None
    return [] if array is None else array.ravel().tolist()
