"""The work of a While that is done outside its iterations: counting them, and reading and writing lists."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering import scalars
from tftrt_py.lowering.builder import Builder, Lowered, OnnxValue, describe
from tftrt_py.lowering.nested import arguments_of, blaming, lower_nodes
from tftrt_py.lowering.registry import dims
from tftrt_py.lowering.rules.lists import element_after_write, grows, read_slots
from tftrt_py.lowering.rules.loop_plan import Bound, LoopPlan, appends
from tftrt_py.lowering.scalars import Count, compute, count_of, is_same, positions, require_ascending, tensor
from tftrt_py.lowering.tensor_list import TensorList, as_slots, checked_slots, resized, set_item, take_rows

# A product for all steps at once is stored whole, so a wide one stays in the loop.
_MAX_PROJECTED_WIDTH = 16_384
# TensorRT sets aside a row for every step that a loop may take.
_MAX_GROWTH = 1 << 20
_MAX_SHORT_LOOP = 100_000


@dataclass(frozen=True)
class Outcome:
    """What the iterations left behind."""

    count: Count
    last: dict[Value, Lowered]  # Results of the body, as of the last iteration.
    carried: list[Lowered]
    # Results of the body, with a row for each iteration. TensorRT pads them to the loop's limit.
    histories: dict[Value, OnnxValue]


class Steps:
    """Emits what comes before the iterations when it is made, and what comes after them in `results`."""

    def __init__(self, b: Builder, plan: LoopPlan) -> None:
        self.b, self.plan = b, plan
        self.operands = arguments_of(b, plan.node.inputs)
        for graph in (plan.body, plan.condition):
            for index in plan.invariants:
                b.bind(graph.inputs[index], self.operands[index])
        lower_nodes(b, plan.fixed_nodes(plan.body))
        self._starts = {index: count_of(b, plan.node.inputs[index]) for index in plan.counters}
        reads = [node for node in plan.body.order() if plan.is_counted and self._is_read_by_counter(node)]
        # The number of iterations of a counted loop. For another, the most that its lists have room for.
        self.limit = self._count(reads) if plan.is_counted else self._room()
        # Tensors of the body that are worked out for all steps beforehand.
        self.sequences = {read.outputs[0]: self._read_ahead(read) for read in reads}

    @property
    def is_short(self) -> bool:
        """Whether it may run to its end after a failed check. Stopping makes a GPU wait at each step."""
        if isinstance(self.limit, int):
            return self.limit <= _MAX_SHORT_LOOP
        return bool(self.sequences or self._written_lengths())

    def _is_read_by_counter(self, node: Node) -> bool:
        is_read = node.op == "TensorListGetItem" and self.plan.is_fixed(node.inputs[0])
        return is_read and self.plan.counter_at(node.inputs[1]) is not None

    def _count(self, reads: Sequence[Node]) -> Count:
        b, plan = self.b, self.plan
        lower_nodes(b, plan.fixed_nodes(plan.condition))
        count = compute(b, "Min", *map(self._steps_within, plan.bounds))
        lengths = [b.value(read.inputs[0]).length for read in reads] + self._written_lengths()
        others = [length for length in lengths if not is_same(count, length)]
        # No more steps than slots can succeed, and a wild count must not size a tensor.
        for length in others:
            require_ascending(b, count, length)
        count = compute(b, "Min", count, *others)
        return count if len(others) < len(lengths) else compute(b, "Max", count, 0)

    def _written_lengths(self) -> list[Count]:
        """Of the lists of fixed size in which each step fills another slot."""
        writes = self.plan.writes.items()
        return [self.operands[i].length for i, write in writes if not (grows(write) or self._keeps_last(write))]

    def _steps_within(self, bound: Bound) -> Count:
        ends = [count_of(self.b, bound.limit), self._starts[bound.counter]]
        distance = compute(self.b, "Sub", *ends[:: self.plan.counters[bound.counter]])
        return compute(self.b, "Add", distance, int(bound.inclusive))

    def _room(self) -> Count | None:
        if lengths := self._written_lengths():
            return lengths[0]
        if not self.plan.writes:
            return None
        limits = [bound.limit.constant for bound in self.plan.bounds]
        if all(limit is not None and abs(limit) > _MAX_GROWTH for limit in limits):
            raise Unsupported("a TensorList grows in a loop that has no bound (set maximum_iterations)")
        return compute(self.b, "Min", self._count(()), _MAX_GROWTH)

    def _counter_after(self, b: Builder, counter: int, steps: Count) -> Count:
        return compute(b, "Add" if self.plan.counters[counter] > 0 else "Sub", self._starts[counter], steps)

    def _read_ahead(self, read: Node) -> OnnxValue:
        b, count, counter = self.b, self.limit, self.plan.counter_at(read.inputs[1])
        assert count is not None and counter is not None
        items = b.value(read.inputs[0])
        with blaming(read):
            rows = read_slots(b, read, items, read.inputs[2])
        if not self._ascends_from_zero(counter):
            slots = checked_slots(b, self._counter_after(b, counter, positions(b, count)), items.length)
            rows = b.op("Gather", rows, slots)
        elif not is_same(count, items.length):
            rows = _first_rows(b, rows, count)
        return b.cast(rows, read.outputs[0].dtype)

    def _ascends_from_zero(self, counter: int) -> bool:
        return self.plan.counters[counter] > 0 and is_same(self._starts[counter], 0)

    def _covers(self, counter: int, count: Count, items: TensorList) -> bool:
        """Whether the counter surely visits every slot, first to last."""
        return self._ascends_from_zero(counter) and is_same(count, items.length)

    def project_sequences(self) -> None:
        """Multiplies all steps by fixed weights at once, which is far faster than one step at a time."""
        for node in self.plan.body.order():
            if len(node.inputs) != 2 or node.inputs[0] not in self.sequences or node.attr("T") != "float32":
                continue
            x, weights = node.inputs
            width = weights.shape[-1] if weights.shape else None
            if not self.plan.is_fixed(weights) or len(x.shape or ()) != 2 or width is None:
                continue
            if node.op == "MatMul" and not (node.attr("transpose_a") or node.attr("transpose_b")):
                op = "MatMul" if width <= _MAX_PROJECTED_WIDTH else None
            else:
                op = "Add" if node.op == "BiasAdd" and dims(x)[1] == width else None
            if op is not None:
                rows = self.b.op(op, self.sequences[x], self.b.value(weights))
                self.sequences[node.outputs[0]] = describe(rows, "float32", (None, dims(x)[0], width))

    def bind_step(self, b: Builder, step: OnnxValue, values: Iterable[Value]) -> None:
        """Binds those of these tensors of the body that follow from the number of the step alone."""
        for value in values:
            if value in self.sequences:
                b.bind(value, describe(b.op("Gather", self.sequences[value], step), value.dtype, value.shape))
            elif self.plan.is_counted and (counter := self.plan.counter_at(value)) is not None:
                b.bind(value, b.cast(tensor(b, self._counter_after(b, counter, step)), "int32"))

    def needs_history(self, item: Value) -> bool:
        return any(write.inputs[-1] is item and not self._keeps_last(write) for write in self.plan.writes.values())

    def _keeps_last(self, write: Node) -> bool:
        return not appends(write) and self.plan.is_fixed(write.inputs[1])

    def results(self, outcome: Outcome) -> list[Lowered]:
        b, plan, results = self.b, self.plan, list(self.operands)
        for index in plan.counters:
            if plan.is_counted and plan.node.outputs[index].uses:
                results[index] = b.cast(tensor(b, self._counter_after(b, index, outcome.count)), "int32")
        for index in plan.invariants:
            if plan.node.outputs[index].uses:
                results[index] = b.value(plan.node.inputs[index])
        for index, value in zip(plan.carried, outcome.carried, strict=True):
            results[index] = value
        if plan.writes:
            # With no iteration, nothing shows the shape of what would have been written.
            require_ascending(b, 1, outcome.count)
        for index, write in plan.writes.items():
            with blaming(write):
                results[index] = self._written(write, results[index], outcome)
        return results

    def _written(self, write: Node, items: TensorList, outcome: Outcome) -> TensorList:
        b, item, count = self.b, write.inputs[-1], outcome.count
        element = element_after_write(write, dims(item))
        if self._keeps_last(write):
            if item in outcome.last:
                slot = b.op("Unsqueeze", outcome.last[item], b.int64s([0]))
            else:
                slot = b.op("Gather", outcome.histories[item], scalars.as_vector(b, compute(b, "Sub", count, 1)))
            return set_item(b, items, element, count_of(b, write.inputs[1]), as_slots(b, slot, item.shape, element))

        rows = as_slots(b, outcome.histories[item], item.shape, element)
        counter = None if appends(write) else self.plan.counter_at(write.inputs[1])
        first = items.length if counter is None else self._starts[counter]
        if counter is not None and self._covers(counter, count, items):
            return TensorList(items.length, rows)
        if counter is not None and self.plan.counters[counter] < 0:
            require_ascending(b, count, compute(b, "Add", first, 1), items.length)
            sources = b.op("Sub", tensor(b, first), positions(b, items.length))
            return take_rows(b, items, element, rows, count, sources)
        end = compute(b, "Add", first, count)
        if grows(write) and is_same(first, 0) and is_same(items.length, 0):
            return TensorList(count, _first_rows(b, rows, count))
        if grows(write):
            items = resized(b, items, compute(b, "Max", items.length, end))
        require_ascending(b, 0, first)
        require_ascending(b, end, items.length)
        return take_rows(
            b, items, element, rows, count, tensor(b, compute(b, "Sub", positions(b, items.length), first))
        )


def _first_rows(b: Builder, rows: OnnxValue, count: Count) -> OnnxValue:
    return b.op("Slice", rows, b.int64s([0]), scalars.as_vector(b, count), b.int64s([0]))
