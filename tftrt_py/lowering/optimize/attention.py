"""Brings attention to the form that backends fuse: MatMul, Add of a mask, Softmax, MatMul."""

from __future__ import annotations

import math

import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor, rewrites
from tftrt_py.lowering.optimize.layout import behind_transpose, settle, transpose
from tftrt_py.lowering.optimize.nodes import operands
from tftrt_py.precision.edit import attr

# A score this low gets no weight beside any that a model produces.
_MASKED_SCORE = -3e4


@rewrites("Transpose")
def swap_product(g: Editor, node: ir.Node) -> ir.Value | None:
    """Keras computes keys times queries, and transposes the scores."""
    perm, matmul = list(attr(node, "perm", ())), g.only_from(operands(node)[0], "MatMul")
    rank = len(perm)
    if matmul is None or perm != [*range(rank - 2), rank - 1, rank - 2]:
        return None
    if not all(behind_transpose(g, x) and g.rank(x) == rank for x in operands(matmul)):
        return None
    return g.like(matmul, *(transpose(g, x, perm) for x in operands(matmul)[::-1]))


@rewrites("Where")
def unspread_mask(g: Editor, node: ir.Node) -> ir.Value | None:
    """Keras brings a mask to the size of the scores by combining it with ones."""
    condition, scores, filler = operands(node)
    both = g.made_by(condition, "And")
    for ones, mask in (operands(both), operands(both)[::-1]) if both else ():
        expand = g.made_by(ones, "Expand")
        if expand and g.number(expand.inputs[0]) and g.shape(ones) is not None and g.shape(ones) == g.shape(scores):
            return g.like(node, mask, scores, filler)
    return None


@rewrites("MatMul")
def add_mask(g: Editor, node: ir.Node) -> ir.Value | None:
    """Keras selects by the mask both before and after the Softmax, which keeps the three from fusing.

    Adding -inf does the same, except in rows that are masked throughout. Those are zeroed in the result.
    """
    weights, values = operands(node)
    found = _masked_softmax(g, weights)
    if found is None or node.graph is not g.graph or weights.dtype != ir.DataType.FLOAT:
        return None
    softmax, mask, scores = found

    def number(value: float) -> ir.Value:
        return g.constant(value, weights.dtype)

    kept = g.op("Cast", mask, to=int(ir.DataType.FLOAT))
    row_is_kept = g.op("ReduceMax", kept, g.constant([-1]))
    bias = g.op("Where", g.op("Less", kept, row_is_kept), number(-math.inf), number(0))
    attended = g.like(node, g.like(softmax, g.op("Add", scores, bias)), values)
    # The transpose that puts the heads back is part of what backends fuse, so it comes first.
    is_split = g.rank(attended) == g.rank(mask) == 4
    perm = [0, 2, 1, 3] if is_split else []
    result = settle(g.op("Mul", transpose(g, attended, perm), transpose(g, row_is_kept, perm)))
    # Selecting hides a masked score that is NaN or infinite, and adding does not.
    g.require(g.op("Not", g.op("IsNaN", g.op("ReduceMean", result, keepdims=0))))
    return transpose(g, result, perm)


def _masked_softmax(g: Editor, weights: ir.Value) -> tuple[ir.Node, ir.Value, ir.Value] | None:
    """The Softmax, mask and scores of where(mask, softmax(where(mask, scores, very low)), 0)."""
    after = g.only_from(weights, "Where")
    softmax = after and g.only_from(operands(after)[1], "Softmax")
    before = softmax and g.only_from(operands(softmax)[0], "Where")
    if not (after and softmax and before):
        return None
    mask, scores, filler = operands(before)
    rank = g.rank(weights) or 0
    is_along_keys = rank > 1 and g.rank(mask) and attr(softmax, "axis", -1) in (-1, rank - 1)
    is_masked = after.inputs[0] is mask and g.number(after.inputs[2]) == 0
    is_low = -math.inf < (g.number(filler) or 0) <= _MASKED_SCORE
    return (softmax, mask, scores) if is_along_keys and is_masked and is_low else None
