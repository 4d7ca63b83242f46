"""Proves from a loop's body that it computes a standard LSTM or GRU step, and finds the weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tftrt_py.graph.bodies import behind_identities
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.rules.loop_plan import ADDS, LoopPlan

_MAX_SUM_NODES = 32
_SELECTS = ("Select", "SelectV2")


class Term(NamedTuple):
    """One part of a gate's sum: `source` times some columns of `weights`. Either may be absent."""

    source: Value | None
    weights: Value | None
    column: int


class Linear(NamedTuple):
    product: Term
    biases: list[Term]


class Gate(NamedTuple):
    from_input: Linear
    from_state: Linear


@dataclass(frozen=True)
class Cell:
    op: str
    gates: list[Gate]  # In ONNX's order.
    new_state: Value
    # Positions among the loop's variables: the hidden state, and then an LSTM's cell state.
    states: list[int]
    mask: Value | None
    reset_after: bool = False

    @property
    def weights(self) -> list[Value]:
        terms = (term for gate in self.gates for part in gate for term in (part.product, *part.biases))
        return list(dict.fromkeys(term.weights for term in terms if term.weights is not None))


def selection(value: Value) -> tuple[Value | None, Value, Value | None]:
    """Reads `where(mask, new, old)`, with one mask entry for each row. Any other tensor is just `new`."""
    value = behind_identities(value)
    if value.producer.op not in _SELECTS:
        return None, value, None
    mask, new, old = value.producer.inputs
    if mask.producer.op == "Tile" and (multiples := mask.producer.inputs[1].constant) is not None:
        mask = mask.producer.inputs[0] if multiples.tolist()[:1] == [1] else mask
    return mask, new, old


def find_cell(plan: LoopPlan) -> Cell | None:
    for index in plan.carried:
        h = plan.body.inputs[index]
        mask, new, old = selection(plan.body.outputs[index])
        if h.dtype == "float32" and _width(h) and len(h.shape or ()) == 2 and (mask is None or old is h):
            matcher = _Matcher(plan, index, mask, new)
            if cell := next(matcher.lstm(), None) or next(matcher.gru(), None):
                return cell
    return None


def _width(value: Value) -> int | None:
    return value.shape[-1] if value.shape else None


def _operands(value: Value, *ops: str) -> list[list[Value]]:
    """The inputs of its producer in each order, if that is one of these ops."""
    inputs = value.producer.inputs
    return [inputs, inputs[::-1]][: len(inputs)] if value.producer.op in ops else []


def _cofactors(product: Value, factor: Value) -> list[Value]:
    return [other for first, other in _operands(product, "Mul") if first is factor]


def _first_column(value: Value) -> tuple[Value, int] | None:
    """If it is a range of another matrix's columns: that matrix, and where the range starts."""
    node = value.producer
    if node.op in ("Split", "SplitV"):
        whole, axis = (node.inputs[1], node.inputs[0]) if node.op == "Split" else node.inputs[::2]
        widths = [_width(output) for output in node.outputs[: value.index]]
        if axis.constant is not None and axis.constant.item() in (1, -1) and None not in widths:
            return whole, sum(width or 0 for width in widths)
    if node.op == "StridedSlice" and _slices_columns(node) and (begin := node.inputs[1].constant) is not None:
        start = None if node.attr("begin_mask") & 2 else int(begin[1])
        return node.inputs[0], slice(start, None).indices(_width(node.inputs[0]) or 0)[0]
    return None


def _slices_columns(node: Node) -> bool:
    strides = node.inputs[3].constant
    keeps_rows = node.attr("begin_mask") & node.attr("end_mask") & 1
    is_plain = not any(node.attr(f"{name}_mask") for name in ("ellipsis", "new_axis", "shrink_axis"))
    return bool(keeps_rows and is_plain and strides is not None and strides.tolist() == [1, 1])


class _Matcher:
    def __init__(self, plan: LoopPlan, index: int, mask: Value | None, new: Value) -> None:
        self.plan, self.index, self.mask, self.new = plan, index, mask, new
        self.h = plan.body.inputs[index]

    def lstm(self) -> Iterator[Cell]:
        """h = o * tanh(c), with c = f * c + i * g."""
        for index in self.plan.carried:
            c = self.plan.body.inputs[index]
            mask, new_c, old = selection(self.plan.body.outputs[index])
            if mask is not self.mask or (mask is not None and old is not c) or c.shape != self.h.shape:
                continue
            outputs = [o for o, squashed in _operands(self.new, "Mul") if _operands(squashed, "Tanh") == [[new_c]]]
            for kept, added in _operands(new_c, *ADDS):
                for i, g in _operands(added, "Mul"):
                    gates = [self._gate(x, "Sigmoid") for x in (i, *outputs[:1], *_cofactors(kept, c)[:1])]
                    found = [gate for gate in (*gates, self._gate(g, "Tanh")) if gate is not None]
                    if len(found) == 4:
                        yield Cell("LSTM", found, self.new, [self.index, index], self.mask)

    def gru(self) -> Iterator[Cell]:
        """h = z * h + (1 - z) * candidate."""
        for kept, added in _operands(self.new, *ADDS):
            for z in _cofactors(kept, self.h):
                for rest, candidate in _operands(added, "Mul"):
                    one, *subtracted = rest.producer.inputs if rest.producer.op == "Sub" else [rest]
                    is_complement = subtracted == [z] and one.shape == () and one.constant == 1
                    if is_complement and (update := self._gate(z, "Sigmoid")):
                        yield from self._gru_with(update, candidate)

    def _gru_with(self, update: Gate, candidate: Value) -> Iterator[Cell]:
        """The reset gate scales the state, either before its product with the weights or after."""
        terms = self._activated_terms(candidate, "Tanh")
        for position, term in enumerate(terms):
            from_input = _linear(terms[:position] + terms[position + 1 :])
            for r, scaled in _operands(term.source, "Mul") if term.source else ():
                if term.weights is None:
                    from_state = _linear(self._terms(scaled))
                else:
                    from_state = Linear(term._replace(source=scaled), [])
                reset = self._gate(r, "Sigmoid")
                if reset and from_input and from_state and from_state.product.source is self.h:
                    gates = [update, reset, Gate(from_input, from_state)]
                    yield Cell("GRU", gates, self.new, [self.index], self.mask, term.weights is None)

    def _gate(self, value: Value, activation: str) -> Gate | None:
        terms = self._activated_terms(value, activation)
        from_input = _linear([term for term in terms if term.source is not self.h])
        from_state = _linear([term for term in terms if term.source is self.h])
        return Gate(from_input, from_state) if from_input and from_state else None

    def _activated_terms(self, value: Value, activation: str) -> list[Term]:
        return self._terms(value.producer.inputs[0]) if value.producer.op == activation else []

    def _terms(self, total: Value) -> list[Term]:
        """Takes a sum apart. It gives nothing if an operand is broadcast across the units."""
        terms: list[Term] = []
        pending = [(total, 0)]
        for _ in range(_MAX_SUM_NODES if total.shape == self.h.shape else 0):
            if not pending:
                return terms
            value, column = pending.pop()
            node, shape = value.producer, value.shape or ()
            if self.plan.is_fixed(value) and len(shape) == 1:
                terms.append(Term(None, value, column))
            elif len(shape) != 2 or shape[1] is None or shape[0] != (self.h.shape or ())[0]:
                break
            elif node.op in (*ADDS, "BiasAdd") and all(_width(x) == shape[1] for x in node.inputs):
                pending += [(x, column) for x in node.inputs]
            elif part := _first_column(value):
                pending.append((part[0], column + part[1]))
            elif node.op == "MatMul" and self._is_plain_product(node):
                terms.append(Term(node.inputs[0], node.inputs[1], column))
            elif shape == self.h.shape:
                terms.append(Term(value, None, column))
            else:
                break
        return []

    def _is_plain_product(self, node: Node) -> bool:
        weights = node.inputs[1]
        is_transposed = node.attr("transpose_a") or node.attr("transpose_b")
        return self.plan.is_fixed(weights) and not is_transposed and None not in (weights.shape or (None,))


def _linear(terms: list[Term]) -> Linear | None:
    products = [term for term in terms if term.source is not None]
    if len(products) != 1 or products[0].weights is None:
        return None
    return Linear(products[0], [term for term in terms if term.source is None])
