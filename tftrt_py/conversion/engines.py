"""Segments on their way to being engines, and the graphs that hold them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.conversion.samples import Spool
from tftrt_py.graph.ir import Graph, inner_graphs
from tftrt_py.graph.types import Constant, numpy_dtype
from tftrt_py.options import Dims
from tftrt_py.passes.pipeline import run_pass
from tftrt_py.passes.simplify import prune
from tftrt_py.rewrite.entry import Entry
from tftrt_py.rewrite.plan import Segment, graph_at, nodes_named
from tftrt_py.rewrite.replace import StoreWeight, externalize_weights, is_weight, replace_segment
from tftrt_py.runtime.buffers import Buffer, as_bytes
from tftrt_py.runtime.pack import Blobs, BlobSet, Pack, digest_of, read_array, write_pack
from tftrt_py.tf.model import Rewritten

# Below this, weights stay in memory. Above it they go to a file that the builder and the check both map.
_SPILL_BYTES = 16 << 20


@dataclass(eq=False)
class Draft:
    """One engine, and what has been learnt about it."""

    segment: Segment
    record: EngineRecord
    weights: list[str]
    # The calls that the samples caused: the inputs of some, and the shapes and small integers of all.
    seen_inputs: Spool = field(default_factory=Spool)
    seen_shapes: list[tuple[Dims, ...]] = field(default_factory=list)
    seen_values: dict[int, list[np.ndarray]] = field(default_factory=dict)
    error: float | None = None  # Against its native segment, on the samples.
    speedup: float | None = None
    build_error: str | None = None


class BlobStore:
    """The weights, graphs and plans of one conversion. Each weight is read and hashed once."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._memory: dict[str, Buffer] = {}
        self._packs: list[Pack] = []
        self._digests: dict[Constant, str] = {}
        self._arrays: dict[int, tuple[np.ndarray, str]] = {}

    @property
    def blobs(self) -> Blobs:
        return BlobSet(self._memory, *self._packs)

    def add(self, blobs: Mapping[str, Buffer]) -> None:
        self._memory.update((digest, blob) for digest, blob in blobs.items() if digest not in self.blobs)

    def digest_of_array(self, array: np.ndarray) -> str:
        if id(array) not in self._arrays:
            self._arrays[id(array)] = array, digest_of(array)
        return self._arrays[id(array)][1]

    def add_weight(self, constant: Constant) -> str:
        if constant not in self._digests:
            digest = self._digests[constant] = self.digest_of_array(constant.array)
            self.add({digest: as_bytes(constant.array)})
        return self._digests[constant]

    def spill(self) -> None:
        if sum(len(as_bytes(blob)) for blob in self._memory.values()) < _SPILL_BYTES:
            return
        path = Path(self._scratch, str(len(self._packs)))
        with path.open("wb") as file:
            write_pack(file, [], self._memory.items())
        self._packs.append(Pack.open(path))
        self._memory.clear()
        self._arrays.clear()
        for constant, digest in self._digests.items():
            dtype = numpy_dtype(constant.dtype)
            constant.reload_from(functools.partial(read_array, self.blobs, digest, dtype, constant.shape))


def rewrite(entries: Sequence[Entry], drafts: Sequence[Draft], store: BlobStore) -> Rewritten:
    """Copies of the entries' graphs with the engines in them, whose keys are yet to be set."""
    touched = {site.entry for draft in drafts for site in draft.segment.sites}
    if not touched and not entries[0].is_changed:
        return Rewritten([None] * len(entries))
    graphs = [e.graph.copy() if i in touched or e.is_changed or i == 0 else None for i, e in enumerate(entries)]
    result = Rewritten(graphs, records=[draft.record for draft in drafts])

    def storing_into(digests: dict[str, None]) -> StoreWeight:
        return lambda constant: _noted(digests, store.add_weight(constant))

    everything: dict[str, None] = {}
    # Found first, since an outer replacement would copy or rename what an inner site names.
    located = [[graph_at(_graph(graphs[s.entry]), s.path) for s in draft.segment.sites] for draft in drafts]
    for draft, hosts in zip(drafts, located, strict=True):
        weights = dict.fromkeys(draft.weights)
        nodes = [
            replace_segment(host, nodes_named(host, site.names), draft.record.name, storing_into(weights))
            for host, site in zip(hosts, draft.segment.sites, strict=True)
        ]
        result.engine_nodes.append(nodes)
        result.engine_weights.append(list(weights))
        everything.update(weights)
    for entry, graph in zip(entries, graphs, strict=True):
        if graph is not None:
            run_pass(prune, graph)
            if drafts and not entry.is_bare:
                externalize_all(entry, graph, storing_into(everything))
    store.spill()
    result.weights, result.blobs = list(everything), store.blobs
    return result


def _graph(graph: Graph | None) -> Graph:
    assert graph is not None
    return graph


def _noted(digests: dict[str, None], digest: str) -> str:
    digests[digest] = None
    return digest


def externalize_all(entry: Entry, graph: Graph, store: StoreWeight) -> None:
    """Keeps the weights of the nodes that stay in TensorFlow out of the proto too."""
    early = entry.needed_at_startup(graph)
    named = {value.producer for value in (*graph.inputs, *(() if graph.is_function else graph.outputs))}
    for inner in (graph, *inner_graphs(node for node in graph if node not in early)):
        weights = [node for node in inner if is_weight(node) and node not in early and node not in named]
        # One that waits for another node may be in a loop or a branch, so it gets an op of its own.
        for group in (
            [n for n in weights if not n.control_inputs],
            *([n] for n in weights if n.control_inputs),
        ):
            externalize_weights(inner, group, store)


def set_keys(rewritten: Rewritten, keys: Sequence[str]) -> None:
    for nodes, key in zip(rewritten.engine_nodes, keys, strict=True):
        for node in nodes:
            node.set_attr("key", AttrValue(s=key.encode()))
