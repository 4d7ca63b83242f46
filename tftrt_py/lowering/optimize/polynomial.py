"""Reads a few nodes of arithmetic as a polynomial, so that one pattern covers every way to write it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator

import onnx_ir as ir

from tftrt_py.lowering.optimize.editor import Editor
from tftrt_py.lowering.optimize.nodes import operands

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Reciprocal", "Pow")

_MAX_DEPTH = 6
_MAX_TERMS = 8

# Pairs of a value and its power.
Term = frozenset[tuple[ir.Value, int]]
Polynomial = dict[Term, float]


def term(*values: ir.Value) -> Term:
    return frozenset(Counter(values).items())


def nearby(g: Editor, value: ir.Value) -> Iterator[ir.Value]:
    """The value and those from which a little arithmetic leads to it, nearest first."""
    level = [value]
    for _ in range(_MAX_DEPTH):
        yield from level
        producers = [node for x in level if (node := g.made_by(x, *ARITHMETIC))]
        level = list(dict.fromkeys(x for node in producers for x in operands(node) if not g.is_fixed(x)))
        del level[_MAX_TERMS:]


def sources(g: Editor, node: ir.Node, *ops: str) -> list[ir.Node]:
    """The nodes of these ops from which a little float32 arithmetic leads to this one."""
    values = nearby(g, node.outputs[0]) if node.outputs[0].dtype == ir.DataType.FLOAT else ()
    return list(dict.fromkeys(source for value in values if (source := g.made_by(value, *ops))))


def is_weight(g: Editor, key: Term) -> bool:
    """Whether the term is one weight, or just a number."""
    return len(key) <= 1 and all(power == 1 and g.is_fixed(value) for value, power in key)


def weighted(g: Editor, key: Term, factor: float) -> ir.Value:
    """The value of a term for which `is_weight` holds."""
    number = g.constant(factor, ir.DataType.FLOAT)
    for value, _ in key:
        return value if factor == 1 else g.op("Mul", value, number)
    return number


def expand(g: Editor, value: ir.Value, unknowns: Collection[ir.Value], depth: int = _MAX_DEPTH) -> Polynomial | None:
    """The value in terms of the unknowns and of weights, or None if it depends on anything else."""
    if (number := g.number(value)) is not None:
        return {term(): float(number)} if number else {}
    if value in unknowns or g.is_fixed(value):
        return {term(value): 1.0}
    node = g.made_by(value, *ARITHMETIC)
    if node is None or not depth:
        return None
    parts = []
    for x in operands(node):
        if (part := expand(g, x, unknowns, depth - 1)) is None:
            return None
        parts.append(part)
    result = _apply(node.op_type, parts[0], parts[-1])
    return result if result is not None and len(result) <= _MAX_TERMS else None


def is_close(found: Polynomial | None, wanted: Polynomial) -> bool:
    """Whether the coefficients agree as closely as float32 constants that are written by hand."""
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[key], wanted[key], rel_tol=2e-6) for key in wanted)


def _apply(op: str, a: Polynomial, b: Polynomial) -> Polynomial | None:
    if op == "Neg":
        return _apply("Sub", {}, a)
    if op == "Reciprocal":
        return _apply("Div", {term(): 1.0}, a)
    if op == "Div":
        if len(b) != 1:
            return None
        [(divisor, factor)] = b.items()
        return _times(a, {frozenset((x, -power) for x, power in divisor): 1 / factor})
    if op == "Pow":
        if b not in ({term(): 2.0}, {term(): 3.0}):
            return None
        return _times(a, a if b[term()] == 2 else _times(a, a))
    if op == "Mul":
        return _times(a, b)
    sign = 1 if op == "Add" else -1
    return {key: total for key in {**a, **b} if (total := a.get(key, 0) + sign * b.get(key, 0))}


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for one, p in a.items():
        for other, q in b.items():
            powers = Counter(dict(one))
            powers.update(dict(other))
            key = frozenset(powers.items())
            result[key] = result.get(key, 0) + p * q
    return {key: factor for key, factor in result.items() if factor}
