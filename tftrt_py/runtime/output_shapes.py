"""Whether a graph's output shapes follow from its input shapes alone."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

_SIZED_BY_DATA = {"Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique"}

# From this input on, values set the output's shape.
_FIRST_SIZING_INPUT = {
    **dict.fromkeys(("ConstantOfShape", "Range", "BlackmanWindow", "HammingWindow", "HannWindow"), 0),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze"), 1),
    **dict.fromkeys(("AffineGrid", "Col2Im", "DFT", "STFT", "Tile", "TopK", "Unsqueeze"), 1),
}


def shapes_depend_on_data(graph: ir.Graph) -> bool:
    """Errs towards True. The nodes must be in order."""
    return any(node.op_type in _SIZED_BY_DATA for node in graph) or is_sized_by(graph, graph.inputs)


def is_sized_by(nodes: Iterable[ir.Node], sources: Iterable[ir.Value]) -> bool:
    """Whether the values of the sources reach an input that sets a shape."""
    from_data = set(sources)
    for node in nodes:
        first = 1 if node.op_type.startswith("Reduce") else _FIRST_SIZING_INPUT.get(node.op_type)
        if first is not None and from_data.intersection(node.inputs[first:]):
            return True
        if node.op_type not in ("Shape", "Size") and from_data.intersection(node.inputs):
            from_data.update(node.outputs)
    return False
