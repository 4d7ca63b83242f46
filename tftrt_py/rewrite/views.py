"""Copies of an entry's graph that know more than can be proved: guessed ranks, or one set of input shapes."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping

from tftrt_py.graph.ir import Facts, Graph, Node, Value, recorded_shape
from tftrt_py.graph.types import HANDLE_DTYPES, Shape, shape_fits
from tftrt_py.options import Dims
from tftrt_py.passes.infer import Inference
from tftrt_py.rewrite.entry import Entry


def identity_of(node: Node) -> Hashable:
    """The same for the copies that inlining makes of one node of the model."""
    return node.name if node.origin is None else (id(node.origin), node.origin.name)


class SeenShapes:
    """The shapes that samples gave to tensors of unknown rank."""

    def __init__(self) -> None:
        self._shapes: dict[Hashable, Counter[Dims]] = defaultdict(Counter)

    @staticmethod
    def _keys(graph: Graph, value: Value) -> list[Hashable]:
        # A saved function never runs on samples, but its twin in the top-level graph does.
        return [(graph.name, value.name), (identity_of(value.producer), value.index)]

    def add(self, graph: Graph, value: Value, shape: Dims) -> None:
        for key in self._keys(graph, value):
            self._shapes[key][shape] += 1

    def get(self, graph: Graph, value: Value) -> Dims | None:
        """Of those that a loop gave it, the one whose size is nearest the mean."""
        counts = next((self._shapes[key] for key in self._keys(graph, value) if key in self._shapes), None)
        if counts is None:
            return None
        mean = sum(math.prod(shape) * count for shape, count in counts.items()) / counts.total()
        return min(sorted(counts), key=lambda shape: abs(math.prod(shape) - mean))


def lacks_rank(value: Value) -> bool:
    return value.shape is None and value.dtype not in HANDLE_DTYPES and bool(value.uses)


def _has_all_ranks(graph: Graph) -> bool:
    return not any(lacks_rank(value) for inner in graph.walk() for node in inner for value in node.outputs)


def _fed_shapes(entry: Entry, graph: Graph, shapes: Mapping[str, Mapping[str, Dims]]) -> dict[Value, Dims]:
    """`shapes` is by call and then by input name."""
    fed = {}
    for call in entry.calls:
        for name, shape in shapes.get(call.name, {}).items():
            value = graph.inputs[call.feeds[name]]
            if shape_fits(shape, value.shape):
                fed[value] = shape
    return fed


def with_guessed_ranks(
    entry: Entry, shapes: Mapping[str, Mapping[str, Dims]], seen: SeenShapes, inference: Inference
) -> Graph:
    """The graph to lower from. It is the entry's own if that has every rank."""
    if _has_all_ranks(entry.graph):
        return entry.graph
    graph = entry.graph.copy()
    fed = _fed_shapes(entry, graph, shapes)

    def guess(inner: Graph, value: Value) -> Shape:
        sampled = fed[value] if value in fed else seen.get(inner, value)
        recorded = recorded_shape(value)
        if sampled is None or (recorded is not None and shape_fits(sampled, recorded)):
            return recorded
        return (None,) * len(sampled)

    inference.annotate(graph, guess)
    return graph


def at_shapes(entry: Entry, shapes: Mapping[str, Mapping[str, Dims]], seen: SeenShapes, inference: Inference) -> Graph:
    """The graph as it is when its inputs have these shapes."""
    fed = _fed_shapes(entry, entry.graph, shapes)
    if _has_all_ranks(entry.graph) and all(value.shape == shape for value, shape in fed.items()):
        return entry.graph
    graph = entry.graph.copy()
    fed = _fed_shapes(entry, graph, shapes)
    for value, shape in fed.items():
        value.facts = Facts(shape)

    def guess(inner: Graph, value: Value) -> Shape:
        sampled = fed[value] if value in fed else seen.get(inner, value)
        return recorded_shape(value) if sampled is None else sampled

    inference.annotate(graph, guess)
    return graph
