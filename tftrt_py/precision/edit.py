"""Small edits of an ONNX graph that keep its nodes in order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

CONTRIB = "com.microsoft"  # The domain of ONNX Runtime's own ops.


def array_of(value: ir.Value | None) -> np.ndarray | None:
    """The contents of an initializer."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def attr(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else list(found.value) if found.type == ir.AttributeType.INTS else found.value


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads the value's contents, if nothing else does."""
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    is_private = len(readers) == 1 and not value.is_graph_output() and readers[0].graph is value.graph
    return readers[0] if is_private else None


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node, each after the nodes of its own bodies."""
    for node in graph:
        for body in bodies(node):
            yield from walk(body)
        yield node


class Editor:
    def __init__(self, model: ir.Model, prefix: str = "reduced") -> None:
        self.graph, self._prefix = model.graph, prefix
        self._numbers = itertools.count()
        self._neighbours: dict[ir.Node, str | None] = {}

    def constant(self, data: Any, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        tensor = ir.Tensor(np.asarray(data, dtype.numpy(), order="C"), dtype, name=self._name())
        value = ir.Value(name=tensor.name, shape=tensor.shape, type=ir.TensorType(dtype), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def before(self, place: ir.Node, op: str, *inputs: ir.Value | None, **attrs: Any) -> ir.Value:
        node = self._node(place, op, inputs, attrs)
        place.prepend(node)
        return node.outputs[0]

    def after(self, place: ir.Value, op: str, *inputs: ir.Value, **attrs: Any) -> ir.Value:
        """Emits the op as soon as `place` exists, so that every reader of that can read its result too."""
        producer = place.producer()
        if producer is None:
            assert place.graph is not None
            return self.before(place.graph[0], op, *inputs, **attrs)
        node = self._node(producer, op, inputs, attrs)
        producer.append(node)
        return node.outputs[0]

    def apply(self, op: str, x: ir.Value, *earlier: ir.Value, **attrs: Any) -> ir.Value:
        return self.after(x, op, x, *earlier, **attrs)

    def replace(self, old: ir.Value, new: ir.Value, uses: Sequence[tuple[ir.Node, int]] | None = None) -> None:
        """Points these uses, or all, and any graph output at `new`."""
        for node, slot in list(old.uses()) if uses is None else uses:
            node.replace_input_with(slot, new)
        if old.is_graph_output():
            assert old.graph is not None
            new.type, new.shape = old.type, old.shape
            old.name, new.name = new.name, old.name
            outputs = old.graph.outputs
            for index in [i for i, value in enumerate(outputs) if value is old]:
                outputs[index] = new

    def release(self, weight: ir.Value) -> None:
        """Frees a weight once nothing reads it, so that two copies of all weights never coexist."""
        if weight.is_initializer() and not weight.uses() and not weight.is_graph_output():
            assert weight.graph is not None and weight.name is not None
            del weight.graph.initializers[weight.name]
            weight.const_value = None

    def finish(self) -> None:
        """Removes what nothing reads any more."""
        for node in reversed(list(walk(self.graph))):
            if not bodies(node) and not any(v.uses() or v.is_graph_output() for v in node.outputs):
                assert node.graph is not None
                node.graph.remove(node, safe=True)
        for value in list(self.graph.initializers.values()):
            self.release(value)

    def _name(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"

    def _node(self, origin: ir.Node, op: str, inputs: Any, attrs: dict[str, Any]) -> ir.Node:
        """It is named after its neighbour, so that a backend's error still leads to a TensorFlow node."""
        domain, _, op = op.rpartition(".")
        name, neighbour = self._name(), self._neighbours.get(origin, origin.name)
        node = ir.Node(domain, op, inputs, ir.convenience.convert_attributes(attrs), name=f"{neighbour}.{name}")
        node.outputs[0].name, self._neighbours[node] = name, neighbour
        return node
