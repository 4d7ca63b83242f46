"""Shortens the checks behind the validity flag, which in a small engine can outnumber its other ops."""

from __future__ import annotations

import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor, rewrites
from tftrt_py.lowering.optimize.nodes import operands, optional
from tftrt_py.precision.edit import attr

_LINKS = "tftrt.links"


@rewrites("Equal")
def skip_count(g: Editor, node: ir.Node) -> ir.Value | None:
    """The builder counts a check's failures without knowing its shape. One entry needs no counting."""
    total = g.only_from(operands(node)[0], "ReduceSum")
    if total is None or not _sums_all(total):
        return None
    cast = g.only_from(operands(total)[0], "Cast")
    negation = cast and g.only_from(operands(cast)[0], "Not")
    if cast is None or negation is None or g.number(node.inputs[1]) != 0 or g.rank(operands(node)[1]):
        return None
    [check] = operands(negation)
    widened = g.made_by(check, "Unsqueeze")
    check = operands(widened)[0] if widened else check
    if (shape := g.shape(check)) is not None and set(shape) <= {1}:
        return g.op("Squeeze", check, g.constant(range(len(shape)))) if shape else check
    if widened and shape:
        return g.like(node, g.like(total, g.like(cast, g.like(negation, check))), node.inputs[1])
    return None


@rewrites("ReduceSum")
def count_now(g: Editor, node: ir.Node) -> ir.Value | None:
    """For a check that turned out to be constant."""
    counts = g.array(operands(node)[0])
    if counts is None or counts.dtype.kind != "i" or not _sums_all(node):
        return None
    return g.constant(counts.sum(dtype=counts.dtype), operands(node)[0].dtype)


def _sums_all(node: ir.Node) -> bool:
    return not (optional(node, 1) or attr(node, "keepdims", 1) or attr(node, "noop_with_empty_axes"))


@rewrites("And")
def skip_repeated_check(g: Editor, node: ir.Node) -> ir.Value | None:
    """The checks form one chain of Ands, and each layer of a model tends to add the same ones."""
    chain, check = operands(node)
    # Only a lone reader may take over the set, and add to it.
    inherits = g.only_from(chain, "And") and _LINKS in chain.meta
    links = chain.meta[_LINKS] if inherits else {chain}
    if check in links:
        return chain
    links.add(check)
    chain.meta.pop(_LINKS, None)
    node.outputs[0].meta[_LINKS] = links
    return None
