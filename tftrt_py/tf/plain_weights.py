"""Stores each weight of a restored SavedModel once, as a Const of the top-level graph that functions capture."""

from __future__ import annotations

from tftrt_py.graph.ir import Graph, Node, Value
from tftrt_py.graph.types import Constant
from tftrt_py.rewrite.replace import is_weight
from tftrt_py.tf.object_graph import ObjectGraph


def _weights(graph: Graph) -> list[tuple[Node, Constant]]:
    """Those that came out of a pack. One that waits for another node may be in a loop or a branch."""
    nodes = (node for node in graph if is_weight(node) and "value" not in node.attrs and not node.control_inputs)
    return [(node, constant) for node in nodes if (constant := node.outputs[0].facts.constant)]


class PlainWeights:
    def __init__(self, top_level: Graph, objects: ObjectGraph) -> None:
        self._top_level, self._objects = top_level, objects
        self._homes: dict[Constant, Value] = {}
        self._ids: dict[Constant, int] = {}
        for node, constant in _weights(top_level):
            top_level.replace_node(node, [self._home(constant)], [])

    def _home(self, constant: Constant) -> Value:
        if constant not in self._homes:
            self._homes[constant] = self._top_level.add_constant("weight", constant)
        return self._homes[constant]

    def capture(self, function: Graph) -> list[int]:
        """Turns the function's weights into arguments, and returns the objects to bind to them."""
        arguments: dict[Constant, Value] = {}
        for node, constant in _weights(function):
            if constant not in arguments:
                arguments[constant] = function.add_argument("captured_weight", constant.dtype, constant.shape)
            if constant not in self._ids:
                self._ids[constant] = len(self._objects.proto.nodes)
                self._objects.proto.nodes.add(constant={"operation": self._home(constant).producer.name})
            function.replace_node(node, [arguments[constant]], [])
        return [self._ids[constant] for constant in arguments]
