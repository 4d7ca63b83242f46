"""Applies rewrites in one sweep over a model, and keeps its facts, names and use counts right."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from tftrt_py.lowering.builder import NAME_SEPARATOR, VALIDITY_OUTPUT, Mark, describe, source_of
from tftrt_py.lowering.optimize.entries import output_entries
from tftrt_py.lowering.optimize.facts import Facts, refined
from tftrt_py.lowering.optimize.nodes import bodies
from tftrt_py.lowering.optimize.shapes import output_shape, output_type
from tftrt_py.lowering.optimize.sizes import Sizes
from tftrt_py.runtime.fold import FOLDED_OPS

# Returns what stands for the node's outputs, or None to leave the node alone.
Function = Callable[["Editor", ir.Node], ir.Value | Sequence[ir.Value] | None]


@dataclass(frozen=True)
class Rewrite:
    function: Function
    ops: Collection[str]


def rewrites(*ops: str) -> Callable[[Function], Rewrite]:
    """Makes a function the rewrite of these ops, or of every op if none is named."""
    return lambda function: Rewrite(function, frozenset(ops))


@dataclass
class _Visit:
    node: ir.Node
    # Nodes of this graph that came earlier, under keys of a rewrite's choice.
    seen: dict[Hashable, ir.Node]
    emitted: list[ir.Node] = field(default_factory=list)


class Editor(Facts):
    """Nodes are visited in order. New ones go before the node being visited, and are visited next."""

    visit: _Visit

    def __init__(self, model: ir.Model) -> None:
        super().__init__()
        self.graph = model.graph
        every = list(ir.traversal.RecursiveGraphIterator(self.graph))
        numbers = (int((node.name or "").rpartition(NAME_SEPARATOR)[2]) for node in every)
        self._numbers = itertools.count(max(numbers, default=0) + 1)
        self._constants: dict[Hashable, ir.Value] = {}
        self._inferred: set[ir.Node] = set()
        self._successors: dict[ir.Value, ir.Value] = {}
        self._remove_unused(every)

    def made_by(self, value: ir.Value, *ops: str) -> ir.Node | None:
        """The producer, if it is one of these ops. Looking outside a loop could move work into it."""
        node = value.producer()
        return node if node is not None and node.op_type in ops and node.graph is self.visit.node.graph else None

    def only_from(self, value: ir.Value, *ops: str) -> ir.Node | None:
        """As `made_by`, if nothing else reads the value."""
        node = self.made_by(value, *ops)
        return node if node is not None and len(value.uses()) == 1 and not value.is_graph_output() else None

    def mark(self, value: ir.Value, op: str) -> Mark | None:
        """What a rule noted on the value, if it stands for this op."""
        mark = value.meta.get(Mark.__name__)
        if mark is None or mark.op != op:
            return None
        return mark._replace(input=self._successors.get(mark.input, mark.input))

    def constant(self, data: Any, dtype: ir.DataType | None = ir.DataType.INT64) -> ir.Value:
        assert dtype is not None
        array = np.asarray(data, dtype.numpy(), order="C")
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            tensor = ir.Tensor(array, dtype, name=f"k{next(self._numbers)}")
            value = ir.Value(name=tensor.name, shape=tensor.shape, type=ir.TensorType(dtype), const_value=tensor)
            self.graph.register_initializer(value)
            self._constants[key] = value
        return self._constants[key]

    def op(self, op_type: str, *inputs: ir.Value | None, **attrs: Any) -> ir.Value:
        attributes = ir.convenience.convert_attributes(attrs)
        return self._emit(self.detached(self.visit.node, op_type, inputs, attributes, 1)).outputs[0]

    def copy(self, node: ir.Node, *inputs: ir.Value | None, **changes: Any) -> ir.Node:
        """A node like this one, from the same TensorFlow node. An attribute changed to None is dropped."""
        attributes = [a for name, a in node.attributes.items() if name not in changes]
        attributes += ir.convenience.convert_attributes({k: v for k, v in changes.items() if v is not None})
        return self._emit(self.detached(node, node.op_type, inputs, attributes, len(node.outputs)))

    def like(self, node: ir.Node, *inputs: ir.Value | None, **changes: Any) -> ir.Value:
        return self.copy(node, *inputs, **changes).outputs[0]

    def reshape(self, x: ir.Value, sizes: Sizes) -> ir.Value | None:
        """None if the shape cannot be written as a constant."""
        shape = self.shape(x) or ()
        if shape == sizes and self.shape(x) is not None:
            return x
        copied = [n if isinstance(n, int) else 0 if shape[i : i + 1] == (n,) else -1 for i, n in enumerate(sizes)]
        if -1 in copied:
            # Beside a dynamic dimension, which may be 0, a -1 would be ambiguous.
            copied = [n if isinstance(n, int) else -1 for n in sizes]
        return None if 0 in sizes or copied.count(-1) > 1 else self.op("Reshape", x, self.constant(copied))

    def require(self, condition: ir.Value) -> None:
        """Hands the call to the native segment unless this bool scalar of the main graph is true."""
        outputs = self.graph.outputs
        flag = outputs[-1].producer() if outputs[-1].name == VALIDITY_OUTPUT else None
        if flag is None:
            flag = ir.Node("", "Identity", [condition], name=self._name(self.visit.node))
            outputs.append(describe(flag.outputs[0], "bool", ()))
            outputs[-1].name = VALIDITY_OUTPUT
            self.graph.append(flag)
        else:
            both = ir.Node("", "And", [flag.inputs[0], condition], name=self._name(self.visit.node))
            describe(both.outputs[0], "bool", ()).name = f"w{next(self._numbers)}"
            self.graph.extend([both, flag])
            flag.replace_input_with(0, both.outputs[0])

    def sweep(self, *steps: Rewrite) -> None:
        """Gives each node to these rewrites in turn, until one replaces it."""

        @functools.cache
        def functions(op: str) -> list[Function]:
            return [step.function for step in steps if not step.ops or op in step.ops]

        self._sweep(self.graph, functions)

    def _sweep(self, graph: ir.Graph, functions: Callable[[str], list[Function]]) -> None:
        pending = list(reversed(graph))
        seen: dict[Hashable, ir.Node] = {}
        while pending:
            node = pending.pop()
            if node.graph is None:
                continue
            for body in bodies(node):
                self._sweep(body, functions)
            self._infer(node)
            # A graph's output must come from a node of its own.
            if node.op_type == "Identity" and node.outputs[0].is_graph_output():
                continue
            for function in functions(node.op_type):
                self.visit = _Visit(node, seen)
                result = function(self, node)
                if result is not None:
                    self._replace(node, [result] if isinstance(result, ir.Value) else result)
                self._remove_unused(self.visit.emitted)
                if result is not None:
                    pending += reversed(self.visit.emitted)
                    break

    def forget(self) -> None:
        """Has the next sweep work out each node's facts anew, from what it has simplified by then."""
        self._inferred.clear()
        self.tracked.clear()

    def finish(self) -> None:
        """Drops the initializers that are no longer used, and records the shapes that were worked out."""
        for name, value in list(self.graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del self.graph.initializers[name]
        for node in ir.traversal.RecursiveGraphIterator(self.graph):
            for value in node.outputs:
                shape = self.shapes.get(value)
                if shape is not None and value.dtype is not None and not value.is_graph_output():
                    value.shape = ir.Shape([n if isinstance(n, int) else None for n in shape])

    def detached(
        self,
        origin: ir.Node,
        op: str,
        inputs: Sequence[ir.Value | None],
        attributes: Sequence[ir.Attr],
        count: int,
    ) -> ir.Node:
        """A new node that is in no graph yet."""
        node = ir.Node("", op, inputs, attributes, num_outputs=count, name=self._name(origin))
        for value in node.outputs:
            value.name = f"w{next(self._numbers)}"
        return node

    def _emit(self, node: ir.Node) -> ir.Node:
        self.visit.node.prepend(node)
        self.visit.emitted.append(node)
        self._infer(node)
        return node

    def _name(self, origin: ir.Node) -> str:
        return f"{source_of(origin.name or '')}{NAME_SEPARATOR}{next(self._numbers)}"

    def _infer(self, node: ir.Node) -> None:
        if node.op_type in FOLDED_OPS and all(x is None or self.is_fixed(x) for x in node.inputs):
            self.folded.update(node.outputs)
        if node in self._inferred:
            return
        self._inferred.add(node)
        for value in node.outputs if node.op_type == "Split" else node.outputs[:1]:
            if value.dtype is None and (dtype := output_type(node)) is not None:
                value.type = ir.TensorType(dtype)
            self.shapes[value] = refined(output_shape(self, node), value.shape)
            if (blank := self.entries(value)) is not None:
                found = output_entries(self, node)
                self.tracked[value] = found if found is not None and len(found) == len(blank) else blank

    def _replace(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        for old, new in zip(node.outputs, results, strict=True):
            if new.producer() in self.visit.emitted and self.shape(old) is not None:
                # What reads the old value knows its sizes under the old symbols.
                self.shapes[new] = self.shape(old)
            self._successors[old] = new
            for user, slot in old.uses():
                user.replace_input_with(slot, new)
            if old.is_graph_output():
                assert node.graph is not None
                output = self.op("Identity", new)
                output.type, output.shape = old.type, old.shape
                for index, value in enumerate(node.graph.outputs):
                    if value is old:
                        node.graph.outputs[index] = output
                output.name = old.name
        self._remove_unused([node])

    def _remove_unused(self, nodes: Sequence[ir.Node]) -> None:
        """Removes those that nothing reads, and then whatever only they read."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node.graph is None or any(v.uses() or v.is_graph_output() for v in node.outputs):
                continue
            inner = [n for body in bodies(node) for n in ir.traversal.RecursiveGraphIterator(body)]
            for reader in (node, *inner):
                for slot, value in enumerate(reader.inputs):
                    if value is not None and (producer := value.producer()) is not None:
                        pending.append(producer)
                    reader.replace_input_with(slot, None)
            node.graph.remove(node)
