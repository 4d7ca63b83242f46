"""While. As much as possible is done before and after the ONNX Loop, for all its steps at once."""

from __future__ import annotations

from collections.abc import Iterator

from tftrt_py.errors import Unsupported
from tftrt_py.graph import ops
from tftrt_py.graph.bodies import behind_identities
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, Lowered, OnnxValue, describe
from tftrt_py.lowering.lower import check_tensors
from tftrt_py.lowering.nested import (
    Part,
    checks_so_far,
    finish,
    lower_nodes,
    lower_results,
    needed_nodes,
    truth,
    verdict,
)
from tftrt_py.lowering.registry import dims, lowers
from tftrt_py.lowering.rules.cells import fused_steps
from tftrt_py.lowering.rules.lists import grows
from tftrt_py.lowering.rules.loop_plan import LoopPlan
from tftrt_py.lowering.rules.loop_steps import Outcome, Steps
from tftrt_py.lowering.scalars import as_vector, require_ascending, require_equal, tensor
from tftrt_py.lowering.tensor_list import TensorList, dense_parts, element_of, filled, slot_dtype
from tftrt_py.runtime.output_shapes import is_sized_by


@lowers(*sorted(ops.WHILES), dtypes=None)
def while_(b: Builder, node: Node) -> list[Lowered]:
    """Every node of the body must convert, and the loop's variables must keep their shapes."""
    if not node.bodies:
        raise Unsupported("its functions cannot be inlined")
    plan = LoopPlan(node)
    _check_variables(plan)
    steps = Steps(b, plan)
    return steps.results(fused_steps(steps) or _Loop(steps).emit())


def _check_variables(plan: LoopPlan) -> None:
    for index in plan.carried:
        start, argument = plan.node.inputs[index], plan.body.inputs[index]
        if argument.dtype == "variant":
            element_of(argument)
            inner_nodes = (node for graph in plan.body.walk() for node in graph)
            if any(_resizes(node) and node not in plan.writes.values() for node in inner_nodes):
                raise Unsupported("a TensorList changes its length in the loop")
            continue
        check_tensors([argument])
        update = behind_identities(plan.body.outputs[index]).producer
        if argument.shape != start.shape or (update.op == "ConcatV2" and argument in update.inputs):
            raise Unsupported(f"the loop variable {argument.producer.name} may change its shape")


def _resizes(node: Node) -> bool:
    return node.op in ("TensorListPopBack", "TensorListResize") or grows(node)


class _Loop:
    """Emits one ONNX Loop. Its state is a step number, the carried variables, and flags."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self.plan, self.b = steps, steps.plan, steps.b
        self.arguments = [self.plan.body.inputs[index] for index in self.plan.carried]
        self.results = [self.plan.body.outputs[index] for index in self.plan.carried]
        self.items = list(dict.fromkeys(write.inputs[-1] for write in self.plan.writes.values()))
        self.scanned = [item for item in self.items if steps.needs_history(item) or item not in self.results]
        self.starts = self.b.values(self.plan.node.inputs[index] for index in self.plan.carried)

    def emit(self) -> Outcome:
        b, steps = self.b, self.steps
        steps.project_sequences()
        goes_on = None if self.plan.is_counted else self._condition(b, self.starts)
        self._shape_unwritten_lists(goes_on)
        start = [Part(tensor(b, 0), "int64", ()), *self._parts(b, self.starts)]

        inner = b.subgraph()
        inputs = [inner.input(part.dtype, part.shape) for part in start]
        values, items = self._iteration(inner, inputs[0], self._variables(iter(inputs[1:])))
        state = [Part(inner.op("Add", inputs[0], tensor(b, 1)), "int64", ()), *self._parts(inner, values)]
        again = None if goes_on is None else self._condition(inner, values)
        if again is not None and goes_on is not None:
            inputs.append(inner.input("bool", ()))
            start.append(Part(goes_on, "bool", ()))
            state.append(Part(again, "bool", ()))
        if is_sized_by(inner.nodes, inputs):
            raise Unsupported("a shape in its body depends on the iteration, which TensorRT does not allow")

        if not steps.is_short and (held := checks_so_far(b)) is not None:
            goes_on = held if goes_on is None else b.op("And", goes_on, held)
        if has_checks := bool(inner.checks):
            inputs.append(inner.input("bool", ()))
            inner.require(inputs[-1])
            start.append(Part(b.constant(True, "bool"), "bool", ()))
            state.append(Part(verdict(inner), "bool", ()))
            if not steps.is_short:
                goes_on = goes_on or start[-1].value
                again = state[-1].value if again is None else inner.op("And", again, state[-1].value)

        scans = [Part(x, item.dtype, item.shape) for item, x in zip(self.scanned, items, strict=True)]
        body = finish(
            inner,
            "body",
            [inner.input("int64", ()), inner.input("bool", ()), *inputs],
            [Part(again or b.constant(True, "bool"), "bool", ()), *state, *scans],
        )
        limit = None if steps.limit is None else tensor(b, steps.limit)
        outputs = b.ops("Loop", limit, goes_on, *(p.value for p in start), outputs=len(state) + len(scans), body=body)
        ends = iter([describe(y, part.dtype, part.shape) for y, part in zip(outputs, state, strict=False)])
        count, finals = next(ends), self._variables(ends)
        if not self.plan.is_counted:
            cut_short = next(ends)
            if limit is not None:
                b.require(describe(b.op("Not", cut_short), "bool", ()))
        if has_checks:
            b.require(next(ends))
        histories = dict(zip(self.scanned, outputs[len(state) :], strict=True))
        counted = steps.limit if self.plan.is_counted and steps.limit is not None else count
        return Outcome(counted, dict(zip(self.results, finals, strict=True)), finals, histories)

    def _iteration(self, b: Builder, step: OnnxValue, values: list[Lowered]) -> tuple[list[Lowered], list[OnnxValue]]:
        """The next values of the carried variables, and the items to scan."""
        plan, wanted = self.plan, [*self.results, *self.scanned]
        nodes = needed_nodes(plan.body, wanted, {*plan.fixed, *self.steps.sequences})
        read = dict.fromkeys([*wanted, *(value for node in nodes for value in node.inputs)])
        self.steps.bind_step(b, step, read)
        for argument, value in zip(self.arguments, values, strict=True):
            b.bind(argument, value)
        lower_nodes(b, nodes)
        check_tensors(wanted)
        results = b.values(self.results)
        for before, after in zip(values, results, strict=True):
            if isinstance(before, TensorList):
                require_equal(b, before.length, after.length)
        return results, b.values(self.scanned)

    def _condition(self, b: Builder, values: list[Lowered]) -> OnnxValue:
        condition = self.plan.condition
        arguments = list(self.steps.operands)
        for index, value in zip(self.plan.carried, values, strict=True):
            arguments[index] = value
        return truth(b, condition.outputs[0], lower_results(b, condition, arguments, condition.outputs)[0])

    def _shape_unwritten_lists(self, goes_on: OnnxValue | None) -> None:
        """An unwritten list must start with its later shape, which only a first iteration shows."""
        b = self.b
        unwritten = [
            position
            for position, (argument, start) in enumerate(zip(self.arguments, self.starts, strict=True))
            if isinstance(start, TensorList) and start.data is None and not element_of(argument).unset
            if None in (element_of(argument).shape or ())
        ]
        if not unwritten:
            return
        if goes_on is not None:
            b.require(goes_on)
        elif self.steps.limit is not None:
            require_ascending(b, 1, self.steps.limit)
        trial = b.subgraph()
        values, _ = self._iteration(trial, tensor(b, 0), self.starts)
        b.nodes += trial.nodes
        for position in unwritten:
            element, length = element_of(self.arguments[position]), self.starts[position].length
            shape = b.op("Shape", dense_parts(b, values[position], element)[0])
            unmarked = filled(b, [as_vector(b, length)], 0, "int32")
            self.starts[position] = TensorList(length, filled(b, [shape], 0, slot_dtype(element)), unmarked)

    def _parts(self, b: Builder, values: list[Lowered]) -> Iterator[Part]:
        for argument, value in zip(self.arguments, values, strict=True):
            if argument.dtype != "variant":
                yield Part(value, argument.dtype, dims(argument))
            elif not (element := element_of(argument)).unset:
                data, written = dense_parts(b, value, element)
                yield Part(data, slot_dtype(element), (None, *(element.shape or ())))
                yield Part(written, "int32", (None,))

    def _variables(self, parts: Iterator[OnnxValue]) -> list[Lowered]:
        """Undoes `_parts`."""

        def variable(argument: Value, start: Lowered) -> Lowered:
            if argument.dtype != "variant":
                return next(parts)
            return start if element_of(argument).unset else TensorList(start.length, next(parts), next(parts))

        return list(map(variable, self.arguments, self.starts))
