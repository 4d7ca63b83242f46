"""Graph, Node and Value. Edges are Values that know their producer and their uses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from tftrt_py.errors import InvalidModel
from tftrt_py.graph import ops
from tftrt_py.graph.attrs import decode, shapes_attr, type_attr
from tftrt_py.graph.types import UNKNOWN_DTYPE, Constant, Shape
from tftrt_py.segment import CycleError, execution_order


@dataclass(frozen=True)
class Element:
    """The tensors inside a TensorList or a variable. `unset`: a list with nothing written yet."""

    dtype: str
    shape: Shape
    unset: bool = False
    # The shape that a list was made with, against which TensorFlow checks what is stored.
    declared: Shape = None


@dataclass(frozen=True)
class Facts:
    """What is known of a tensor before the graph runs."""

    shape: Shape = None
    constant: Constant | None = None
    # The flattened entries of a small integer tensor of which only some are known, such as a shape.
    partial: tuple[int | None, ...] | None = None
    element: Element | None = None
    # The shape was seen or recorded, not derived. Only an engine's input check may rely on it.
    guessed: bool = False


NO_FACTS = Facts()


class Value:
    """One output of a node."""

    __slots__ = ("dtype", "facts", "index", "is_ref", "producer", "uses")

    def __init__(self, producer: Node, index: int, dtype: str, is_ref: bool = False) -> None:
        self.producer = producer
        self.index = index
        self.dtype = dtype
        self.is_ref = is_ref
        self.facts = NO_FACTS
        self.uses: dict[tuple[Node, int], None] = {}  # An ordered set of (consumer, input slot).

    @property
    def name(self) -> str:
        return f"{self.producer.name}:{self.index}"

    @property
    def shape(self) -> Shape:
        return self.facts.shape

    @property
    def is_constant(self) -> bool:
        return self.facts.constant is not None

    @property
    def constant(self) -> np.ndarray | None:
        """Reads the tensor, which may be a large weight. `is_constant` does not."""
        return None if self.facts.constant is None else self.facts.constant.array

    @property
    def consumers(self) -> list[Node]:
        return list(dict.fromkeys(node for node, _ in self.uses))

    def __repr__(self) -> str:
        return f"<Value {self.name} {self.dtype} {self.shape}>"


class Node:
    """One op. `attrs` may be shared between copies, so change it only through `set_attr`."""

    __slots__ = (
        "attrs",
        "bodies",
        "control_inputs",
        "control_users",
        "device",
        "inputs",
        "name",
        "op",
        "origin",
        "outputs",
    )

    def __init__(self, name: str, op: str, attrs: Mapping[str, AttrValue], device: str = "") -> None:
        self.name = name
        self.op = op
        self.attrs = attrs
        self.device = device
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.control_inputs: dict[Node, None] = {}
        self.control_users: dict[Node, None] = {}
        # An If's or While's own copies of its functions, by attribute; a Case's are "branches/0" and on.
        self.bodies: Mapping[str, Graph] = {}
        # The NodeDef or ArgDef that it was read from, for the fields that are not modelled here.
        self.origin: Any = None

    def attr(self, name: str, default: Any = None) -> Any:
        """The attribute as a Python value, or else the op's default for it."""
        value = ops.attr_or_default(ops.op_def(self.op), self.attrs, name)
        return default if value is None else decode(value)

    def set_attr(self, name: str, value: AttrValue | None) -> None:
        attrs = {key: self.attrs[key] for key in self.attrs if key != name}
        self.attrs = attrs if value is None else {**attrs, name: value}

    def add_input(self, value: Value) -> None:
        value.uses[self, len(self.inputs)] = None
        self.inputs.append(value)

    def set_input(self, slot: int, value: Value) -> None:
        del self.inputs[slot].uses[self, slot]
        self.inputs[slot] = value
        value.uses[self, slot] = None

    def set_inputs(self, values: Iterable[Value]) -> None:
        values = list(values)
        for slot, old in enumerate(self.inputs):
            del old.uses[self, slot]
        self.inputs = []
        for value in values:
            self.add_input(value)

    def run_after(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.control_inputs[node] = None
            node.control_users[self] = None

    def drop_control_input(self, node: Node) -> None:
        del self.control_inputs[node]
        del node.control_users[self]

    def detach(self) -> None:
        """Cuts every edge into the node."""
        self.set_inputs(())
        for node in list(self.control_inputs):
            self.drop_control_input(node)

    @property
    def predecessors(self) -> list[Node]:
        return [*(value.producer for value in self.inputs), *self.control_inputs]

    @property
    def has_side_effects(self) -> bool:
        """Whether it must run even though nothing reads its outputs."""
        if self.bodies:
            return any(node.has_side_effects for body in self.bodies.values() for node in body)
        if self.op in ops.VARIABLE_READS or self.op in ops.VARIABLES or self.op == ops.ARGUMENT:
            return False
        definition = ops.op_def(self.op)
        return definition is None or definition.is_stateful

    def __repr__(self) -> str:
        return f"<Node {self.name} {self.op}>"


class Graph:
    """The nodes of a GraphDef or of one function.

    `inputs` are the function's arguments, or the tensors that callers feed, which may be in
    mid-graph. `outputs` are results or fetches, and `targets` are nodes that are run for their effect.
    """

    def __init__(self, name: str = "", is_function: bool = False) -> None:
        self.name = name
        self.is_function = is_function
        self.inputs: list[Value] = []
        self.targets: dict[Node, None] = {}
        # What callers call each output: a tensor name, or a function's output argument.
        self.output_names: list[str] = []
        self.origin: Any = None  # The FunctionDef that it was read from.
        self.stays_a_call = False  # TensorFlow must not inline this function.
        self._nodes: dict[str, Node] = {}
        self._taken: dict[str, int] = {}
        # Outputs are its inputs, so that they count as uses and follow every replacement.
        self.sink = Node("", "_Outputs", {})

    @property
    def outputs(self) -> list[Value]:
        return self.sink.inputs

    def __iter__(self) -> Iterator[Node]:
        """Safe to edit the graph meanwhile: removed nodes are skipped, and new ones are not seen."""
        return (node for node in list(self._nodes.values()) if node in self)

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, node: Node) -> bool:
        return self._nodes.get(node.name) is node

    def find(self, name: str) -> Node | None:
        return self._nodes.get(name)

    def walk(self) -> Iterator[Graph]:
        """This graph and every body inside it."""
        yield self
        yield from inner_graphs(self)

    def fresh_name(self, wanted: str) -> str:
        """Never a name that the graph once had: an output may still be known by it."""
        name = wanted
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        return name

    def insert(self, node: Node) -> Node:
        if node.name in self._nodes:
            raise InvalidModel(f"Two nodes are named {node.name!r}. Node names must be unique.")
        self._nodes[node.name] = node
        self._taken.setdefault(node.name, 0)
        return node

    def add(
        self,
        name: str,
        op: str,
        inputs: Iterable[Value] = (),
        attrs: Mapping[str, AttrValue] | None = None,
        device: str = "",
        dtypes: Sequence[str] | None = None,
    ) -> Node:
        """Adds a node under a fresh name. Output types come from the op registry unless given."""
        node = Node(self.fresh_name(name), op, attrs or {}, device)
        node.set_inputs(inputs)
        if dtypes is None:
            dtypes = [dtype for _, dtype, _ in ops.output_args(ops.op_def(op), node.attrs)]
        node.outputs = [Value(node, index, dtype) for index, dtype in enumerate(dtypes)]
        return self.insert(node)

    def add_constant(self, name: str, constant: Constant) -> Value:
        """The tensor becomes an attribute only when the graph is written."""
        attrs = {"dtype": type_attr(constant.dtype)}
        [value] = self.add(name, "Const", attrs=attrs, dtypes=[constant.dtype]).outputs
        value.facts = Facts(constant.shape, constant)
        return value

    def add_identity(self, name: str, source: Value) -> Value:
        [value] = self.add(name, "Identity", [source], {"T": type_attr(source.dtype)}).outputs
        value.facts = source.facts
        return value

    def add_argument(self, name: str, dtype: str, shape: Shape) -> Value:
        attrs = {"_output_shapes": shapes_attr([shape])}
        [value] = self.add(name, ops.ARGUMENT, attrs=attrs, dtypes=[dtype]).outputs
        value.facts = Facts(shape)
        self.inputs.append(value)
        return value

    def add_output(self, value: Value, name: str) -> None:
        self.sink.add_input(value)
        self.output_names.append(name)

    def add_copy(self, node: Node) -> Node:
        """A node like this one, with no edges yet."""
        twin = Node(self.fresh_name(node.name), node.op, node.attrs, node.device)
        twin.origin = node.origin
        if node.bodies:
            twin.bodies = {key: body.copy() for key, body in node.bodies.items()}
        for value in node.outputs:
            twin.outputs.append(Value(twin, value.index, value.dtype, value.is_ref))
            twin.outputs[-1].facts = value.facts
        return self.insert(twin)

    def add_copies(self, nodes: Iterable[Node], values: dict[Value, Value]) -> dict[Node, Node]:
        """Copies nodes and their edges. `values` stands in for outside tensors, and gains the new ones.

        Control edges from nodes that are not copied are left out.
        """
        twins = {node: self.add_copy(node) for node in nodes}
        for node, twin in twins.items():
            values.update(zip(node.outputs, twin.outputs, strict=True))
        for node, twin in twins.items():
            twin.set_inputs(values[value] for value in node.inputs)
            twin.run_after(twins[other] for other in node.control_inputs if other in twins)
        return twins

    def copy(self) -> Graph:
        """Node names stay the same. Attributes and weights are shared, not copied."""
        graph = Graph(self.name, self.is_function)
        values: dict[Value, Value] = {}
        twins = graph.add_copies(self, values)
        graph.inputs = [values[value] for value in self.inputs]
        graph.sink.set_inputs(values[value] for value in self.outputs)
        graph.targets = {twins[node]: None for node in self.targets}
        graph.output_names = list(self.output_names)
        graph.origin = self.origin
        graph._taken = dict(self._taken)
        return graph

    def replace_uses(self, old: Value, new: Value) -> None:
        for node, slot in list(old.uses):
            node.set_input(slot, new)

    def replace_node(self, node: Node, values: Sequence[Value], finish: Sequence[Node]) -> None:
        """Removes a node. Its consumers read `values`, and what waited for it waits for `finish`."""
        for old, new in zip(node.outputs, values, strict=True):
            self.replace_uses(old, new)
        for user in list(node.control_users):
            user.drop_control_input(node)
            user.run_after(finish)
        if node not in self.targets:
            self.remove([node])
        elif self.is_function:
            del self.targets[node]
            self.targets.update(dict.fromkeys(finish))
            self.remove([node])
        else:
            # Callers run it by name.
            node.detach()
            node.op, node.attrs, node.outputs, node.bodies, node.origin = "NoOp", {}, [], {}, None
            node.run_after(finish)

    def remove(self, nodes: Sequence[Node]) -> None:
        """Removes nodes that nothing else uses."""
        for node in nodes:
            node.detach()
        for node in nodes:
            if node.control_users or any(value.uses for value in node.outputs):
                raise RuntimeError(f"{node} is removed while still in use.")
            del self._nodes[node.name]
            self.targets.pop(node, None)

    def order(self, fetches: Iterable[Node] | None = None) -> list[Node]:
        """Producers before consumers. A loop's back edges, which are legal, are not followed."""
        try:
            return execution_order(
                self._nodes.values() if fetches is None else fetches,
                forward_predecessors,
                name_of=lambda node: node.name,
            )
        except CycleError as error:
            raise InvalidModel(f"{error} Only a NextIteration node may close a loop.") from None

    def check(self) -> None:
        """Raises if an edit left the graph inconsistent, which is a fault in the code that made it."""
        for node in [*self._nodes.values(), self.sink]:
            for slot, value in enumerate(node.inputs):
                if value.producer not in self or (node, slot) not in value.uses:
                    raise RuntimeError(f"{node} reads {value}, which is not in the graph.")
            for other in node.control_inputs:
                if other not in self or node not in other.control_users:
                    raise RuntimeError(f"{node} waits for {other}, which is not in the graph.")
        for node in [*self.targets, *(value.producer for value in self.inputs)]:
            if node not in self:
                raise RuntimeError(f"{node} is an input or target but is not in the graph.")


def inner_graphs(nodes: Iterable[Node]) -> Iterator[Graph]:
    """The bodies of these nodes, at any depth."""
    for node in nodes:
        for body in node.bodies.values():
            yield from body.walk()


def with_inner_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node, followed by the nodes of its bodies."""
    for node in nodes:
        yield node
        for graph in inner_graphs([node]):
            yield from graph


def forward_predecessors(node: Node) -> list[Node]:
    if node.op in ops.MERGES:
        return [other for other in node.predecessors if other.op not in ops.NEXT_ITERATIONS]
    return node.predecessors


def ancestors(roots: Iterable[Node], stop_at: Iterable[Value] = ()) -> dict[Node, None]:
    """The roots and all that they need, through back edges too, but not behind fed tensors."""
    fed = set(stop_at)
    seen = dict.fromkeys(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        for other in (*(value.producer for value in node.inputs if value not in fed), *node.control_inputs):
            if other not in seen:
                seen[other] = None
                pending.append(other)
    return seen


def descendants(graph: Graph, roots: Iterable[Node]) -> set[Node]:
    """The roots and the nodes after them in the graph's order that need them."""
    found = set(roots)
    for node in graph.order() if found else ():
        if not found.isdisjoint(node.predecessors):
            found.add(node)
    return found


def recorded_shape(value: Value) -> Shape:
    """What TensorFlow noted when it built the graph. An edit since then may have made it wrong."""
    recorded = value.producer.attr("_output_shapes")
    return recorded[value.index] if recorded and len(recorded) == len(value.producer.outputs) else None


def output_of(node: Node, index: int) -> Value | None:
    """An unregistered op has as many outputs as its consumers say."""
    if index >= len(node.outputs) and ops.op_def(node.op) is None and index < ops.MAX_OUTPUTS:
        node.outputs += [Value(node, i, UNKNOWN_DTYPE) for i in range(len(node.outputs), index + 1)]
    return node.outputs[index] if index < len(node.outputs) else None
