"""Makes a SavedModel load its packs from its assets, under either of TensorFlow's loaders."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.python.saved_model.nested_structure_coder import encode_structure

from tftrt_py.graph import ops
from tftrt_py.graph.attrs import type_attr
from tftrt_py.graph.graphdef import fetched, find_node
from tftrt_py.graph.ir import Graph
from tftrt_py.graph.library import Library
from tftrt_py.graph.types import Constant, dtype_enum, shape_to_proto
from tftrt_py.runtime.pack import is_digest
from tftrt_py.tf.engine_op import ENGINE_SUFFIX, WEIGHTS_SUFFIX
from tftrt_py.tf.known_ops import LEGACY_ASSET_PREFIX
from tftrt_py.tf.meta_graph import asset_defs, remove_assets, set_init_op, startup_ops
from tftrt_py.tf.object_graph import ObjectGraph

# The value of the empty variable that converted functions capture. A checkpoint with nothing else in it has this.
TOKEN_KEY = "_tftrt_packs/_token/.ATTRIBUTES/VARIABLE_VALUE"
NO_PATH = Constant.of(np.array(b"", object), "string")


def is_pack_asset(filename: str) -> bool:
    name = PurePath(filename).name
    return is_digest(name.partition(".")[0]) and (ENGINE_SUFFIX in name or WEIGHTS_SUFFIX in name)


def is_engine_asset(filename: str) -> bool:
    """Ours, or the old TF-TRT's."""
    return is_pack_asset(filename) or filename.startswith(LEGACY_ASSET_PREFIX)


def remove_engine_assets(meta: MetaGraphDef, objects: ObjectGraph, graph: Graph) -> set[int]:
    """Undoes `add_to_init_op` and `add_resource`, and their like in the old TF-TRT. Returns the removed objects."""
    assets = asset_defs(meta)
    doomed = {index for index, asset in enumerate(assets) if is_engine_asset(asset.filename)}
    for index in doomed:
        # The loader feeds it no more.
        node = find_node(graph, assets[index].tensor_info.name)
        blank = graph.add_constant(node.name, NO_PATH)
        graph.replace_node(node, [blank], [])
    nodes = objects.proto.nodes
    files = {i for i, node in enumerate(nodes) if node.HasField("asset") and node.asset.asset_file_def_index in doomed}
    resources = {
        i
        for i, node in enumerate(nodes)
        if node.HasField("resource") and any(e.node_id in files for e in node.children)
    }
    holder = objects.child(0, "trt_engine_resources") if nodes else None
    removed = objects.remove_with_parts({*files, *resources, *([] if holder is None else [holder])})
    remove_assets(meta, is_engine_asset)
    return removed


def add_to_init_op(meta: MetaGraphDef, graph: Graph, filenames: Sequence[str]) -> None:
    """For TensorFlow 1's loader and C++'s, and for every loader of a TensorFlow 1 model."""
    steps = [fetched(graph, name) for name in startup_ops(meta)]
    asset_defs(meta)
    for filename in filenames:
        path = graph.add_constant("tftrt/pack_path", Constant.of(np.array(filename.encode(), object), "string"))
        steps.append(graph.add("tftrt/load_pack", ops.LOAD_PACK, [path]))
        meta.asset_file_def.add(tensor_info={"name": path.name}, filename=filename)
    init = graph.add("tftrt/init", "NoOp")
    init.run_after(steps)
    set_init_op(meta, init.name)


def add_resource(meta: MetaGraphDef, objects: ObjectGraph, library: Library, filenames: Sequence[str]) -> int:
    """For `tf.saved_model.load`, which ignores the init op. Returns an empty variable for functions to capture.

    Capturing it makes TensorFlow refuse to save such a function again without the assets. Unlike the
    resource itself, it does not become an input when `convert_variables_to_constants_v2` freezes the function.
    """
    resource = objects.add(0, "_tftrt_packs", resource={})
    positions = {asset.filename: index for index, asset in enumerate(meta.asset_file_def)}
    assets = [
        objects.add(resource, f"_pack_{number}", asset={"asset_file_def_index": positions[filename]})
        for number, filename in enumerate(filenames)
    ]

    create = Graph("__inference_tftrt_create", is_function=True)
    attrs = {
        "dtype": type_attr("bool"),
        "shape": AttrValue(shape={}),
        "shared_name": AttrValue(s=b"tftrt_packs_resource"),
    }
    create.add_output(create.add("handle", "VarHandleOp", attrs=attrs).outputs[0], "handle_output")
    initialize = Graph("__inference_tftrt_initialize", is_function=True)
    for number in range(len(assets)):
        path = initialize.add_argument(f"path_{number}", "string", ())
        initialize.targets[initialize.add("load_pack", ops.LOAD_PACK, [path])] = None
    initialize.add_output(initialize.add_constant("one", Constant.of(np.array(1, np.int32))), "done")

    for edge, graph, captured in (("_create_resource", create, []), ("_initialize", initialize, assets)):
        name = library.add(graph)
        saved = objects.proto.concrete_functions[name]
        saved.bound_inputs[:] = captured
        saved.canonicalized_input_signature.CopyFrom(encode_structure(((), {})))
        saved.output_signature.CopyFrom(encode_structure(tf.TensorSpec((), graph.outputs[0].dtype)))
        function = objects.add(resource, edge, function={"concrete_functions": [name], "function_spec": _NO_ARGUMENTS})
        if graph is create:
            objects.proto.nodes[resource].dependencies.add(node_id=function, local_name=edge)
    variable = {"dtype": dtype_enum("int64"), "shape": shape_to_proto((0,)), "name": "tftrt_packs"}
    return objects.add(resource, "_token", TOKEN_KEY, variable=variable)


def capture_token(token: int, function: Graph) -> list[int]:
    if not any(node.op in (ops.ENGINE, ops.WEIGHTS) for graph in function.walk() for node in graph):
        return []
    function.add_argument("tftrt_packs", "resource", ())
    return [token]


_NO_ARGUMENTS = {
    "fullargspec": encode_structure(inspect.getfullargspec(lambda: None)._replace(annotations={})),
    "input_signature": encode_structure(()),
}
