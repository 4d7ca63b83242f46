"""Estimates what int8 saves on the CPU engine, where each change of type is also a change of layout."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection

import onnx_ir as ir

from tftrt_py.precision.grids import channel_axis, weights_of
from tftrt_py.precision.int8_cpu import Site
from tftrt_py.rewrite.work import ASSUMED_DIMENSION
from tftrt_py.segment.union_find import UnionFind

# In multiply-adds of fp32, fitted to image models.
_SHARE_SAVED = 0.6
_CHANGE_OF_TYPE = 2_000_000
_EACH_CHANGED_ENTRY = 80
# In an engine with less work than this, an estimate is no better than the noise of a call.
_LEAST_WORK = 20_000_000


def _entries(value: ir.Value) -> int:
    """For one row of a batch."""
    return math.prod(size if isinstance(size, int) else ASSUMED_DIMENSION for size in list(value.shape or ())[1:])


def products(layer: ir.Node) -> int:
    weights = weights_of(layer)
    return weights.size // weights.shape[channel_axis(layer)] * _entries(layer.outputs[0])


def unprofitable(layers: Collection[ir.Node], sites: dict[ir.Node, Site]) -> list[ir.Node]:
    """The convolutions of each run of integer ops that saves less than it costs to enter and leave."""
    if sum(map(products, layers)) < _LEAST_WORK:
        return []
    nodes = [node for node, site in sites.items() if site.result is not None]
    numbers = {node: number for number, node in enumerate(nodes)}
    makers = {result: number for node, number in numbers.items() if (result := sites[node].result)}
    runs, first_readers = UnionFind(len(nodes)), dict(makers)
    for node, number in numbers.items():
        for x in sites[node].inputs:
            runs.attach(runs.find(number), runs.find(first_readers.setdefault(x, number)))
    gains: dict[int, float] = collections.defaultdict(float)
    for x, number in first_readers.items():
        floats = [reader for reader in x.consumers() if reader not in sites and reader.op_type != "Shape"]
        if x not in makers or floats or x.is_graph_output():
            gains[runs.find(number)] -= _CHANGE_OF_TYPE + _EACH_CHANGED_ENTRY * _entries(x)
    convolutions = [node for node in nodes if node.op_type == "Conv"]
    for node in convolutions:
        gains[runs.find(numbers[node])] += _SHARE_SAVED * products(node)
    return [node for node in convolutions if gains[runs.find(numbers[node])] < 0]
