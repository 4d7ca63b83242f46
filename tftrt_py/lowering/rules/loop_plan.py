"""What each variable of a While is for, and whether its iterations can be counted."""

from __future__ import annotations

from dataclasses import dataclass

from tftrt_py.graph.bodies import behind_identities, is_invariant
from tftrt_py.graph.ir import Graph, Node, Value
from tftrt_py.lowering.rules.lists import grows

ADDS = ("Add", "AddV2")
# For `counter OP limit`: the step that ends such a loop, and whether the limit itself still passes.
_COMPARISONS = {
    "Less": (1, False),
    "LessEqual": (1, True),
    "Greater": (-1, False),
    "GreaterEqual": (-1, True),
}


@dataclass(frozen=True)
class Bound:
    """A part of the condition that ends the loop when a counter reaches an invariant limit."""

    counter: int
    limit: Value
    inclusive: bool


class LoopPlan:
    """Variables are known by their position among the loop's inputs."""

    def __init__(self, node: Node) -> None:
        self.node, self.body, self.condition = node, node.bodies["body"], node.bodies["cond"]
        variables = range(len(node.inputs))
        self.invariants = [index for index in variables if is_invariant(node, index)]
        # Those that go up or down by one, with their steps.
        self.counters = {index: step for index in variables if (step := self._step(index))}
        # What is the same in every iteration, in the body and in the condition.
        self.fixed = self._fixed_values(self.body) | self._fixed_values(self.condition)
        tests = [self._bound(value) for value in _conjuncts(self.condition.outputs[0])]
        self.bounds = [bound for bound in tests if bound is not None]
        self.is_counted = None not in tests and not any(inner.has_side_effects for inner in self.condition)
        # Lists that the loop only writes to, once in each iteration, with the nodes that do it.
        self.writes = {index: write for index in variables if (write := self._only_write(index))}
        settled = {*self.invariants, *self.writes, *(self.counters if self.is_counted else ())}
        self.carried = [index for index in variables if index not in settled]

    def is_fixed(self, value: Value) -> bool:
        return value.is_constant or value in self.fixed

    def counter_at(self, value: Value) -> int | None:
        """The counter that this tensor of the body or the condition is."""
        graphs = (self.body, self.condition)
        return next((i for i in self.counters if any(g.inputs[i] is value for g in graphs)), None)

    def fixed_nodes(self, graph: Graph) -> list[Node]:
        return [node for node in graph.order() if node.outputs and node.outputs[0] in self.fixed]

    def _fixed_values(self, graph: Graph) -> set[Value]:
        fixed = {graph.inputs[index] for index in self.invariants}
        for node in graph.order():
            # An inner loop might never end on the inputs of an iteration that does not happen.
            is_plain = node.inputs and not node.bodies and not node.has_side_effects
            if is_plain and all(value.is_constant or value in fixed for value in node.inputs):
                fixed.update(node.outputs)
        return fixed

    def _step(self, index: int) -> int | None:
        argument, update = self.body.inputs[index], behind_identities(self.body.outputs[index]).producer
        if argument.dtype != "int32" or argument.shape != () or update.op not in (*ADDS, "Sub"):
            return None
        x, y = update.inputs[::-1] if update.op in ADDS and update.inputs[0].is_constant else update.inputs
        if x is not argument or y.shape != () or y.constant is None or int(y.constant) not in (1, -1):
            return None
        return -int(y.constant) if update.op == "Sub" else int(y.constant)

    def _bound(self, test: Value) -> Bound | None:
        if test.producer.op not in _COMPARISONS:
            return None
        (step, inclusive), (x, y) = _COMPARISONS[test.producer.op], test.producer.inputs
        for value, limit, wanted in ((x, y, step), (y, x, -step)):
            counter = self.counter_at(value)
            if counter is not None and self.counters[counter] == wanted and self.is_fixed(limit) and limit.shape == ():
                return Bound(counter, limit, inclusive)
        return None

    def _only_write(self, index: int) -> Node | None:
        argument, result = self.body.inputs[index], behind_identities(self.body.outputs[index])
        write = result.producer
        if (
            write.op not in ("TensorListSetItem", "TensorListPushBack")
            or [use for use in argument.uses if not _only_indexes(use[0], write)] != [(write, 0)]
            or len(result.uses) > 1
            or len(self.body.outputs[index].uses) > 1
            or write.control_users
            or self.condition.inputs[index].uses
        ):
            return None
        if appends(write):
            return write
        step = self.counters.get(counter) if (counter := self.counter_at(write.inputs[1])) is not None else None
        if grows(write):
            return write if step == 1 else None
        return write if step or (self.is_counted and self.is_fixed(write.inputs[1])) else None


def appends(write: Node) -> bool:
    if write.op == "TensorListPushBack":
        return True
    length = write.inputs[1].producer
    return grows(write) and length.op == "TensorListLength" and length.inputs[0] is write.inputs[0]


def _only_indexes(node: Node, write: Node) -> bool:
    """Whether it is the length in `write(size(), item)`, and serves nothing else."""
    return node.op == "TensorListLength" and list(node.outputs[0].uses) == [(write, 1)] and appends(write)


def _conjuncts(value: Value) -> list[Value]:
    found, pending = [], {value: None}
    while pending:
        value = behind_identities(pending.popitem()[0])
        if value.producer.op == "LogicalAnd":
            pending.update(dict.fromkeys(value.producer.inputs))
        else:
            found.append(value)
    return found
