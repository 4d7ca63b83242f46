"""FunctionDefs in and out, and the library that holds them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef

from tftrt_py.errors import InvalidModel
from tftrt_py.graph import ops
from tftrt_py.graph.attrs import function_attr, function_names, shapes_attr
from tftrt_py.graph.graphdef import read_nodes, write_node, write_nodes
from tftrt_py.graph.ir import Facts, Graph, Node, Value
from tftrt_py.graph.types import dtype_enum, dtype_name, shape_from_proto


class Library:
    """The functions of a GraphDef, read on demand, with room for new ones."""

    def __init__(self, graph_def: GraphDef) -> None:
        self._source = graph_def
        self.functions = {function.signature.name: function for function in graph_def.library.function}
        self._signatures = {name: function.signature for name, function in self.functions.items()}
        self._graphs: dict[str, Graph] = {}

    def template(self, name: str) -> Graph:
        """The function as a graph that is shared, so copy it before any edit."""
        if name not in self.functions:
            raise InvalidModel(f"The graph calls the function {name!r}, which is not in its library.")
        if name not in self._graphs:
            self._graphs[name] = self._read(self.functions[name])
        return self._graphs[name]

    def _output_args(self, node: Node) -> list[str]:
        definition = self._signatures.get(node.op) or ops.op_def(node.op)
        if definition is None:
            raise InvalidModel(f"Node {node.name!r} has the op {node.op!r}, which is not registered.")
        return [arg for arg, _, _ in ops.output_args(definition, node.attrs)]

    def _read(self, function: FunctionDef) -> Graph:
        graph = Graph(function.signature.name, is_function=True)
        graph.origin = function
        shapes = function.attr["_input_shapes"].list.shape if "_input_shapes" in function.attr else []
        for index, arg in enumerate(function.signature.input_arg):
            attrs = dict(function.arg_attr[index].attr) if index in function.arg_attr else {}
            if index < len(shapes):
                attrs["_output_shapes"] = shapes_attr([shape_from_proto(shapes[index])])
            node = graph.add(arg.name, ops.ARGUMENT, attrs=attrs, dtypes=[dtype_name(arg.type)])
            node.origin = arg
            node.outputs[0].facts = Facts(next(iter(node.attr("_output_shapes", [])), None))
            graph.inputs += node.outputs

        def resolve(name: str) -> Value | None:
            # "node:argument:index", or the bare name of an argument of the function.
            node_name, *rest = name.split(":")
            node = graph.find(node_name)
            if node is None or node.op == ops.ARGUMENT:
                return None if node is None else node.outputs[0]
            index = int(rest[1]) if len(rest) > 1 else 0
            if len(node.outputs) == 1 and index == 0:
                return node.outputs[0]
            args = self._output_args(node)
            index += args.index(rest[0]) if rest and rest[0] in args else len(args)
            return node.outputs[index] if index < len(args) else None

        read_nodes(graph, function.node_def, self._signatures, resolve)
        for arg in function.signature.output_arg:
            value = resolve(function.ret[arg.name]) if arg.name in function.ret else None
            if value is None:
                raise InvalidModel(f"The function {graph.name!r} does not compute its result {arg.name!r}.")
            graph.add_output(value, arg.name)
        targets = (graph.find(function.control_ret[key]) for key in sorted(function.control_ret))
        graph.targets = {node: None for node in targets if node is not None}
        return graph

    def add(self, graph: Graph, salt: str = "") -> str:
        """Stores a function graph, and returns its name, which depends on its content and `salt` alone."""
        function = self._write(graph)
        digest = hashlib.sha256(function.SerializeToString(deterministic=True) + salt.encode()).hexdigest()
        # TensorFlow's loader expects a name that ends in an integer.
        stem = graph.name.rstrip("0123456789").rstrip("_")
        name = function.signature.name = f"{stem}_{int(digest[:12], 16)}"
        self.functions[name], self._signatures[name] = function, function.signature
        return name

    def _write(self, graph: Graph) -> FunctionDef:
        function = FunctionDef()
        signature = function.signature
        old_results = {}
        if graph.origin is not None:
            old_results = {arg.name: arg for arg in graph.origin.signature.output_arg}
            for key, value in graph.origin.attr.items():
                if key not in _STALE_FUNCTION_ATTRS:
                    function.attr[key].CopyFrom(value)
        if graph.stays_a_call:
            function.attr["_noinline"].b = True
        for index, value in enumerate(graph.inputs):
            node = value.producer
            signature.input_arg.append(node.origin or OpDef.ArgDef(type=dtype_enum(value.dtype)))
            signature.input_arg[-1].name = node.name
            for key, attr in node.attrs.items():
                function.arg_attr[index].attr[key].CopyFrom(attr)

        names: dict[Value, str] = {value: value.producer.name for value in graph.inputs}

        def name_of(value: Value) -> str:
            if value not in names:
                counts: dict[str, int] = {}
                for output, arg in zip(value.producer.outputs, self._output_args(value.producer), strict=True):
                    counts[arg] = counts.get(arg, -1) + 1
                    names[output] = f"{value.producer.name}:{arg}:{counts[arg]}"
            return names[value]

        self._store_bodies(graph)
        for node in graph:
            if node.op != ops.ARGUMENT:
                write_node(node, function.node_def.add(), name_of, graph)
        signature.is_stateful = any(map(self._is_stateful, graph))
        for name, value in zip(graph.output_names, graph.outputs, strict=True):
            signature.output_arg.append(old_results.get(name) or OpDef.ArgDef(name=name, type=dtype_enum(value.dtype)))
            function.ret[name] = name_of(value)
        for node in graph.targets:
            if node.op != ops.ARGUMENT:
                signature.control_output.append(node.name)
                function.control_ret[node.name] = node.name
        return function

    def _is_stateful(self, node: Node) -> bool:
        definition = self._signatures.get(node.op) or ops.op_def(node.op)
        return node.op != ops.ARGUMENT and (definition is None or definition.is_stateful)

    def _store_bodies(self, graph: Graph) -> None:
        for node in graph:
            if not node.bodies:
                continue
            names = {key: self.add(body) for key, body in node.bodies.items()}
            if node.op in ops.CASES:
                node.set_attr("branches", AttrValue(list={"func": [{"name": n} for n in names.values()]}))
            else:
                for key, name in names.items():
                    node.set_attr(key, function_attr(name))
            if any(self._signatures[name].is_stateful for name in names.values()):
                node.op = node.op.removeprefix("Stateless")
                if node.op in ops.CALLS:
                    node.op = "StatefulPartitionedCall"

    def write_graph(self, graph: Graph, keep: Iterable[str] | None = None) -> GraphDef:
        """The GraphDef of a top-level graph.

        With `keep`, a function stays only if the graph, a gradient or one of those functions needs it.
        """
        source = self._source
        graph_def = GraphDef()
        for field, value in source.ListFields():
            if field.name in ("versions", "debug_info"):
                getattr(graph_def, field.name).CopyFrom(value)
        graph_def.version = source.version
        self._store_bodies(graph)
        write_nodes(graph, graph_def)
        needed = self.functions if keep is None else self._needed(graph_def.node, keep)
        for name, function in self.functions.items():
            if name in needed:
                graph_def.library.function.append(function)
        for gradient in source.library.gradient:
            graph_def.library.gradient.append(gradient)
        for registered in source.library.registered_gradients:
            graph_def.library.registered_gradients.append(registered)
        return graph_def

    def _needed(self, nodes: Iterable[NodeDef], keep: Iterable[str]) -> set[str]:
        def called_by(protos: Iterable[NodeDef]) -> list[str]:
            return [
                name
                for proto in protos
                for name in (proto.op, *(n for attr in proto.attr.values() for n in function_names(attr)))
            ]

        library = self._source.library
        pending = [*keep, *called_by(nodes), *(g.gradient_func for g in library.registered_gradients)]
        pending += [name for g in library.gradient for name in (g.function_name, g.gradient_func)]
        needed = set()
        while pending:
            name = pending.pop()
            if name in self.functions and name not in needed:
                needed.add(name)
                pending += called_by(self.functions[name].node_def)
        return needed


# They describe the function as it was: its arguments, its XLA compilation and its interchangeable twins.
_STALE_FUNCTION_ATTRS = frozenset(
    {
        "_input_shapes",
        "_XlaMustCompile",
        "_noinline",
        "api_implements",
        "api_preferred_device",
        "forward_function_name",
        "backward_function_name",
    }
)
