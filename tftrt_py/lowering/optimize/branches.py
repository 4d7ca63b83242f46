"""TensorRT-RTX fails to build an If whose branches give different dynamic shapes, but it builds one whose
branches each give a vector and the shape to restore.
"""

from __future__ import annotations

import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor
from tftrt_py.lowering.optimize.nodes import bodies


def flatten_uneven_results(g: Editor) -> None:
    """Not inside loops, where no shape may depend on the data."""
    pending = [g.graph]
    while pending:
        for node in [node for node in pending.pop() if node.op_type == "If"]:
            pending += bodies(node)
            for index, result in enumerate(tuple(node.outputs)):
                shapes = {g.shape(body.outputs[index]) for body in bodies(node)}
                if len(shapes) > 1 and result.shape is not None:
                    _flatten(g, node, index, result.shape)


def _flatten(g: Editor, node: ir.Node, index: int, shape: ir.Shape) -> None:
    old, emitted = node.outputs[index], []

    def op(op_type: str, *inputs: ir.Value, **attrs: int) -> ir.Value:
        emitted.append(g.detached(node, op_type, inputs, ir.convenience.convert_attributes(attrs), 1))
        return emitted[-1].outputs[0]

    for body in bodies(node):
        x = body.outputs[index]
        flat, sizes = op("Reshape", x, g.constant([-1])), op("Shape", x)
        flat.type, flat.shape = x.type, ir.Shape([None])
        sizes.type, sizes.shape = ir.TensorType(ir.DataType.INT64), ir.Shape([len(shape)])
        body.extend(emitted)
        emitted.clear()
        body.outputs[index] = flat
        body.outputs.append(sizes)

    node.resize_outputs(len(node.outputs) + 1)
    sizes, uses = node.outputs[-1], old.uses()
    sizes.name = f"{old.name}_shape"
    # A sum of one row changes nothing, and keeps TensorRT from tracing the sizes into the branches.
    summed = op("CumSum", op("Unsqueeze", sizes, g.constant([0])), g.constant(0, ir.DataType.INT32))
    sizes = op("Squeeze", summed, g.constant([0]))
    parts = [
        g.constant([n]) if isinstance(n, int) else op("Gather", sizes, g.constant([axis]))
        for axis, n in enumerate(shape.dims)
    ]
    restored = op("Reshape", old, op("Concat", *parts, axis=0), allowzero=1)
    restored.type, restored.shape, old.shape = old.type, shape, ir.Shape([None])
    node.append(emitted)
    for user, slot in uses:
        user.replace_input_with(slot, restored)
    assert node.graph is not None
    for position, value in enumerate(node.graph.outputs):
        if value is old:
            node.graph.outputs[position] = restored
    g.shapes[restored] = g.shapes.pop(old, None)
