"""Comparisons, logic, Select and Cast."""

from __future__ import annotations

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import Builder, OnnxValue, carrier
from tftrt_py.lowering.registry import FLOATS, NARROW, TENSORS, dims, lowers, rank
from tftrt_py.lowering.rules.arithmetic import (
    ALL_NUMBERS,
    apply,
    as_float32,
    choose,
    require_same_shape,
    require_same_size,
    unsqueeze,
)

_ORDERINGS = {
    "Less": "Less",
    "LessEqual": "LessOrEqual",
    "Greater": "Greater",
    "GreaterEqual": "GreaterOrEqual",
}


@lowers(*_ORDERINGS, dtypes=ALL_NUMBERS)
def ordering(b: Builder, node: Node) -> OnnxValue:
    return b.op(_ORDERINGS[node.op], *b.values(node.inputs))


@lowers("Equal", "NotEqual", dtypes=TENSORS)
def equality(b: Builder, node: Node) -> OnnxValue:
    x, y = node.inputs
    for sizes in zip(dims(x)[::-1], dims(y)[::-1], strict=False):
        if len(set(sizes) - {None, 1}) > 1:
            raise Unsupported("the shapes of its inputs do not broadcast")
    is_bool = x.dtype == "bool"
    result = b.op("Xor" if is_bool else "Equal", *b.values(node.inputs))
    return b.op("Not", result) if is_bool == (node.op == "Equal") else result


@lowers("ApproximateEqual", dtypes=FLOATS)
def approximate_equal(b: Builder, node: Node) -> OnnxValue:
    require_same_shape(b, *node.inputs)
    distance = b.op("Abs", b.op("Sub", *b.values(node.inputs)))
    return apply(b, "LessOrEqual", distance, node.attr("tolerance"), dtype=node.attr("T"))


@lowers("LogicalAnd", "LogicalOr", "LogicalNot", dtypes=None)
def logical(b: Builder, node: Node) -> OnnxValue:
    return b.op(node.op.removeprefix("Logical"), *b.values(node.inputs))


@lowers("SelectV2", dtypes=TENSORS)
def select_v2(b: Builder, node: Node) -> OnnxValue:
    condition, yes, no = b.values(node.inputs)
    return choose(b, condition, yes, no, node.attr("T"))


@lowers("Select", dtypes=TENSORS)
def select(b: Builder, node: Node) -> OnnxValue:
    condition, yes, no = node.inputs
    require_same_shape(b, yes, no)
    mask = b.value(condition)
    if rank(condition) == 1 < rank(yes):
        # A vector picks whole rows, where broadcasting would pick columns.
        require_same_size(b, condition, 0, yes, 0)
        mask = unsqueeze(b, mask, range(1, rank(yes)))
    elif rank(condition):
        require_same_shape(b, condition, yes)
    return choose(b, mask, b.value(yes), b.value(no), yes.dtype)


@lowers("Cast", dtypes=None)
def cast(b: Builder, node: Node) -> OnnxValue:
    """Not with `Truncate` between float types. A float out of a narrow integer's range runs in TensorFlow."""
    [value], target = node.inputs, node.outputs[0].dtype
    source = value.dtype
    if source not in TENSORS or target not in TENSORS:
        raise Unsupported(f"TensorRT has no cast from {source} to {target}")
    x = b.value(value)
    if source == target:
        return x
    if node.attr("Truncate") and source in FLOATS and target in FLOATS and target != "float32":
        raise Unsupported("ONNX has no truncating cast")
    if target == "bool":
        return b.op("Not", apply(b, "Equal", x, 0, dtype=source))
    if source in FLOATS and target in NARROW:
        # What TensorFlow makes of a float that does not fit depends on the processor.
        limits, x = np.iinfo(target), as_float32(b, value)
        b.require(b.op("And", apply(b, "Greater", x, limits.min - 1), apply(b, "Less", x, limits.max + 1)))
        return b.cast(x, target)
    result = x if carrier(source) == carrier(target) else b.cast(x, target)
    fits = source == "bool" or (source in NARROW and target in NARROW and np.can_cast(source, target))
    return result if fits else b.confine(result, target)
