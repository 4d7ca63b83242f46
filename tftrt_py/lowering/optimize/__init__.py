"""Rewrites the plain ONNX that the rules emit into the graph that is stored. It reads no large weight."""

from __future__ import annotations

import onnx_ir as ir

from tftrt_py.lowering.builder import VALIDITY_OUTPUT
from tftrt_py.lowering.optimize import (
    affine,
    attention,
    branches,
    checks,
    dilation,
    gelu,
    hard_sigmoid,
    layout,
    norms,
    padding,
    prelu,
    redundancy,
    reshapes,
)
from tftrt_py.lowering.optimize.editor import Editor

_CLEAN = (
    redundancy.fold_small,
    redundancy.skip_copy,
    redundancy.skip_neutral,
    redundancy.skip_cast,
    checks.skip_count,
    checks.count_now,
    layout.merge_transposes,
    reshapes.merge_views,
    reshapes.keep_reduced_axes,
    redundancy.reuse,
)
_LAYOUT = (
    layout.pass_join,
    layout.pass_reduction,
    layout.pass_unsqueeze,
    layout.pass_slice,
    layout.pass_axis_op,
    layout.pass_per_axis_op,
    layout.pass_shape,
)


def optimize(model: ir.Model) -> None:
    """Edits the model in place. It may gain or lose its validity output."""
    g = Editor(model)
    # First, since the marks that rules leave on their nodes do not outlast other edits.
    g.sweep(gelu.fuse_gelu, dilation.dilate)
    g.forget()
    g.sweep(*_CLEAN, reshapes.unflatten_matmul, attention.swap_product, padding.measure_before_pad)
    g.sweep(
        norms.fuse_norm,
        hard_sigmoid.fuse_hard_sigmoid,
        prelu.fuse_prelu,
        prelu.fuse_selected_prelu,
        attention.unspread_mask,
        attention.add_mask,
        checks.skip_repeated_check,
    )
    g.sweep(*_CLEAN, *_LAYOUT)
    g.sweep(
        *_CLEAN,
        affine.fold_affine,
        padding.fold_pad,
        padding.fold_crop,
        layout.reshape_for_transpose,
        reshapes.activate_before_view,
        reshapes.stay_in_one_row,
    )
    g.sweep(*_CLEAN, reshapes.pool_globally, layout.lift_over_scaling, affine.fuse_batch_norm)
    outputs = model.graph.outputs
    flag = outputs[-1].producer() if outputs and outputs[-1].name == VALIDITY_OUTPUT else None
    if flag is not None and g.number(flag.inputs[0]):
        outputs.pop()
        model.graph.remove(flag, safe=True)
    branches.flatten_uneven_results(g)
    g.finish()
