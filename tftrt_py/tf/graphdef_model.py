"""A GraphDef on its own. Converted, it is one file, with the packs in the engine nodes."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.errors import InvalidModel, InvalidOption
from tftrt_py.graph import ops
from tftrt_py.graph.frames import ALWAYS, context_of, contexts
from tftrt_py.graph.graphdef import fetchable_outputs, find_node, find_value, keep_fetchable, read_graph
from tftrt_py.graph.ir import Graph, Node, Value, ancestors, descendants
from tftrt_py.graph.library import Library
from tftrt_py.graph.types import HANDLE_DTYPES
from tftrt_py.options import Options
from tftrt_py.passes.inline import inline_calls
from tftrt_py.rewrite.entry import Call, Entry
from tftrt_py.rewrite.replace import stored_weights, unwrap_engines
from tftrt_py.runtime.pack import BlobSet, Pack, write_pack
from tftrt_py.tf.files import MAX_PROTO_BYTES, write_graph_def
from tftrt_py.tf.known_ops import all_nodes, check_ops, recover_legacy_segments
from tftrt_py.tf.model import Input, Model, Program, Rewritten, Signature, engine_blobs

SIGNATURE_NAME = "graph"
_PLACEHOLDERS = ops.INPUTS - {ops.ARGUMENT}


def embedded_packs(graph_def: GraphDef, attr: str) -> list[Pack]:
    """The packs in the engine nodes' "engine_pack" or "weights_pack"."""
    nodes = (node for node in all_nodes(graph_def) if node.op == ops.ENGINE and attr in node.attr)
    return [Pack.from_bytes(data) for node in nodes if (data := node.attr[attr].s)]


def graph_signature(graph: Graph, options: Options) -> tuple[Signature, list[Value], list[str]]:
    """The named inputs and outputs, or else the graph's own, with the fed tensors and the names to keep."""
    if options.outputs:
        fetches = {name: find_node(graph, name) for name in options.outputs}
        outputs = {name: find_value(graph, name).name if n.outputs else n.name for name, n in fetches.items()}
    else:
        where = contexts(graph)
        sinks = (node for node in graph if _is_sink(node) and node.op not in ("Const", *_PLACEHOLDERS))
        fetches = {node.name: node for node in sinks if not where.get(node, ALWAYS).frames}
        # A node in a branch is kept, but may have no value to compare.
        outputs = {
            value.name: value.name
            for node in fetches.values()
            for value in fetchable_outputs(node)
            if context_of(value, where) == ALWAYS and value.dtype not in HANDLE_DTYPES and not value.is_ref
        }
    named = [find_value(graph, name) for name in options.inputs]
    needed = ancestors((find_node(graph, name) for name in outputs.values()), named)
    fed = dict.fromkeys([*named, *(node.outputs[0] for node in graph if node.op in _PLACEHOLDERS)])
    inputs = {}
    for value in fed:
        optional = value not in named and (
            value.producer not in needed or value.producer.op == "PlaceholderWithDefault"
        )
        name = value.name if value.index else value.producer.name
        inputs[name] = Input(
            value.name, value.dtype, value.shape if value.producer.op in _PLACEHOLDERS else None, optional
        )
    return (
        Signature(SIGNATURE_NAME, inputs, outputs),
        list(fed),
        [*fetches, *_setup_ops(graph), *_table_initializers(graph)],
    )


def _is_sink(node: Node) -> bool:
    return not node.control_users and not any(value.uses for value in node.outputs)


def _table_initializers(graph: Graph) -> list[str]:
    return [node.name for node in graph if node.op.startswith(("InitializeTable", "LookupTableImport"))]


def _setup_ops(graph: Graph) -> list[str]:
    """Ops such as "init", which callers run by name before they feed anything."""
    needs_feed = descendants(graph, (node for node in graph if node.op == "Placeholder"))
    return [node.name for node in graph if not node.outputs and _is_sink(node) and node not in needs_feed]


class GraphDefModel(Model):
    def __init__(self, graph_def: GraphDef, options: Options) -> None:
        """Takes the proto over, and may change it."""
        for name in ("tags", "signatures", "keep_variables"):
            if getattr(options, name):
                raise InvalidOption(f"{name} is for a SavedModel, and this is a GraphDef.")
        self.had_engines = recover_legacy_segments(graph_def)
        check_ops(graph_def)
        self._graph_def = graph_def
        self._library = Library(graph_def)
        graph = read_graph(graph_def)
        graph.order()
        signature, graph.inputs, kept = graph_signature(graph, options)
        self._startup: list[tuple[str, dict[str, str]]] = [(name, {}) for name in _table_initializers(graph)]
        for name in kept:
            keep_fetchable(graph, name)
        inline_calls(graph, self._library)
        self.had_engines |= unwrap_engines(graph, stored_weights(BlobSet(*embedded_packs(graph_def, "weights_pack"))))
        feeds = {name: position for position, name in enumerate(signature.inputs)}
        call = Call(SIGNATURE_NAME, feeds, tuple(signature.outputs.values()))
        self.entries = [Entry(graph, [call], fetched_apart=True, is_bare=True, is_changed=self.had_engines)]
        self.signatures = [signature]

    def original(self) -> Program:
        return Program(self._graph_def, self._startup)

    def program(self, top_level: Graph) -> Program:
        return Program(self._library.write_graph(top_level, keep=()), self._startup)

    def to_graph_def(self, rewritten: Rewritten) -> GraphDef:
        [graph], blobs = rewritten.graphs, rewritten.blobs
        if graph is None:
            return self._graph_def
        engines = list(zip(rewritten.records, rewritten.engine_nodes, rewritten.engine_weights, strict=True))
        size = self._library.write_graph(graph, keep=()).ByteSize()
        for record, nodes, weights in engines:
            parts = [*engine_blobs(record, blobs), *((digest, blobs[digest]) for digest in weights)]
            size += len(nodes) * (sum(len(blob) + 256 for _, blob in parts) + record.ByteSize() + 1024)
        if size > MAX_PROTO_BYTES:
            raise InvalidModel(
                f"The converted GraphDef would take {size / 1e9:.1f} GB, past protobuf's limit of 2 GB. Convert a "
                "SavedModel, which keeps weights and plans in files, or pass --backend=cpu to store no plans."
            )
        for record, nodes, weights in engines:
            engine_pack = _pack([record], engine_blobs(record, blobs))
            weights_pack = _pack([], ((digest, blobs[digest]) for digest in weights))
            for node in nodes:
                node.set_attr("engine_pack", engine_pack)
                node.set_attr("weights_pack", weights_pack)
        return self._library.write_graph(graph, keep=())

    def write(self, path: Path, rewritten: Rewritten) -> None:
        write_graph_def(path, self.to_graph_def(rewritten))


def _pack(records: Sequence[EngineRecord], blobs: Iterable[tuple[str, memoryview]]) -> AttrValue:
    file = io.BytesIO()
    write_pack(file, records, blobs)
    return AttrValue(s=file.getvalue())
