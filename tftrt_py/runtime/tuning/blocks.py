"""Pads channels to whole blocks, without which pools and depthwise convolutions fall to far slower kernels.

The added channels repeat the last one, and share its weights. Zeros would turn an infinity into NaN.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tftrt_py.precision.edit import array_of, attr, operand
from tftrt_py.runtime.tuning.tuner import ELEMENTWISE, Tuner, dense_kernel, dims, fed_inputs, float_array, per_channel

POOLS = {"AveragePool", "MaxPool"}


def fill_blocks(t: Tuner, start: ir.Node) -> None:
    """Pads all the tensors that this node's channels pass through."""
    block, shape = t.machine.block, dims(start.outputs[0])
    channels = shape[1] if len(shape) == 4 and start.outputs[0].dtype == ir.DataType.FLOAT else None
    if not (block and channels and channels % block and 2 * channels > block and _keeps_channels(start, channels)):
        return
    nodes, values = _region(start, channels)
    missing = -channels % block

    def padded(array: np.ndarray, axis: int) -> np.ndarray:
        return np.pad(array, [(0, missing * (n == axis)) for n in range(array.ndim)], "edge")

    def pad_weights(node: ir.Node) -> None:
        for slot, array in enumerate(map(float_array, node.inputs)):
            if array is not None and node.op_type in ("Conv", "BatchNormalization"):
                t.set_weights(node, slot, padded(array, 0))
            elif array is not None and node.op_type in ELEMENTWISE and array.size > 1:
                t.set_weights(node, slot, padded(array.reshape(-1, 1, 1), 0))

    for node in nodes:
        pad_weights(node)
        if node.op_type == "Conv":
            node.attributes["group"] = ir.AttrInt64("group", channels + missing)
    for value in values:
        producer, wide = value.producer(), value
        inner = [(node, slot) for node, slot in value.uses() if node in nodes]
        outer = [(node, slot) for node, slot in value.uses() if node not in nodes]
        if producer is not None and (producer in nodes or dense_kernel(producer) is not None):
            if producer not in nodes:
                pad_weights(producer)
            narrow = []
            for node, slot in outer:
                if node.graph is t.graph and (kernel := dense_kernel(node)) is not None:
                    kernel = padded(kernel, 1)
                    kernel[:, channels - 1 :] /= missing + 1
                    t.set_weights(node, 1, kernel)
                elif node.op_type != "Shape" or 1 in range(4)[attr(node, "start") : attr(node, "end")]:
                    narrow.append((node, slot))
            if narrow or value.is_graph_output():
                cut = t.apply("Slice", value, *(t.int64s([n]) for n in (0, channels, 1)))
                cut.type, cut.shape = value.type, value.shape
                t.replace(value, cut, narrow)
        else:
            wide = t.apply("Pad", value, t.int64s([0, 0, 0, 0, 0, missing, 0, 0]), mode="edge")
            for node, slot in inner:
                node.replace_input_with(slot, wide)
        batch, _, *sizes = dims(value)
        wide.type, wide.shape = value.type, ir.Shape([batch, channels + missing, *sizes])


def _region(start: ir.Node, channels: int) -> tuple[dict[ir.Node, None], dict[ir.Value, None]]:
    """The nodes that keep channels apart and are joined to this one, and the tensors that they read and give."""
    nodes: dict[ir.Node, None] = {}
    values: dict[ir.Value, None] = {}
    pending: list[ir.Node | None] = [start]
    while pending:
        node = pending.pop()
        if node is None or node in nodes or node.graph is not start.graph or not _keeps_channels(node, channels):
            continue
        nodes[node] = None
        for value in (*fed_inputs(node), *node.outputs):
            if value not in values:
                values[value] = None
                pending += [value.producer(), *value.consumers()]
    return nodes, values


def _keeps_channels(node: ir.Node, channels: int) -> bool:
    """Whether each channel of its result comes from that channel of its inputs, and from no other."""
    op, fed = node.op_type, fed_inputs(node)
    tensors = (*fed, *node.outputs)
    if node.domain or len(node.outputs) > 1 or not fed:
        return False
    if any(x.dtype != ir.DataType.FLOAT or len(dims(x)) != 4 or dims(x)[1] != channels for x in tensors):
        return False
    if op in ELEMENTWISE:
        constants = [x for x in node.inputs if x is not None and x not in fed]
        return all(per_channel(float_array(x), channels) is not None for x in constants)
    if fed != [node.inputs[0]]:
        return False
    if op == "Conv":
        return attr(node, "group") == channels
    if op == "Pad" and len(node.inputs) < 4 and (amounts := array_of(operand(node, 1))) is not None:
        return not amounts[1::4].any()
    if op == "Slice" and len(node.inputs) > 3 and (axes := array_of(node.inputs[3])) is not None:
        return 1 not in axes % 4
    return op in POOLS or op == "BatchNormalization"
