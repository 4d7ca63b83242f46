"""Recognises GELU, written with Erf, Erfc or Tanh."""

from __future__ import annotations

import math

import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor, rewrites
from tftrt_py.lowering.optimize.nodes import operands
from tftrt_py.lowering.optimize.polynomial import expand, is_close, nearby, term

_ROOT_HALF = math.sqrt(0.5)
_SLOPE = math.sqrt(2 / math.pi)
# For each curve, the coefficients of x and of its cube in the curve's argument.
_ARGUMENTS = {"Erf": (_ROOT_HALF, 0), "Erfc": (-_ROOT_HALF, 0), "Tanh": (_SLOPE, 0.044715 * _SLOPE)}


@rewrites("Mul", "Div")
def fuse_gelu(g: Editor, node: ir.Node) -> ir.Value | None:
    [result] = node.outputs
    if result.dtype != ir.DataType.FLOAT:
        return None
    for curve in nearby(g, result):
        if mark := g.mark(curve, "Erfc"):
            kind, argument = mark.op, mark.input
        elif producer := g.made_by(curve, "Erf", "Tanh"):
            kind, [argument] = producer.op_type, operands(producer)
        else:
            continue
        linear, cubic = _ARGUMENTS[kind]
        for x in nearby(g, argument):
            inside = {term(x): linear} | ({term(x, x, x): cubic} if cubic else {})
            outside = {term(x, curve): 0.5} | ({} if kind == "Erfc" else {term(x): 0.5})
            if (
                is_close(expand(g, result, (x, curve)), outside)
                and is_close(expand(g, argument, (x,)), inside)
                and g.rank(x) == g.rank(result)
            ):
                return g.op("Gelu", x, approximate="tanh" if cubic else "none")
    return None
