"""Recognises PReLU, for which TensorFlow has no op."""

from __future__ import annotations

import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor, rewrites
from tftrt_py.lowering.optimize.nodes import operands
from tftrt_py.lowering.optimize.polynomial import expand, is_close, is_weight, sources, term, weighted


@rewrites("Add", "Sub")
def fuse_prelu(g: Editor, node: ir.Node) -> ir.Value | None:
    """For relu(x) - slope * relu(-x), and for relu(x) + slope * (x - abs(x)) / 2."""
    parts = sources(g, node, "Relu", "Abs")
    if len(parts) != 2:
        return None
    for positive, other in (parts, parts[::-1]):
        [x], [argument], [result] = operands(positive), operands(other), node.outputs
        terms = expand(g, result, (x, *positive.outputs, *other.outputs)) or {}
        if positive.op_type != "Relu" or terms.pop(term(*positive.outputs), None) != 1:
            continue
        key = next((key for key in terms if key >= term(*other.outputs)), None)
        if key is None or g.shape(x) is None or g.shape(x) != g.shape(result):
            continue
        slope, factor = key - term(*other.outputs), -terms.pop(key)
        if other.op_type == "Abs":
            fits, factor = argument is x and terms == {slope | term(x): factor}, 2 * factor
        else:
            fits = not terms and is_close(expand(g, argument, (x,)), {term(x): -1})
        if fits and is_weight(g, slope):
            return g.op("PRelu", x, weighted(g, slope, factor))
    return None


@rewrites("Where")
def fuse_selected_prelu(g: Editor, node: ir.Node) -> ir.Value | None:
    """For where(x > 0, x, slope * x), and its mirror image."""
    condition, yes, no = operands(node)
    test = g.made_by(condition, "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    if test is None:
        return None
    x, limit = operands(test)
    kept, scaled = (yes, no) if test.op_type.startswith("Greater") else (no, yes)
    if kept is not x or g.number(limit) != 0 or x.dtype != ir.DataType.FLOAT:
        return None
    terms = expand(g, scaled, (x,)) or {}
    if len(terms) != 1 or g.shape(x) is None or g.shape(x) != g.shape(node.outputs[0]):
        return None
    [(key, factor)] = terms.items()
    slope = key - term(x)
    return g.op("PRelu", x, weighted(g, slope, factor)) if key >= term(x) and is_weight(g, slope) else None
