"""Takes out the arithmetic of a fake-quant op where a real quantization follows and rounds in its place."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from tftrt_py.precision.edit import Editor, array_of, operand
from tftrt_py.precision.grids import Ranges, int8_layers, origins


def skip_fake_quant(model: ir.Model, kept: Collection[str], ranges: Ranges) -> None:
    if not any(bounds.unrounded for bounds in ranges.values()):
        return
    graph, editor = model.graph, Editor(model, "clamped")
    values = {x.name: x for node in graph for x in node.inputs if x is not None}
    results = {}
    for layer in int8_layers(graph, kept):
        x = origins(operand(layer))[-1]
        producer = x.producer()
        if producer and producer.name not in kept and x.name in ranges and ranges[x.name].unrounded:
            results[x] = ranges[x.name]
    for result, bounds in results.items():
        x = values[bounds.unrounded]
        for transpose in reversed(_transposes_between(result, x)):
            x = editor.apply("Transpose", x, **transpose.attributes)
        ends = editor.constant(bounds.low), editor.constant(bounds.high)
        clamped = values[bounds.name] = editor.apply("Clip", x, *ends)
        editor.replace(result, clamped)
        if clamped.name != bounds.name:  # The recipe knows it by this name.
            result.name, clamped.name = clamped.name, bounds.name
    editor.finish()


def _transposes_between(result: ir.Value, start: ir.Value) -> list[ir.Node]:
    """A change of layout may have come to rest amid the arithmetic. The last comes first."""
    found = []
    while result.name != start.name and (node := result.producer()) is not None:
        found += [node] * (node.op_type == "Transpose")
        result = next(x for x in node.inputs if x is not None and array_of(x) is None)
    return found
