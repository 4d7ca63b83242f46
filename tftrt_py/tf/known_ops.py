"""Makes sure that TensorFlow knows every op of a graph, including those of the old TF-TRT."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef

from tftrt_py.errors import InvalidModel, InvalidOption
from tftrt_py.graph import ops
from tftrt_py.graph.attrs import function_attr, type_attr
from tftrt_py.tf.files import absolute

LEGACY_ASSET_PREFIX = "trt-serialized-engine."


def all_nodes(graph_def: GraphDef) -> Iterator[NodeDef]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def load_op_libraries(paths: Iterable[str]) -> None:
    for path in paths:
        try:
            tf.load_op_library(str(absolute(path)))
        except tf.errors.OpError as error:
            raise InvalidOption(f"Cannot load the op library {path}: {error.message}") from None


def check_ops(graph_def: GraphDef) -> None:
    """Raises for an op that is not registered, or a node that does not fit its op."""
    functions = {function.signature.name for function in graph_def.library.function}
    required: dict[str, list[str]] = {}
    for node in all_nodes(graph_def):
        if node.op in functions:
            continue
        definition = ops.op_def(node.op)
        if definition is None:
            raise InvalidModel(
                f"Node {node.name!r} has the op {node.op!r}, which this TensorFlow does not know. If a library "
                "provides it, pass --op_library=PATH.so, or import its package before converting in Python."
            )
        if node.op not in required:
            required[node.op] = [attr.name for attr in definition.attr if not attr.HasField("default_value")]
        for name in required[node.op]:
            if name not in node.attr:
                raise InvalidModel(f"Node {node.name!r} ({node.op}) lacks its attribute {name!r}.")
    for node in graph_def.node:
        if (definition := ops.op_def(node.op)) is not None:
            given, expected = sum(name[:1] != "^" for name in node.input), _input_count(definition, node)
            if given != expected:
                raise InvalidModel(f"Node {node.name!r} ({node.op}) has {given} inputs and needs {expected}.")


def _input_count(definition: OpDef, node: NodeDef) -> int:
    count = 0
    for arg in definition.input_arg:
        name = arg.number_attr or arg.type_list_attr
        attr = ops.attr_or_default(definition, node.attr, name) if name else None
        count += 1 if attr is None else attr.i if arg.number_attr else len(attr.list.type)
    return count


def recover_legacy_segments(graph_def: GraphDef) -> bool:
    """Turns each engine of the old TF-TRT into a call of its native segment, in place."""
    functions = {function.signature.name for function in graph_def.library.function}
    renamed: dict[str, str] = {}
    for node in all_nodes(graph_def):
        old = {key: node.attr[key] for key in node.attr}
        if node.op == ops.LEGACY_ENGINE:
            name = old["segment_func"].func.name if "segment_func" in old else ""
            name = name or (old["segment_funcdef_name"].s.decode() if "segment_funcdef_name" in old else "")
            if name not in functions:
                raise InvalidModel(
                    f"The TF-TRT engine {node.name!r} was saved without its TensorFlow ops, so they cannot be "
                    "recovered. Convert the original model instead."
                )
            _become(node, "PartitionedCall", {"f": function_attr(name), "Tin": old["InT"], "Tout": old["OutT"]})
            renamed[f"{node.name}:out_tensor"] = f"{node.name}:output"
        elif node.op == "CreateTRTResourceHandle":
            _become(node, "VarHandleOp", {"dtype": type_attr("float32"), "shape": AttrValue(shape={})})
            renamed[f"{node.name}:resource_handle"] = f"{node.name}:resource"
        elif node.op == "InitializeTRTResource":
            _become(node, "NoOp", {})
            node.input[:] = [name for name in node.input if name.startswith("^")]
            renamed[node.name] = node.name

    def rename(tensor: str) -> str:
        prefix, _, index = tensor.rpartition(":")
        return f"{renamed[prefix]}:{index}" if prefix in renamed else tensor

    for function in graph_def.library.function if renamed else ():
        for node in function.node_def:
            node.input[:] = map(rename, list(node.input))
        function.ret.update({key: rename(tensor) for key, tensor in function.ret.items()})
    return bool(renamed)


def _become(node: NodeDef, op: str, attrs: dict[str, AttrValue]) -> None:
    replacement = NodeDef(name=node.name, op=op, input=node.input, attr=attrs)
    node.CopyFrom(replacement)
