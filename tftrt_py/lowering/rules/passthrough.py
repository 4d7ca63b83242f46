"""Ops that hand their inputs on."""

from __future__ import annotations

from tftrt_py.graph import ops
from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import Builder, Lowered
from tftrt_py.lowering.registry import lowers


@lowers(*sorted(ops.PASS_THROUGH), "DeepCopy", "_CopyFromHostToGpu", dtypes=None)
def pass_through(b: Builder, node: Node) -> list[Lowered]:
    return b.values(node.inputs)
