"""A SavedModel, handled on its protos and checkpoint and never loaded as Python objects."""

from __future__ import annotations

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
from tftrt_py.graph.ir import Element, Facts, Graph, Value
from tftrt_py.graph.library import Library
from tftrt_py.graph.types import Constant, dtype_name, shape_from_proto
from tftrt_py.options import Options
from tftrt_py.passes.freeze import freeze_arguments, is_only_read
from tftrt_py.passes.inline import inline_calls, needs_xla
from tftrt_py.passes.pipeline import tidy
from tftrt_py.rewrite.entry import Call, Entry
from tftrt_py.rewrite.replace import stored_weights, unwrap_engines
from tftrt_py.runtime.pack import BlobSet, Pack, engine_key, write_pack
from tftrt_py.tf import meta_graph
from tftrt_py.tf.checkpoint import Checkpoint
from tftrt_py.tf.engine_op import ENGINE_SUFFIX, WEIGHTS_SUFFIX
from tftrt_py.tf.files import MAX_PROTO_BYTES, SAVED_MODEL_FILES, read_saved_model
from tftrt_py.tf.known_ops import all_nodes, check_ops, recover_legacy_segments
from tftrt_py.tf.model import Model, Program, Rewritten, Signature, engine_blobs
from tftrt_py.tf.object_graph import ObjectGraph, SavedFunction
from tftrt_py.tf.pack_assets import (
    add_resource,
    add_to_init_op,
    is_engine_asset,
    is_pack_asset,
    remove_engine_assets,
)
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
        self._old_weights = stored_weights(BlobSet(*asset_packs(folder, meta, WEIGHTS_SUFFIX)))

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
        old_resources = remove_engine_assets(meta, self._objects, graph)
        handles = self._handles_of_objects(graph)
        self.entries = [self._open_top_level(graph, options)]
        # For each entry but the first: its function's name, and the objects that it still captures.
        self._functions: list[tuple[str, list[int]]] = []
        captures: dict[Value, tuple[Entry, int]] = {}
        pinned = self._open_functions(captures, bool(options.signatures))

        self._variables = Variables(meta, self._checkpoint, self._objects, self.entries[0], captures, handles)
        if freezes:
            self._variables.choose(options.keep_variables, pinned)
        self._freeze_functions(old_resources, freezes)
        self._keep_captured_tensors(pinned)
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
            raise InvalidModel(
                f"The model's checkpoint is missing: there is no {index}. Copy the whole model again."
            )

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
        entry.is_changed = self.had_engines
        return entry

    def _open_functions(self, captures: dict[Value, tuple[Entry, int]], only_signatures: bool) -> set[int]:
        """Adds an entry for each saved function. Returns the objects captured by those that must stay as they are."""
        pinned: set[int] = set()
        training_traces = []
        for saved in self._objects.functions():
            bound = self._objects.bound_inputs(saved.name)
            if saved.is_internal or needs_xla(self._library.template(saved.name)):
                pinned.update(bound)
                continue
            graph = self._library.template(saved.name).copy()
            inline_calls(graph, self._library)
            arguments = graph.inputs[len(graph.inputs) - len(bound) :]
            for value, node_id in zip(arguments, bound, strict=True):
                if self._objects.kind(node_id) == "variable":
                    variable = self._objects.proto.nodes[node_id].variable
                    value.facts = Facts(
                        (), element=Element(dtype_name(variable.dtype), shape_from_proto(variable.shape))
                    )
            # Such a trace updates batch-norm statistics, which could then never become weights.
            is_training = saved.keras_role and self._objects.was_traced_for_training(saved.name)
            if is_training and not all(
                is_only_read(value) for value in arguments if value.dtype == "resource"
            ):
                training_traces.append(saved.name)
                continue
            entry = Entry(
                graph,
                self._calls_of(saved, graph, len(bound)),
                is_changed=unwrap_engines(graph, self._old_weights),
            )
            entry.reuses_only = saved.keras_role is not None or (only_signatures and saved.signature is None)
            self.had_engines |= entry.is_changed
            captures.update(
                (value, (entry, node_id)) for value, node_id in zip(arguments, bound, strict=True)
            )
            self.entries.append(entry)
            self._functions.append((saved.name, bound))
        self._objects.remove_functions(training_traces)
        return pinned

    def _calls_of(self, saved: SavedFunction, graph: Graph, captured: int) -> list[Call]:
        """A function borrows the shapes of the signature that it is, or that has the same inputs."""
        arguments = [value.producer for value in graph.inputs[: len(graph.inputs) - captured]]
        names = [node.attr("_user_specified_name") or node.name for node in arguments]
        chosen = [signature for signature in self.signatures if saved.signature in (None, signature.name)]
        if saved.keras_role == "layer" or (saved.signature is not None and not chosen):
            return []
        for signature in chosen:
            keys = list(signature.inputs) if len(names) == len(signature.inputs) == 1 else names
            if sorted(keys) == sorted(signature.inputs):
                return [Call(signature.name, {key: position for position, key in enumerate(keys)})]
        return [Call(saved.name, {name: position for position, name in enumerate(names)})]

    def _freeze_functions(self, old_resources: set[int], freezes: bool) -> None:
        for entry, (_, bound) in zip(self.entries[1:], self._functions, strict=True):
            graph = entry.graph
            arguments = dict(zip(graph.inputs[len(graph.inputs) - len(bound) :], bound, strict=True))
            constants: dict[Value, Constant | None] = {}
            for argument, node_id in arguments.items():
                constant = self._variables.constant_of(node_id)
                if constant is None and node_id in self._captured and freezes and entry.calls:
                    constant = self._captured[node_id].outputs[0].facts.constant
                if constant is not None or node_id in old_resources:
                    constants[argument] = constant
            if constants:
                freeze_arguments(graph, constants)
                bound[:] = [node_id for argument, node_id in arguments.items() if argument not in constants]
                entry.is_changed = True

    def _keep_captured_tensors(self, pinned: set[int]) -> None:
        """Those that no function captures any more, and that no object offers, are dropped."""
        needed = pinned.union(*(bound for _, bound in self._functions))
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
            pair
            for pair in zip(graph.outputs, graph.output_names, strict=True)
            if split_name(pair[1])[0] in fetches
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
        if objects.proto.nodes:
            resource = add_resource(meta, objects, self._library, filenames) if filenames else None
            self._replace_functions(rewritten.graphs[1:], resource)
            objects.forget_keras()
        unused_tensors = self._variables.remove_from_objects()
        if rewrites_checkpoint:
            self._checkpoint.write(path, unused_tensors)
        if not (path / "variables" / "variables.index").exists():
            meta.ClearField("saver_def")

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

    def _replace_functions(self, graphs: Sequence[Graph | None], resource: int | None) -> None:
        replacements = {}
        for graph, (name, bound) in zip(graphs, self._functions, strict=True):
            if graph is not None:
                uses_packs = any(
                    node.op in (ops.ENGINE, ops.WEIGHTS) for inner in graph.walk() for node in inner
                )
                if resource is not None and uses_packs:
                    graph.add_argument("tftrt_packs", "resource", ())
                    bound = [*bound, resource]
                replacements[name] = self._library.add(graph, salt=name), bound
        self._objects.replace_functions(replacements)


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
    names = [
        write(ENGINE_SUFFIX, records, (blob for record in records for blob in engine_blobs(record, blobs)))
    ]
    if rewritten.weights:
        names.append(write(WEIGHTS_SUFFIX, [], ((digest, blobs[digest]) for digest in rewritten.weights)))
    return names
