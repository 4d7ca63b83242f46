"""The parts of a MetaGraph that name its nodes: signatures, init ops, assets and collections."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

from google.protobuf.message import DecodeError
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef, TensorInfo
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.framework.ops import get_collection_proto_type

from tftrt_py.errors import InvalidOption
from tftrt_py.graph import ops
from tftrt_py.graph.graphdef import split_name
from tftrt_py.graph.ir import Graph
from tftrt_py.options import suggest
from tftrt_py.tf.known_ops import all_nodes
from tftrt_py.tf.model import Input, Signature

INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_ASSETS_COLLECTION = "saved_model_assets"


def choose_meta_graph(saved_model: SavedModel, tags: Sequence[str]) -> MetaGraphDef:
    """With no tags: the one for serving, or the only one."""
    by_tags = {frozenset(meta.meta_info_def.tags): meta for meta in reversed(saved_model.meta_graphs)}
    serving = [found for found in by_tags if "serve" in found]
    wanted = frozenset(tags or ["serve"])
    if wanted not in by_tags and not tags and (len(by_tags) == 1 or len(serving) == 1):
        wanted = next(iter(serving or by_tags))
    if wanted not in by_tags:
        offered = "; ".join(",".join(sorted(found)) for found in reversed(by_tags))
        raise InvalidOption(
            f"No MetaGraph has the tags {','.join(sorted(wanted))}. Pass --tags with one of: {offered}."
        )
    return by_tags[wanted]


def require_one_converted_meta_graph(saved_model: SavedModel) -> None:
    engines = (ops.ENGINE, ops.LEGACY_ENGINE)
    converted = [
        ",".join(meta.meta_info_def.tags)
        for meta in saved_model.meta_graphs
        if any(node.op in engines for node in all_nodes(meta.graph_def))
    ]
    if len(converted) > 1:
        raise InvalidOption(
            f"Several MetaGraphs have engines. Restore them in turn, with --tags: {'; '.join(converted)}."
        )


def _tensors(key: str, info: TensorInfo) -> Iterator[tuple[str, str]]:
    """A sparse or ragged tensor gives one entry for each of its parts."""
    if info.HasField("coo_sparse"):
        for part in ("indices", "values", "dense_shape"):
            yield f"{key}.{part}", getattr(info.coo_sparse, f"{part}_tensor_name")
    elif info.HasField("composite_tensor"):
        for index, component in enumerate(info.composite_tensor.components):
            yield from _tensors(f"{key}.{index}", component)
    else:
        yield key, info.name


def read_signatures(meta: MetaGraphDef, graph: Graph) -> list[Signature]:
    """Those that can be called, which leaves out any that names a node which is not there."""
    signatures = []
    for name, proto in sorted(meta.signature_def.items(), key=lambda item: (item[0] != "serving_default", item[0])):
        inputs, outputs = (
            dict(pair for key, info in sorted(side.items()) for pair in _tensors(key, info))
            for side in (proto.inputs, proto.outputs)
        )
        nodes = {tensor: graph.find(split_name(tensor)[0]) for tensor in (*inputs.values(), *outputs.values())}
        if name.startswith("__saved_model_") or None in nodes.values():
            continue
        described = {}
        for key, tensor in inputs.items():
            node = nodes[tensor]
            assert node is not None
            value = node.outputs[split_name(tensor)[1]]
            shape = value.shape if node.op.startswith("Placeholder") else None
            described[key] = Input(value.name, value.dtype, shape, optional=node.op == "PlaceholderWithDefault")
        signatures.append(Signature(name, described, outputs))
    return signatures


def choose_signatures(signatures: Sequence[Signature], names: Sequence[str]) -> list[Signature]:
    known = [signature.name for signature in signatures]
    for name in names:
        if name not in known:
            raise InvalidOption(
                f"There is no signature {name!r}.{suggest(name, known)} The model has: {', '.join(known)}."
            )
    return [signature for signature in signatures if not names or signature.name in names]


def node_list(meta: MetaGraphDef, collection: str) -> list[str]:
    return list(meta.collection_def[collection].node_list.value) if collection in meta.collection_def else []


def init_op(meta: MetaGraphDef) -> str | None:
    if INIT_SIGNATURE in meta.signature_def:
        return meta.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name
    return next((name for collection in _INIT_COLLECTIONS for name in node_list(meta, collection)), None)


def startup_ops(meta: MetaGraphDef) -> list[str]:
    """The init op. Without one, what TensorFlow 2's loader runs in its place."""
    if (name := init_op(meta)) is not None:
        return [name]
    local_variables = variable_defs(meta, "local_variables")
    return [
        *node_list(meta, "table_initializer"),
        *(variable.initializer_name for variable in local_variables),
    ]


def set_init_op(meta: MetaGraphDef, name: str) -> None:
    if INIT_SIGNATURE in meta.signature_def:
        meta.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name = name
    for collection in [key for key in _INIT_COLLECTIONS if key in meta.collection_def] or _INIT_COLLECTIONS[:1]:
        meta.collection_def[collection].node_list.value[:] = [name]


def asset_defs(meta: MetaGraphDef) -> Sequence[AssetFileDef]:
    """Moves any assets from their old collection to `asset_file_def`, which would hide them."""
    if not meta.asset_file_def and _ASSETS_COLLECTION in meta.collection_def:
        for packed in meta.collection_def[_ASSETS_COLLECTION].any_list.value:
            packed.Unpack(meta.asset_file_def.add())
    return meta.asset_file_def


def remove_assets(meta: MetaGraphDef, doomed: Callable[[str], bool]) -> None:
    kept = [(index, asset) for index, asset in enumerate(asset_defs(meta)) if not doomed(asset.filename)]
    positions = {index: position for position, (index, _) in enumerate(kept)}
    for node in meta.object_graph_def.nodes:
        if node.HasField("asset"):
            node.asset.asset_file_def_index = positions[node.asset.asset_file_def_index]
    for index in reversed(range(len(meta.asset_file_def))):
        if index not in positions:
            del meta.asset_file_def[index]


def variable_defs(meta: MetaGraphDef, collection: str) -> list[VariableDef]:
    if collection not in meta.collection_def or get_collection_proto_type(collection) is not VariableDef:
        return []
    with contextlib.suppress(DecodeError):
        return list(map(VariableDef.FromString, meta.collection_def[collection].bytes_list.value))
    return []


def edit_variable_defs(meta: MetaGraphDef, edit: Callable[[VariableDef], bool]) -> None:
    """`edit` may change a variable's entry, and says whether it stays."""
    for collection in list(meta.collection_def):
        if variables := variable_defs(meta, collection):
            meta.collection_def[collection].bytes_list.value[:] = [v.SerializeToString() for v in variables if edit(v)]


def drop_stale_collections(meta: MetaGraphDef, node_names: Collection[str]) -> None:
    """TensorFlow refuses a collection that names a node which is gone."""
    for key in list(meta.collection_def):
        collection = meta.collection_def[key]
        if collection.HasField("node_list"):
            names = collection.node_list.value
            names[:] = [name for name in names if split_name(name)[0] in node_names]
        elif collection.HasField("bytes_list") and get_collection_proto_type(key) not in (None, VariableDef):
            # Savers, queue runners and control-flow contexts, which serve only to go on training.
            del meta.collection_def[key]
    meta.meta_info_def.ClearField("stripped_op_list")
