"""GraphDef in and out, and the one parser of "x:1" and "^x"."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence

from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef

from tftrt_py.errors import InvalidModel, InvalidOption
from tftrt_py.graph import ops
from tftrt_py.graph.attrs import type_attr, types_attr
from tftrt_py.graph.ir import Facts, Graph, Node, Value, output_of
from tftrt_py.graph.types import HANDLE_DTYPES, Constant
from tftrt_py.options import suggest

MAX_NODES = 2_000_000
# A Const may state one number for a huge shape. Past this size such a tensor is never expanded.
MAX_EXPANDED_ELEMENTS = 2**26


def split_name(name: str) -> tuple[str, int]:
    """Gives ("x", 1) for "x:1", ("x", 0) for "x" and ("x", -1) for "^x"."""
    if name.startswith("^"):
        return name[1:], -1
    node, _, index = name.rpartition(":")
    return (node, int(index)) if node and index.isdecimal() else (name, 0)


def find_node(graph: Graph, name: str) -> Node:
    node_name, _ = split_name(name)
    node = graph.find(node_name)
    if node is None:
        raise InvalidOption(f"The graph has no node named {node_name!r}.{suggest(node_name, (n.name for n in graph))}")
    return node


def find_value(graph: Graph, name: str) -> Value:
    node = find_node(graph, name)
    value = output_of(node, max(split_name(name)[1], 0))
    if value is None:
        raise InvalidOption(f"{name!r} names no tensor: that {node.op} has {len(node.outputs)} outputs.")
    return value


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A large graph is millions of live objects, which the cycle collector would scan again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_nodes(
    graph: Graph,
    protos: Sequence[NodeDef],
    signatures: Mapping[str, OpDef],
    resolve: Callable[[str], Value | None],
) -> None:
    """Adds the nodes and then their edges. `signatures` are the functions that may be used as ops."""
    if len(protos) > MAX_NODES:
        raise InvalidModel(f"The graph has {len(protos):,} nodes, and the limit is {MAX_NODES:,}.")
    nodes = []
    for proto in protos:
        node = graph.insert(Node(proto.name, proto.op, proto.attr, proto.device))
        node.origin = proto
        if definition := signatures.get(node.op) or ops.op_def(node.op):
            args = ops.output_args(definition, node.attrs)
            node.outputs = [Value(node, i, dtype, is_ref) for i, (_, dtype, is_ref) in enumerate(args)]
        if node.op == "Const":
            _read_constant(node)
        nodes.append(node)
    for node in nodes:
        for name in node.origin.input:
            if name.startswith("^") and (source := graph.find(name[1:])):
                node.run_after([source])
            elif not name.startswith("^") and (value := resolve(name)):
                node.add_input(value)
            else:
                raise InvalidModel(
                    f"Node {node.name!r} reads {name!r}, which is not in the graph. "
                    "The model is incomplete: export it again."
                )


def _read_constant(node: Node) -> None:
    if "value" not in node.attrs:
        raise InvalidModel(f"Node {node.name!r} (Const) lacks its attribute 'value'.")
    tensor = node.attrs["value"].tensor
    constant = Constant.from_proto(tensor)
    too_large = constant.size > MAX_EXPANDED_ELEMENTS and len(tensor.tensor_content) < constant.size
    opaque = too_large or constant.dtype in HANDLE_DTYPES
    node.outputs[0].facts = Facts(constant.shape, None if opaque else constant)


def read_graph(graph_def: GraphDef) -> Graph:
    """The graph refers to the proto's attributes and never changes them."""
    graph = Graph()

    def resolve(name: str) -> Value | None:
        node_name, index = split_name(name)
        node = graph.find(node_name)
        return None if node is None else output_of(node, index)

    signatures = {function.signature.name: function.signature for function in graph_def.library.function}
    with collector_paused():
        read_nodes(graph, graph_def.node, signatures, resolve)
    for node in graph:
        if node.op in ops.INPUTS and node.outputs:
            shape = node.attr("shape")
            # Up to GraphDef version 21, a Placeholder of unknown rank was written as a scalar.
            ambiguous = shape == () and node.op == "Placeholder" and graph_def.versions.producer <= 21
            node.outputs[0].facts = Facts(None if ambiguous else shape)
    return graph


def write_node(node: Node, proto: NodeDef, name_of: Callable[[Value], str], graph: Graph) -> None:
    if node.origin is not None:
        proto.CopyFrom(node.origin)
        del proto.input[:]
    proto.name, proto.op, proto.device = node.name, node.op, node.device
    proto.input.extend([*map(name_of, node.inputs), *(f"^{other.name}" for other in node.control_inputs)])
    if isinstance(node.attrs, dict):
        proto.ClearField("attr")
        for key, value in node.attrs.items():
            proto.attr[key].CopyFrom(value)
    if node.bodies or (node.origin is not None and node.origin.op != node.op):
        proto.ClearField("experimental_type")  # It may list outputs that are gone.
    if node.op == "Const" and "value" not in node.attrs:
        constant = node.outputs[0].facts.constant
        assert constant is not None
        proto.attr["value"].tensor.CopyFrom(constant.to_proto())
    if "_class" in proto.attr:
        # TensorFlow refuses a colocation with a node that is gone.
        groups = proto.attr["_class"].list.s
        groups[:] = [group for group in groups if graph.find(group.decode().removeprefix("loc:@"))]
        if not groups:
            del proto.attr["_class"]


def write_nodes(graph: Graph, graph_def: GraphDef) -> None:
    """Replaces the proto's nodes. An output whose node is gone keeps its name through an Identity."""

    def name_of(value: Value) -> str:
        return value.name if value.index else value.producer.name

    del graph_def.node[:]
    for node in graph:
        write_node(node, graph_def.node.add(), name_of, graph)
    aliases: dict[str, dict[int, Value]] = {}
    for name, value in zip(graph.output_names, graph.outputs, strict=True):
        node_name, index = split_name(name)
        if graph.find(node_name) is None:
            aliases.setdefault(node_name, {})[index] = value
    for node_name, by_index in aliases.items():
        values = [by_index[index] for index in range(len(by_index))]
        alias = graph_def.node.add(name=node_name, input=map(name_of, values))
        if len(values) == 1:
            alias.op = "Identity"
            alias.attr["T"].CopyFrom(type_attr(values[0].dtype))
        else:
            alias.op = "IdentityN"
            alias.attr["T"].CopyFrom(types_attr(value.dtype for value in values))


def fetchable_outputs(node: Node, asked_for: int = 0) -> list[Value]:
    """A batch norm's later outputs are scratch for its gradient, which no engine gives."""
    return node.outputs[:3] if node.op.startswith("FusedBatchNorm") and asked_for < 3 else node.outputs


def keep_fetchable(graph: Graph, name: str) -> None:
    """Makes a node of a top-level graph an output or target, so that its name outlives every rewrite."""
    node = find_node(graph, name)
    if split_name(name)[1] > 0:
        find_value(graph, name)
    if not node.outputs:
        graph.targets[node] = None
    for value in fetchable_outputs(node, split_name(name)[1]):
        if not any(user is graph.sink and graph.output_names[slot] == value.name for user, slot in value.uses):
            graph.add_output(value, value.name)


def fetched(graph: Graph, name: str) -> Node:
    """The node that now computes what callers fetch, or run, by this name."""
    node_name, index = split_name(name)
    node = graph.find(node_name)
    return node or graph.outputs[graph.output_names.index(f"{node_name}:{max(index, 0)}")].producer
