"""A SavedModel, handled on its protos and checkpoint and never loaded as Python objects."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.python.saved_model.fingerprinting_utils import write_fingerprint

from tftrt_py._proto.engine_pb2 import EngineRecord
from tftrt_py.errors import InvalidModel, InvalidOption
from tftrt_py.graph import ops
from tftrt_py.graph.graphdef import find_node, find_value, keep_fetchable, read_graph, split_name
from tftrt_py.graph.ir import Graph, Value
from tftrt_py.graph.library import Library
from tftrt_py.graph.types import Constant
from tftrt_py.options import Options
from tftrt_py.passes.inline import inline_calls
from tftrt_py.passes.pipeline import tidy
from tftrt_py.rewrite.entry import Call, Entry
from tftrt_py.rewrite.replace import stored_weights, unwrap_engines
from tftrt_py.runtime.pack import BlobSet, Pack, engine_key, write_pack
from tftrt_py.tf import meta_graph
from tftrt_py.tf.checkpoint import Checkpoint
from tftrt_py.tf.engine_op import ENGINE_SUFFIX, WEIGHTS_SUFFIX
from tftrt_py.tf.files import MAX_PROTO_BYTES, SAVED_MODEL_FILES, read_saved_model
from tftrt_py.tf.graphdef_model import embedded_packs
from tftrt_py.tf.known_ops import all_nodes, check_ops, recover_legacy_segments
from tftrt_py.tf.model import Model, Program, Rewritten, Signature, engine_blobs
from tftrt_py.tf.object_graph import ObjectGraph
from tftrt_py.tf.pack_assets import (
    TOKEN_KEY,
    add_resource,
    add_to_init_op,
    capture_token,
    is_engine_asset,
    is_pack_asset,
    remove_engine_assets,
)
from tftrt_py.tf.plain_weights import PlainWeights
from tftrt_py.tf.saved_functions import SavedFunctions
from tftrt_py.tf.variables import Variables


def asset_packs(folder: Path, meta: MetaGraphDef, suffix: str) -> list[Pack]:
    """The model's ENGINE_SUFFIX or WEIGHTS_SUFFIX packs."""
    names = (Path(asset.filename).name for asset in meta_graph.asset_defs(meta))
    paths = [folder / "assets" / name for name in names if is_pack_asset(name) and suffix in name]
    for path in paths:
        if not path.is_file():
            raise InvalidModel(f"{path} is missing. Copy the whole model again.")
    return list(map(Pack.open, paths))


def saved_program(folder: Path, meta: MetaGraphDef) -> Program:
    startup: list[tuple[str, dict[str, str]]] = []
    if meta.saver_def.restore_op_name and (folder / "variables" / "variables.index").exists():
        prefix = str(folder / "variables" / "variables")
        startup.append((meta.saver_def.restore_op_name, {meta.saver_def.filename_tensor_name: prefix}))
    assets = {a.tensor_info.name: str(folder / "assets" / a.filename) for a in meta_graph.asset_defs(meta)}
    return Program(meta.graph_def, [*startup, *((name, assets) for name in meta_graph.startup_ops(meta))])


class SavedModel(Model):
    def __init__(self, folder: Path, options: Options, freezes: bool = True) -> None:
        if options.inputs:
            raise InvalidOption("inputs is for a GraphDef. A SavedModel's signatures name its inputs.")
        self._folder = folder
        self._proto = read_saved_model(folder)
        self._meta = meta = meta_graph.choose_meta_graph(self._proto, options.tags)
        self.had_engines = recover_legacy_segments(meta.graph_def)
        check_ops(meta.graph_def)
        self._original = saved_program(folder, meta)
        self._checkpoint = Checkpoint(folder)
        self._library = Library(meta.graph_def)
        self._objects = ObjectGraph(meta.object_graph_def, self._checkpoint.object_graph)
        self._old_weights = stored_weights(
            BlobSet(*asset_packs(folder, meta, WEIGHTS_SUFFIX), *embedded_packs(meta.graph_def, "weights_pack"))
        )

        graph = read_graph(meta.graph_def)
        graph.order()
        self._require_checkpoint(graph)
        # Captured tensors, by object. Each is a Const of the top-level graph.
        self._captured = {
            node_id: find_node(graph, node.constant.operation)
            for node_id, node in enumerate(meta.object_graph_def.nodes)
            if node.HasField("constant")
        }
        self._drop_custom_gradients()
        old_objects = remove_engine_assets(meta, self._objects, graph)
        handles = self._handles_of_objects(graph)
        top_level = self._open_top_level(graph, options)
        self._functions = functions = SavedFunctions(self._objects, self._library, self.signatures)
        functions.open(bool(options.signatures), self._old_weights, old_objects)
        self.entries = [top_level, *functions.entries]
        self.had_engines |= any(entry.is_changed for entry in functions.entries)

        self._variables = Variables(meta, self._checkpoint, self._objects, top_level, functions.captures, handles)
        if freezes:
            self._variables.choose(options.keep_variables, functions.pinned)
            functions.freeze(self._constant_of)
        self._keep_captured_tensors()
        self._variables.freeze_top_level()

    def _drop_custom_gradients(self) -> None:
        """They capture tensors from inside the forward functions, which are about to change."""
        library = self._meta.graph_def.library
        saved = self._objects.proto.concrete_functions
        self._objects.remove_functions({g.gradient_func for g in library.registered_gradients} & set(saved))
        library.ClearField("registered_gradients")
        nodes = self._objects.proto.nodes
        self._objects.remove([i for i, node in enumerate(nodes) if node.HasField("captured_tensor")])

    def _handles_of_objects(self, graph: Graph) -> dict[Value, int]:
        """What the top-level graph passes to saved functions for the objects that they capture."""
        handles: dict[Value, int] = {}
        for node in graph:
            if node.op in ops.CALLS and node.attr("f") in self._objects.proto.concrete_functions:
                bound = self._objects.bound_inputs(node.attr("f"))
                handles.update(zip(reversed(node.inputs), reversed(bound), strict=False))
        return handles

    def _require_checkpoint(self, graph: Graph) -> None:
        index = self._checkpoint.prefix.with_suffix(".index")
        has_state = self._objects.proto.nodes or any(node.op in ops.VARIABLES for node in graph)
        if has_state and self._meta.saver_def.restore_op_name and not index.exists():
            if self._meta.saver_def.version == self._meta.saver_def.V1:
                raise InvalidModel(
                    "The model's checkpoint is in the V1 format. Load it and save it again with the default Saver."
                )
            raise InvalidModel(f"The model's checkpoint is missing: there is no {index}. Copy the whole model again.")

    def _open_top_level(self, graph: Graph, options: Options) -> Entry:
        meta = self._meta
        everything = meta_graph.read_signatures(meta, graph)
        self.signatures = meta_graph.choose_signatures(everything, options.signatures)
        positions: dict[Value, int] = {}

        def call(name: str, feeds: dict[str, str], fetches: Iterable[str]) -> Call:
            fetches = tuple(filter(None, fetches))
            for fetch in fetches:
                keep_fetchable(graph, fetch)
            fed = {key: find_value(graph, tensor) for key, tensor in feeds.items() if tensor}
            return Call(
                name,
                {key: positions.setdefault(value, len(positions)) for key, value in fed.items()},
                fetches,
            )

        def call_of(signature: Signature) -> Call:
            feeds = {key: spec.tensor for key, spec in signature.inputs.items()}
            return call(signature.name, feeds, signature.outputs.values())

        assets = {asset.tensor_info.name: asset.tensor_info.name for asset in meta_graph.asset_defs(meta)}
        setup = [*meta_graph.startup_ops(meta), *meta_graph.node_list(meta, "table_initializer")]
        saver = meta.saver_def
        call("saver", {"path": saver.filename_tensor_name}, [saver.restore_op_name, saver.save_tensor_name])
        others = [call_of(signature) for signature in everything if signature not in self.signatures]
        if options.outputs:
            others.append(call("outputs", {}, options.outputs))
        entry = Entry(graph, list(map(call_of, self.signatures)), others, call("startup", assets, setup))
        graph.inputs = list(positions)
        inline_calls(graph, self._library)
        self.had_engines |= unwrap_engines(graph, self._old_weights)
        entry.is_changed, entry.fetched_apart = self.had_engines, not self._objects.proto.nodes
        return entry

    def _constant_of(self, function: Entry, node_id: int) -> Constant | None:
        if node_id in self._captured and function.calls:
            return self._captured[node_id].outputs[0].facts.constant
        return self._variables.constant_of(node_id)

    def _keep_captured_tensors(self) -> None:
        """Those that no function captures any more, and that no object offers, are dropped."""
        needed = self._functions.pinned | {node_id for _, node_id in self._functions.captures.values()}
        needed |= {
            edge.node_id
            for node in self._objects.proto.nodes
            if not node.HasField("bare_concrete_function")
            for edge in node.children
        }
        self._objects.remove(self._captured.keys() - needed)
        for node_id in self._captured.keys() & needed:
            keep_fetchable(self.entries[0].graph, self._captured[node_id].name)

    def original(self) -> Program:
        return self._original

    def program(self, top_level: Graph) -> Program:
        startup = saved_program(self._folder, self._meta).startup
        return Program(self._library.write_graph(top_level, keep=()), startup)

    def frozen_graph_def(self) -> GraphDef:
        """What the chosen signatures need, with the read-only variables as constants."""
        graph = self.entries[0].graph.copy()
        specs = [spec for signature in self.signatures for spec in signature.inputs.values()]
        named = {split_name(spec.tensor)[0] for spec in specs}
        graph.inputs = [value for value in graph.inputs if value.producer.name in named]
        fetches = {split_name(name)[0] for call in self.entries[0].calls for name in call.fetches}
        kept = [
            pair for pair in zip(graph.outputs, graph.output_names, strict=True) if split_name(pair[1])[0] in fetches
        ]
        graph.sink.set_inputs(value for value, _ in kept)
        graph.output_names = [name for _, name in kept]
        graph.targets = {node: None for node in graph.targets if node.name in fetches}
        tidy(graph)
        return self._library.write_graph(graph, keep=())

    def write(self, path: Path, rewritten: Rewritten) -> None:
        """May be called once."""
        graph = rewritten.graphs[0]
        if graph is None:
            _copy_tree(self._folder, path, skip=())
            return
        meta, objects = self._meta, self._objects
        shares_files = len(self._proto.meta_graphs) > 1
        rewrites_checkpoint = bool(self._checkpoint.dtypes) and not shares_files
        used_assets = {asset.filename for other in self._proto.meta_graphs for asset in other.asset_file_def}
        stale = [
            f"assets/{p.name}"
            for p in self._folder.glob("assets/*")
            if is_engine_asset(p.name) and p.name not in used_assets
        ]
        stale += [*SAVED_MODEL_FILES, "fingerprint.pb", "keras_metadata.pb"]
        _copy_tree(self._folder, path, [*stale, *(["variables"] if rewrites_checkpoint else [])])

        filenames = _write_packs(path / "assets", rewritten) if rewritten.records else []
        if filenames:
            add_to_init_op(meta, graph, filenames)
        if not filenames:
            self._functions.store(rewritten.graphs[1:], PlainWeights(graph, objects).capture)
        elif objects.proto.nodes:
            token = add_resource(meta, objects, self._library, filenames)
            self._functions.store(rewritten.graphs[1:], functools.partial(capture_token, token))
            objects.hold_from_functions(token)
        objects.forget_keras()
        unused_tensors = self._variables.remove_from_objects()
        if rewrites_checkpoint:
            self._checkpoint.write(path, unused_tensors, TOKEN_KEY)

        graph_def = self._library.write_graph(graph, keep=objects.proto.concrete_functions)
        _refuse_old_engines(graph_def, rewritten)
        meta_graph.drop_stale_collections(meta, {node.name for node in graph_def.node})
        if _size(graph_def) > MAX_PROTO_BYTES:
            raise InvalidModel(
                "With its weights as constants, the model is past protobuf's limit of 2 GB. Use the original model."
            )
        meta.graph_def.CopyFrom(graph_def)
        (path / SAVED_MODEL_FILES[0]).write_bytes(self._proto.SerializeToString(deterministic=True))
        write_fingerprint(str(path))


def _size(graph_def: GraphDef) -> int:
    return sum(part.ByteSize() for part in (*graph_def.node, *graph_def.library.function))


def _refuse_old_engines(graph_def: GraphDef, rewritten: Rewritten) -> None:
    keys = {engine_key(record).encode() for record in rewritten.records}
    for node in all_nodes(graph_def):
        if node.op == ops.ENGINE and node.attr["key"].s not in keys:
            raise InvalidModel(
                f"The engine {node.name!r} is inside a function, such as a dataset's, that cannot be rewritten. "
                "Convert the original model instead."
            )


def _copy_tree(source: Path, target: Path, skip: Iterable[str]) -> None:
    """Copies contents, not links or modes, so that the copy stands alone and can be written to."""
    skipped = {source / name for name in skip}
    for folder, subfolders, files in os.walk(source, followlinks=True):
        here = Path(folder)
        subfolders[:] = [name for name in subfolders if here / name not in skipped]
        (target / here.relative_to(source)).mkdir()
        for name in files:
            if not (here / name).exists():
                raise InvalidModel(f"{here / name} is a link that leads nowhere. Mend it or remove it.")
            if here / name not in skipped:
                shutil.copyfile(here / name, target / here.relative_to(source) / name)


def _write_packs(folder: Path, rewritten: Rewritten) -> list[str]:
    """Weights have a pack of their own, so that damage to a plan leaves the native segments whole."""

    def write(suffix: str, records: Sequence[EngineRecord], blobs: Iterable[tuple[str, memoryview]]) -> str:
        draft = folder / f"draft{suffix}"
        with draft.open("wb") as file:
            digest = write_pack(file, records, blobs)
        return draft.replace(folder / f"{digest}{suffix}").name

    folder.mkdir(exist_ok=True)
    records, blobs = rewritten.records, rewritten.blobs
    names = [write(ENGINE_SUFFIX, records, (blob for record in records for blob in engine_blobs(record, blobs)))]
    if rewritten.weights:
        names.append(write(WEIGHTS_SUFFIX, [], ((digest, blobs[digest]) for digest in rewritten.weights)))
    return names
