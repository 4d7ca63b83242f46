"""Integer ops for ONNX Runtime. Tensors are unsigned, and stay in 8 bits from one convolution to the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tftrt_py._proto.engine_pb2 import TensorRange
from tftrt_py.precision.edit import CONTRIB, Editor, array_of, operand, sole_reader
from tftrt_py.precision.grids import Ranges, int8_layers, is_move, quantize_weights, unsigned_grid
from tftrt_py.precision.int8_rows import Rows, multiply_rows, quantize_rows

# These have a QLinear form in ONNX Runtime's own domain.
_ARITHMETIC = {"Add", "Mul", "Sigmoid", "GlobalAveragePool"}
_LARGEST_BIAS = 2**30


class Site(NamedTuple):
    """A node that runs on integers."""

    inputs: list[ir.Value]
    result: ir.Value | None  # None: it gives floats.
    clamp: tuple[float, float] = (-math.inf, math.inf)  # What the activations up to `result` come to.


def cpu_sites(graph: ir.Graph, kept: Collection[str], has_range: Callable[[ir.Value], bool]) -> dict[ir.Node, Site]:
    """The layers, and the light ops that lie between them and have their inputs in 8 bits anyway."""
    layers = {}
    for node in int8_layers(graph, kept):
        x = [operand(node)]
        site = _with_activations(node, x, kept) if node.op_type == "Conv" else Site(x, None)
        if node.op_type != "ConvTranspose" and all(has_range(v) for v in (*x, site.result) if v):
            layers[node] = site
    read = {site.inputs[0] for site in layers.values()}
    made: set[ir.Value | None] = set()
    sites: dict[ir.Node, Site] = {}
    for node in graph:
        if node in layers:
            sites[node] = layers[node]
        elif node.name in kept:
            continue
        elif is_move(node) and node.inputs[0] in made:
            sites[node] = Site([operand(node)], node.outputs[0])
        elif node.op_type in _ARITHMETIC and made.intersection(node.inputs):
            site = _with_activations(node, [operand(node, i) for i in range(len(node.inputs))], kept)
            if site.result and has_range(site.result) and all(v in made or v in read for v in site.inputs):
                sites[node] = site
        if node in sites and sites[node].result:
            made.add(sites[node].result)
    wanted = set(read)
    for node, site in reversed(list(sites.items())):
        if node in layers or site.result in wanted:
            wanted.update(site.inputs)
        else:
            del sites[node]
    return sites


def _clamp_of(node: ir.Node) -> tuple[float, float] | None:
    """The bounds of an activation that only clamps, and keeps zero."""
    if node.op_type not in ("Relu", "Clip"):
        return None
    bounds = [0.0 if node.op_type == "Relu" else -math.inf, math.inf]
    for index, value in enumerate(node.inputs[1:]):
        if (array := array_of(value)) is not None:
            bounds[index] = array.item()
        elif value is not None:
            return None
    return (bounds[0], bounds[1]) if bounds[0] <= 0 <= bounds[1] else None


def _with_activations(node: ir.Node, inputs: list[ir.Value], kept: Collection[str]) -> Site:
    result, low, high = node.outputs[0], -math.inf, math.inf
    while (reader := sole_reader(result)) and reader.name not in kept and (clamp := _clamp_of(reader)):
        result, low, high = reader.outputs[0], max(low, clamp[0]), min(high, clamp[1])
    return Site(inputs, result, (low, high))


class _Integers(NamedTuple):
    tensor: ir.Value
    scale: ir.Value
    zero: ir.Value
    bounds: TensorRange


def quantize_for_cpu(model: ir.Model, kept: Collection[str], ranges: Ranges, by_row: bool) -> None:
    editor, sites = Editor(model), cpu_sites(model.graph, kept, lambda value: value.name in ranges)
    # Looked up first, since a graph output's name moves to the value that replaces it.
    known = {x: ranges[x.name] for s in sites.values() for x in (*s.inputs, s.result) if x and x.name in ranges}
    held: dict[ir.Value, _Integers] = {}
    rows: dict[ir.Value, Rows] = {}
    successors: dict[ir.Value, ir.Value] = {}  # Of the products that are already replaced.

    def grid_of(value: ir.Value) -> _Integers:
        scale, zero = unsigned_grid(known[value])
        return _Integers(value, editor.constant(scale), editor.constant(zero, ir.DataType.UINT8), known[value])

    def integers(value: ir.Value) -> _Integers:
        if value not in held:
            grid = grid_of(value)
            held[value] = grid._replace(
                tensor=editor.apply("QuantizeLinear", successors.get(value, value), grid.scale, grid.zero)
            )
        return held[value]

    def product(node: ir.Node, x: ir.Value) -> ir.Value:
        if not by_row or x in held or known[x].step:
            return _matmul(editor, node, integers(x))
        if x not in rows:
            rows[x] = quantize_rows(editor, node)
        return multiply_rows(editor, node, rows[x])

    for node, site in sites.items():
        if site.result is None:
            [old] = node.outputs
            new = successors[old] = product(node, site.inputs[0])
            new.type, new.shape = old.type, old.shape
            editor.replace(old, new)
        else:
            inputs = list(map(integers, site.inputs))
            grid = inputs[0] if is_move(node) else grid_of(site.result)
            tensor = _clamp(editor, _emit(editor, node, inputs, grid), grid.bounds, site.clamp)
            held[site.result] = grid._replace(tensor=tensor)
            floats = editor.apply("DequantizeLinear", tensor, grid.scale, grid.zero)
            for old in dict.fromkeys((node.outputs[0], site.result)):
                for reader in old.consumers():
                    if reader.op_type == "Shape":
                        reader.replace_input_with(0, tensor)
                editor.replace(old, floats)
        weights = [x for x in node.inputs if x is not None]
        model.graph.remove(node, safe=True)
        for weight in weights:
            editor.release(weight)
    model.opset_imports[CONTRIB] = 1
    editor.finish()


def _emit(editor: Editor, node: ir.Node, inputs: list[_Integers], grid: _Integers) -> ir.Value:
    x = inputs[0]
    if node.op_type == "Conv":
        return _conv(editor, node, x, grid)
    if node.op_type in _ARITHMETIC:
        operands = [value for held in inputs for value in held[:3]]
        return editor.before(node, f"{CONTRIB}.QLinear{node.op_type}", *operands, grid.scale, grid.zero)
    rest = [node.inputs[1], x.zero, *node.inputs[3:]] if node.op_type == "Pad" else node.inputs[1:]
    return editor.before(node, node.op_type, x.tensor, *rest, **node.attributes)


def _clamp(editor: Editor, x: ir.Value, bounds: TensorRange, clamp: tuple[float, float]) -> ir.Value:
    """Most often the ends of the grid do this already."""
    scale, zero = unsigned_grid(bounds)
    ends = np.clip(np.rint(np.divide(clamp, scale)) + zero, 0, 255).tolist()
    if ends == [0, 255]:
        return x
    return editor.apply("Clip", x, *(editor.constant(end, ir.DataType.UINT8) for end in ends))


def _conv(editor: Editor, node: ir.Node, x: _Integers, grid: _Integers) -> ir.Value:
    step, _ = unsigned_grid(x.bounds)
    bias = array_of(node.inputs[2]) if node.inputs[2:] else None
    # A channel whose weights have all but vanished must still hold its bias in 32 bits.
    least = 0.0 if bias is None else np.abs(bias) / (step * _LARGEST_BIAS)
    steps, scales = quantize_weights(node, bool(x.bounds.step), least)
    scales = scales.ravel()
    weights = [editor.constant(steps, ir.DataType.INT8), editor.constant(scales)]
    weights.append(editor.constant(np.zeros(scales.size), ir.DataType.INT8))
    offsets = [] if bias is None else [editor.constant(np.rint(bias / (step * scales)), ir.DataType.INT32)]
    return editor.before(node, "QLinearConv", *x[:3], *weights, grid.scale, grid.zero, *offsets, **node.attributes)


def _matmul(editor: Editor, node: ir.Node, x: _Integers) -> ir.Value:
    steps, scales = quantize_weights(node, bool(x.bounds.step))
    weights = editor.constant(steps, ir.DataType.INT8), x.scale, editor.constant(scales.ravel()), x.zero
    zero = editor.constant(0, ir.DataType.INT8)
    return editor.before(node, f"{CONTRIB}.MatMulIntegerToFloat", x.tensor, *weights, zero)
