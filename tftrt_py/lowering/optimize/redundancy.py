"""Removes work whose result is already there: constants, repeats, and ops that change nothing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor, rewrites
from tftrt_py.lowering.optimize.nodes import operands, optional
from tftrt_py.precision.edit import attr
from tftrt_py.runtime.fold import evaluate

_TYPE = ir.DataType
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "And": True, "Or": False}
# The types that hold every value of another.
_WIDER = {
    _TYPE.BOOL: (_TYPE.INT32, _TYPE.INT64, _TYPE.FLOAT, _TYPE.FLOAT16, _TYPE.BFLOAT16),
    _TYPE.INT32: (_TYPE.INT64,),
    _TYPE.FLOAT16: (_TYPE.FLOAT,),
    _TYPE.BFLOAT16: (_TYPE.FLOAT,),
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Where": np.where,
}
_PLAIN_ATTRIBUTES = tuple(ir.AttributeType[name] for name in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS"))


@rewrites()
def fold_small(g: Editor, node: ir.Node) -> Sequence[ir.Value] | None:
    """Works out sizes that are known, and arithmetic on small constants."""
    output = node.outputs[0]
    entries = g.tracked.get(output)
    if entries and len(node.outputs) == 1 and all(isinstance(n, int) for n in entries):
        return [g.constant(entries if g.shape(output) else entries[0], output.dtype)]
    if output not in g.folded and node.op_type not in _LOGIC:
        return None
    given = [g.array(x) for x in node.inputs if x is not None]
    if any(array is None for array in given):
        return None
    if output in g.folded:
        arrays = evaluate(node)
    else:
        # Broadcasting two vectors could give a large matrix.
        is_small = len({array.shape for array in given if array is not None and array.size != 1}) <= 1
        arrays = [np.asarray(_LOGIC[node.op_type](*given))] if is_small else None
    return [g.constant(array, _TYPE.from_numpy(array.dtype)) for array in arrays] if arrays else None


@rewrites()
def reuse(g: Editor, node: ir.Node) -> Sequence[ir.Value] | None:
    """Takes the result of an earlier node that does the same, or that comes to the same sizes."""
    key = _work_of(g, node)
    earlier = g.visit.seen.get(key)
    if earlier is not None and earlier.graph is not None:
        return earlier.outputs
    g.visit.seen[key] = node
    return None


def _work_of(g: Editor, node: ir.Node) -> Hashable:
    output = node.outputs[0]
    entries = g.tracked.get(output)
    if entries and len(node.outputs) == 1 and None not in entries:
        return output.dtype, g.shape(output), entries
    if node.op_type.startswith("Random") or any(a.type not in _PLAIN_ATTRIBUTES for a in node.attributes.values()):
        return node
    attributes = tuple(sorted((name, repr(a.value)) for name, a in node.attributes.items()))
    return node.op_type, attributes, len(node.outputs), tuple(_operand_key(x) for x in node.inputs)


def _operand_key(value: ir.Value | None) -> Hashable:
    """Each TensorFlow constant has an initializer of its own, even if another equals it."""
    tensor = None if value is None else value.const_value
    if tensor is None or tensor.size > 16:
        return value
    return tensor.dtype, tensor.shape.dims, np.asarray(tensor.numpy()).tobytes()


@rewrites("Identity", "Concat", "Expand", "Tile", "Pad", "Slice")
def skip_copy(g: Editor, node: ir.Node) -> ir.Value | None:
    x, op = operands(node)[0], node.op_type
    if op in ("Identity", "Concat"):
        return x if len(node.inputs) == 1 else None
    if g.shape(x) is None or g.shape(x) != g.shape(node.outputs[0]):
        return None
    if op == "Pad":
        return x if set(g.integers(node.inputs[1]) or ()) == {0} else None
    if op == "Slice" and optional(node, 4) is not None:
        return x if set(g.integers(node.inputs[4]) or ()) == {1} else None
    return x


@rewrites(*_NEUTRAL)
def skip_neutral(g: Editor, node: ir.Node) -> ir.Value | None:
    op, pair, dtype = node.op_type, operands(node), node.outputs[0].dtype
    if op in ("And", "Or") and pair[0] is pair[1]:
        return pair[0]
    if dtype is None or (op in ("Add", "Sub") and not dtype.is_integer()):  # A float 0 can change the sign of 0.
        return None
    for x, other in (pair,) if op in ("Sub", "Div") else (pair, pair[::-1]):
        if g.number(other) == _NEUTRAL[op] and (g.rank(other) or 0) <= (g.rank(x) or 0):
            return x
    return None


@rewrites("Cast")
def skip_cast(g: Editor, node: ir.Node) -> ir.Value | None:
    [x], target = operands(node), attr(node, "to")
    if x.dtype == target:
        return x
    if (inner := g.made_by(x, "Cast")) is not None:
        [source] = operands(inner)
        if source.dtype == target and x.dtype in _WIDER.get(source.dtype, ()):
            return source
    return None
