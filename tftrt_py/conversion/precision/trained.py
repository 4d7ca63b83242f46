"""The ranges that a model learnt in training, from its fake-quant ops."""

from __future__ import annotations

import collections
import math

import numpy as np
import onnx_ir as ir

from tftrt_py._proto.engine_pb2 import TensorRange
from tftrt_py.graph.ir import Graph, Node
from tftrt_py.lowering.builder import source_of
from tftrt_py.precision.edit import array_of, operand
from tftrt_py.precision.grids import is_move


def is_fake_quant(node: Node) -> bool:
    return node.op.startswith(("FakeQuantWithMinMax", "QuantizeAndDequantize")) and "Grad" not in node.op


def trained_ranges(segment: Graph, graph: ir.Graph) -> dict[str | None, TensorRange]:
    """By tensor of the segment's ONNX graph."""
    lowered = collections.defaultdict(list)
    for step in graph:
        if not is_move(step):
            lowered[source_of(step.name or "")].append(step)
    ranges: dict[str | None, TensorRange] = {}
    for node in filter(is_fake_quant, segment):
        if (steps := lowered[node.name]) and (bounds := _range_of(node)):
            bounds.name = str(steps[-1].outputs[0].name)
            inside = {step.outputs[0] for step in steps}
            reads = {_untransposed(x) for step in steps for x in step.inputs if x and array_of(x) is None}
            reads -= inside
            if bounds.step and len(reads) == 1:
                bounds.unrounded = str(reads.pop().name)
            ranges[bounds.name] = bounds
    for step in filter(is_move, graph):
        if bounds := ranges.get(operand(step).name):
            name = str(step.outputs[0].name)
            ranges[name] = TensorRange(name=name, low=bounds.low, high=bounds.high, step=bounds.step)
    return ranges


def _untransposed(x: ir.Value) -> ir.Value:
    while (node := x.producer()) is not None and node.op_type == "Transpose":
        x = operand(node)
    return x


def _range_of(node: Node) -> TensorRange | None:
    """The least and greatest result. There is a step only where one 8-bit grid holds every result."""
    if len(node.inputs) == 1:
        prefix = "" if node.op.startswith("Fake") else "input_"
        ends = [np.asarray(node.attr(prefix + end)) for end in ("min", "max")]
    else:
        ends = [array for value in node.inputs[1:3] if (array := value.constant) is not None]
    bits = node.attr("num_bits") or node.inputs[3].constant
    if len(ends) < 2 or bits is None or not node.attr("range_given", True):
        return None
    low, high, narrow = float(ends[0].min()), float(ends[1].max()), int(node.attr("narrow_range", False))
    if not -math.inf < low < high < math.inf:
        return None
    if node.op.startswith("Fake"):
        count = 2 ** int(bits) - 1 - narrow
        step = (high - low) / count
        first = -math.floor(min(max(-low / step, 0), count) + 0.5)
        last = first + count
    else:
        size = 2 ** (int(bits) - node.attr("signed_input"))
        first, last = narrow - size if node.attr("signed_input") else 0, size - 1
        step = max(low / first if first else 0, high / last)
    is_grid = int(bits) == 8 and ends[0].size == 1
    return TensorRange(low=first * step, high=last * step, step=step if is_grid else 0) if step > 0 else None
