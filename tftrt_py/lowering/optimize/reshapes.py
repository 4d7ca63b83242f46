"""Merges and removes reshapes, among them those that Tensordot puts around a MatMul."""

from __future__ import annotations

import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor, rewrites
from tftrt_py.lowering.optimize.nodes import (
    ACTIVATIONS,
    CONVOLUTIONS,
    ELEMENTWISE,
    REDUCTIONS,
    VIEWS,
    operands,
    optional,
)
from tftrt_py.lowering.optimize.shapes import reduced_axes
from tftrt_py.lowering.optimize.sizes import Sizes, product
from tftrt_py.precision.edit import attr

_ROW_AXIS = 2


def _shapes(g: Editor, view: ir.Node | None) -> tuple[Sizes, Sizes] | None:
    """The shapes before and after, if they are sure to fit. A reshape that may fail has to stay."""
    if view is None:
        return None
    before, after = g.shape(operands(view)[0]), g.shape(view.outputs[0])
    if before is None or after is None or product(before) != product(after):
        return None
    return before, after


@rewrites(*VIEWS)
def merge_views(g: Editor, node: ir.Node) -> ir.Value | None:
    shapes, x = _shapes(g, node), operands(node)[0]
    if shapes is None:
        return None
    before, after = shapes
    inner = g.made_by(x, *VIEWS)
    if inner and _shapes(g, inner) and (merged := g.reshape(operands(inner)[0], after)):
        return merged
    has_computed_shape = node.op_type == "Reshape" and g.array(node.inputs[1]) is None
    return g.reshape(x, after) if before == after or has_computed_shape else None


@rewrites("Reshape")
def unflatten_matmul(g: Editor, node: ir.Node) -> ir.Value | None:
    """ONNX's MatMul takes any number of leading axes, so there is no need to merge and split them."""
    matmul = g.only_from(operands(node)[0], "MatMul")
    if matmul is None or g.rank(operands(matmul)[1]) != 2:
        return None
    flatten = g.made_by(operands(matmul)[0], "Reshape")
    inner, outer = _shapes(g, flatten), _shapes(g, node)
    if flatten is None or inner is None or outer is None:
        return None
    (source, rows), (flat, wanted) = inner, outer
    if len(rows) != 2 or len(wanted) < 2:
        return None
    # The rows may span several axes of the source, and the columns several of the result.
    leading = next((wanted[:n] for n in range(len(wanted), 0, -1) if product(wanted[:n]) == flat[0]), ())
    if len(leading) < 2 or source[: len(leading)] != leading:
        return None
    x = g.reshape(operands(flatten)[0], (*leading, rows[1]))
    return x and g.reshape(g.like(matmul, x, matmul.inputs[1]), wanted)


@rewrites(*VIEWS)
def keep_reduced_axes(g: Editor, node: ir.Node) -> ir.Value | None:
    reduction = g.only_from(operands(node)[0], *REDUCTIONS)
    shape = reduction and g.shape(operands(reduction)[0])
    if reduction is None or not shape or attr(reduction, "keepdims", 1):
        return None
    axes = reduced_axes(g, reduction, len(shape))
    if axes is None or g.shape(node.outputs[0]) != tuple(1 if i in axes else n for i, n in enumerate(shape)):
        return None
    return g.like(reduction, *reduction.inputs, keepdims=1)


@rewrites(*ACTIVATIONS)
def activate_before_view(g: Editor, node: ir.Node) -> ir.Value | None:
    """A 1-D convolution is a 2-D one and a Squeeze, which would keep the activation from fusing."""
    view = g.only_from(operands(node)[0], *VIEWS)
    if view is None or not g.only_from(operands(view)[0], *CONVOLUTIONS):
        return None
    return g.like(view, g.like(node, view.inputs[0], *node.inputs[1:]), *view.inputs[1:])


@rewrites(*ELEMENTWISE, "Pad")
def stay_in_one_row(g: Editor, node: ir.Node) -> ir.Value | None:
    """Between 1-D convolutions, keeps the axis that makes them 2-D. Pads and sums can then fuse with them."""
    fed = [x for x in node.inputs if x is not None and not g.is_fixed(x)]
    squeezes = {x: view for x in fed if (view := g.made_by(x, "Squeeze")) and g.rank(operands(view)[0]) == 4}
    if not fed or node.outputs[0].dtype != ir.DataType.FLOAT or g.rank(node.outputs[0]) != 3:
        return None
    if any(x not in squeezes or g.integers(optional(squeezes[x], 1)) != [_ROW_AXIS] for x in fed):
        return None

    def widened(x: ir.Value | None) -> ir.Value | None:
        if x in squeezes:
            return operands(squeezes[x])[0]
        return g.op("Unsqueeze", x, g.constant([-2])) if x is not None and g.rank(x) else x

    inputs = list(node.inputs)
    if node.op_type != "Pad":
        inputs = list(map(widened, inputs))
    elif fed == inputs[:1] and (amounts := g.integers(inputs[1])) and optional(node, 3) is None:
        inputs[:2] = widened(inputs[0]), g.constant([*amounts[:2], 0, *amounts[2:5], 0, amounts[5]])
    else:
        return None
    return g.op("Squeeze", g.like(node, *inputs), g.constant([_ROW_AXIS]))


@rewrites("ReduceMean")
def pool_globally(g: Editor, node: ir.Node) -> ir.Value | None:
    """Backends pool in the blocked layout of their convolutions, but leave it to reduce."""
    x = operands(node)[0]
    if g.rank(x) != 4 or reduced_axes(g, node, 4) != [2, 3] or x.dtype != ir.DataType.FLOAT:
        return None
    pooled = g.op("GlobalAveragePool", x)
    return pooled if attr(node, "keepdims", 1) else g.op("Squeeze", pooled, g.constant([2, 3]))
