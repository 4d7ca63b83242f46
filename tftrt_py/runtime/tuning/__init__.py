"""Rewrites a graph, as it loads, into the forms that ONNX Runtime is fastest at. TensorRT never sees them."""

from __future__ import annotations

import onnx_ir as ir

from tftrt_py.runtime.tuning.attention import fuse_attention
from tftrt_py.runtime.tuning.blocks import POOLS, fill_blocks
from tftrt_py.runtime.tuning.images import read_channels_last
from tftrt_py.runtime.tuning.moves import drop_unit_axis, split_transpose
from tftrt_py.runtime.tuning.narrow import compute_positions_together
from tftrt_py.runtime.tuning.prelu import spell_out_prelu
from tftrt_py.runtime.tuning.sequences import share_among_threads
from tftrt_py.runtime.tuning.tuner import Machine, Tuner

# In order. Each is given every node of these ops in the main graph.
_STEPS = (
    (fuse_attention, {"Softmax"}),
    (fill_blocks, {"Conv", "PRelu", *POOLS}),
    (read_channels_last, {"Conv"}),
    (compute_positions_together, {"Conv"}),
    (share_among_threads, {"Conv"}),
    (spell_out_prelu, {"PRelu"}),
    (split_transpose, {"Transpose"}),
    (drop_unit_axis, {"Add", "Sub", "Mul", "Div"}),
)


def tune(model: ir.Model, machine: Machine) -> bool:
    """Whether the model gained a last output: a number that is finite whenever the others are right."""
    tuner = Tuner(model, machine)
    for step, ops in _STEPS:
        for node in [node for node in model.graph if node.op_type in ops and not node.domain]:
            if node.graph is not None:
                step(tuner, node)
    tuner.finish()
    return tuner.is_guarded
