"""Runs the steps of a standard LSTM or GRU loop as one ONNX op, which is much faster than a Loop."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tftrt_py.graph.ir import Value
from tftrt_py.lowering.builder import Builder, OnnxValue, describe
from tftrt_py.lowering.registry import dims
from tftrt_py.lowering.rules.arithmetic import apply, unsqueeze
from tftrt_py.lowering.rules.cell_patterns import Cell, Linear, Term, find_cell, selection
from tftrt_py.lowering.rules.loop_steps import Outcome, Steps
from tftrt_py.lowering.rules.slice import Cut, sliced
from tftrt_py.lowering.rules.unary import is_finite
from tftrt_py.lowering.scalars import compute, require_ascending, tensor


def fused_steps(steps: Steps) -> Outcome | None:
    """None, with nothing emitted, unless the op gives all that the loop would."""
    b, plan, count = steps.b, steps.plan, steps.limit
    if not plan.is_counted or count is None or any(node.has_side_effects for node in plan.body):
        return None
    cell = find_cell(plan)
    if cell is None or (x := _input_sequence(steps, cell)) is None:
        return None
    cell_state = cell.states[1:]
    results = {index: plan.body.outputs[index] for index in plan.carried if index not in cell_state}
    wanted = dict.fromkeys([*results.values(), *(write.inputs[-1] for write in plan.writes.values())])
    if not all(_follows_from_state(steps, cell, value) for value in wanted):
        return None
    if cell.mask is not None and any(plan.node.outputs[index].uses for index in cell_state):
        return None  # The op runs on past each row's last real step, and keeps only the final cell state.
    # Read here, since TensorRT would store a second copy of a constant that the engine checks.
    if not all(np.isfinite(w.constant).all() for w in cell.weights if w.constant is not None):
        return None

    require_ascending(b, 1, count)
    if cell.mask is None:
        states, *finals = _run(steps, cell, x)
        histories, last = dict.fromkeys(wanted, states), dict.fromkeys(wanted, finals[0])
    else:
        packing = _Packing(b, steps.sequences[cell.mask])
        states, *finals = _run(steps, cell, packing.pack(x))
        states = packing.unpack(states)
        histories = {value: _masked_history(steps, packing, states, value) for value in wanted}
        end = tensor(b, compute(b, "Max", compute(b, "Sub", count, 1), 0))
        last = {value: b.op("Gather", history, end) for value, history in histories.items()}
    carried = [last[results[index]] if index in results else finals[1] for index in plan.carried]
    return Outcome(count, last, carried, histories)


def _input_sequence(steps: Steps, cell: Cell) -> OnnxValue | None:
    source, *others = {gate.from_input.product.source for gate in cell.gates}
    rows = dims(cell.new_state)[0]
    if cell.mask is not None and (cell.mask not in steps.sequences or cell.mask.shape != (rows, 1)):
        return None
    return None if others or source is None else steps.sequences.get(source)


def _follows_from_state(steps: Steps, cell: Cell, value: Value) -> bool:
    mask, new, old = selection(value)
    if mask is not cell.mask or new is not cell.new_state or value.shape != new.shape:
        return False
    return old is None or _is_zero(old, new) or steps.plan.is_fixed(old) or _holder(steps, value) is not None


def _is_zero(value: Value, like: Value) -> bool:
    return value.producer.op == "ZerosLike" and value.producer.inputs[0] is like


def _holder(steps: Steps, value: Value) -> int | None:
    """The variable whose value this tensor repeats at a masked step, if that is its own last value."""
    body, found = steps.plan.body, selection(value)
    return next(
        (i for i in steps.plan.carried if body.inputs[i] is found[2] and selection(body.outputs[i]) == found),
        None,
    )


def _masked_history(steps: Steps, packing: _Packing, states: OnnxValue, value: Value) -> OnnxValue:
    b, (_, new, old) = steps.b, selection(value)
    assert old is not None
    if (holder := _holder(steps, value)) is not None:
        return b.op("Where", packing.has_started, states, b.value(steps.plan.node.inputs[holder]))
    return apply(b, "Where", packing.mask, states, 0.0 if _is_zero(old, new) else b.value(old))


def _run(steps: Steps, cell: Cell, x: OnnxValue) -> list[OnnxValue]:
    """The hidden state after each step, and then the final states."""
    b, units = steps.b, dims(cell.new_state)[1] or 0

    def columns(term: Term) -> OnnxValue:
        assert term.weights is not None
        return sliced(b, b.value(term.weights), [Cut(len(dims(term.weights)) - 1, term.column, term.column + units)])

    def matrix(parts: Sequence[Linear]) -> OnnxValue:
        joined = b.op("Concat", *(columns(part.product) for part in parts), axis=1)
        return unsqueeze(b, b.op("Transpose", joined, perm=[1, 0]), [0])

    def bias(part: Linear) -> OnnxValue:
        terms = [columns(term) for term in part.biases] or [b.constant([0] * units, "float32")]
        return functools.reduce(functools.partial(b.op, "Add"), terms)

    from_input, from_state = zip(*cell.gates, strict=True)
    biases = unsqueeze(b, b.op("Concat", *map(bias, from_input + from_state), axis=0), [0])
    starts = [unsqueeze(b, b.value(steps.plan.node.inputs[index]), [0]) for index in cell.states]
    # ONNX Runtime's gates turn a NaN into a number. A sum is finite only if each of its terms is.
    operands = (x, *starts, *b.values(w for w in cell.weights if not w.is_constant))
    sums = (b.op("ReduceSum", operand, keepdims=0) for operand in operands)
    b.require(describe(is_finite(b, functools.reduce(functools.partial(b.op, "Add"), sums)), "bool", ()))
    states, *finals = b.ops(
        cell.op,
        *(x, matrix(from_input), matrix(from_state), biases, None, *starts),
        outputs=1 + len(starts),
        hidden_size=units,
        linear_before_reset=1 if cell.reset_after else None,
    )
    return [b.op("Squeeze", states, b.int64s([1])), *(b.op("Squeeze", y, b.int64s([0])) for y in finals)]


class _Packing:
    """A masked step leaves the state alone, so each row's real steps can be run back to back, and first."""

    def __init__(self, b: Builder, mask: OnnxValue) -> None:
        self.b, self.mask = b, mask  # Steps, rows, 1.
        real, first_axis = b.cast(mask, "int32"), b.constant(0, "int64")
        done = b.op("CumSum", real, first_axis)
        self.has_started = self._op("Greater", done, 0)
        latest = self._op("Sub", done, 1)
        skipped = b.op("CumSum", self._op("Sub", 1, real), first_axis, exclusive=1)
        after_real = b.op("Add", b.op("ReduceSum", real, b.int64s([0])), skipped)
        rows = b.op("Squeeze", b.op("Shape", mask, start=1, end=2), b.int64s([0]))
        row = unsqueeze(b, b.op("Range", tensor(b, 0), rows, tensor(b, 1)), [1])

        def flat_index(step: OnnxValue) -> OnnxValue:
            return b.op("Add", b.op("Mul", b.cast(step, "int64"), rows), row)

        self._targets = self._flat(flat_index(b.op("Where", mask, latest, after_real)))
        self._sources = b.op("Squeeze", flat_index(self._op("Max", latest, 0)), b.int64s([2]))

    def _op(self, op: str, *operands: OnnxValue | int) -> OnnxValue:
        return apply(self.b, op, *operands, dtype="int32")

    def _flat(self, x: OnnxValue) -> OnnxValue:
        return self.b.op("Flatten", x, axis=2)

    def pack(self, x: OnnxValue) -> OnnxValue:
        b, flat = self.b, self._flat(x)
        b.require(b.op("Equal", b.op("Shape", x, end=2), b.op("Shape", self.mask, end=2)))
        return b.op("Reshape", b.op("ScatterND", flat, self._targets, flat), b.op("Shape", x))

    def unpack(self, states: OnnxValue) -> OnnxValue:
        """At each step, the state after the latest real one."""
        return self.b.op("Gather", self._flat(states), self._sources)
