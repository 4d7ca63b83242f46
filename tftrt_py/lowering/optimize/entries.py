"""Follows sizes through shape arithmetic, and settles the comparisons that it can."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from tftrt_py.lowering.optimize import nodes
from tftrt_py.lowering.optimize.facts import Entries, Facts
from tftrt_py.lowering.optimize.nodes import operands
from tftrt_py.lowering.optimize.sizes import Symbolic, product, quotient
from tftrt_py.precision.edit import attr

# A number, a Symbolic, or None if it is not known.
Entry = Any

_LARGEST = 2**31 - 1


def output_entries(facts: Facts, node: ir.Node) -> Entries | None:
    """The entries of a node's output, which is a short integer or bool tensor."""
    op = node.op_type
    if op == "Shape":
        shape = facts.shape(operands(node)[0])
        return shape and shape[attr(node, "start") : attr(node, "end")]
    given: list[Any] = [facts.entries(value) for value in node.inputs if value is not None]
    if not given or None in given:
        return None
    if op in nodes.VIEWS or op == "Identity":
        return given[0]
    if op == "Concat":
        return sum(given, ())
    if op == "Gather":
        x, indices = given
        return tuple(x[i] if isinstance(i, int) and -len(x) <= i < len(x) else None for i in indices)
    if op == "Slice":
        x, (start,), (end,), *rest = given
        is_plain = isinstance(start, int) and isinstance(end, int) and rest[1:] in ([], [(1,)])
        return x[start:end] if is_plain else None
    if op in ("ReduceSum", "ReduceProd") and not attr(node, "noop_with_empty_axes"):
        function, start = (_add, 0) if op == "ReduceSum" else (_multiply, 1)
        return (_fitting(functools.reduce(function, given[0], start)),)
    if op == "Cast":
        if attr(node, "to") != ir.DataType.BOOL:
            return tuple(map(_fitting, given[0]))
        return tuple(n != 0 if isinstance(n, int) else None for n in given[0])
    if op in _FUNCTIONS and len(given) == _FUNCTIONS[op].__code__.co_argcount and all(given):
        length = max(map(len, given))
        return tuple(_fitting(_FUNCTIONS[op](*(x[i % len(x)] for x in given))) for i in range(length))
    return None


def _fitting(n: Entry) -> Entry:
    """Numbers that could wrap are left to the engine."""
    return None if isinstance(n, int) and abs(n) > _LARGEST else n


def _are_numbers(a: Entry, b: Entry) -> bool:
    return isinstance(a, int) and isinstance(b, int)


def _is_size(n: Entry) -> bool:
    return isinstance(n, Symbolic) or (n is not None and n >= 0)


def _add(a: Entry, b: Entry) -> Entry:
    return a + b if _are_numbers(a, b) else a if b == 0 else b if a == 0 else None


def _subtract(a: Entry, b: Entry) -> Entry:
    return a - b if _are_numbers(a, b) else a if b == 0 else 0 if a is not None and a == b else None


def _multiply(a: Entry, b: Entry) -> Entry:
    return product([a, b]) if _are_numbers(a, b) or (_is_size(a) and _is_size(b)) else None


def _divide(a: Entry, b: Entry) -> Entry:
    if not (_is_size(a) and isinstance(b, int) and b > 0):
        return None
    return a // b if isinstance(a, int) else quotient(a, b)


def _at_most(a: Entry, b: Entry) -> bool | None:
    if _are_numbers(a, b):
        return a <= b
    if isinstance(b, Symbolic) and (a == b or (isinstance(a, int) and a <= 0)):
        return True
    return False if isinstance(a, Symbolic) and isinstance(b, int) and b < 0 else None


def _negated(a: Entry) -> bool | None:
    return None if a is None else not a


def _choose(condition: Entry, a: Entry, b: Entry) -> Entry:
    return a if condition or a == b else None if condition is None else b


def _connective(decisive: bool) -> Callable[[Entry, Entry], Entry]:
    function = operator.or_ if decisive else operator.and_
    return lambda a, b: decisive if decisive in (a, b) else None if None in (a, b) else function(a, b)


_both = _connective(False)
_FUNCTIONS: dict[str, Any] = {
    "Add": _add,
    "And": _both,
    "Div": _divide,
    "Equal": lambda a, b: _both(_at_most(a, b), _at_most(b, a)),
    "Greater": lambda a, b: _negated(_at_most(a, b)),
    "GreaterOrEqual": lambda a, b: _at_most(b, a),
    "Less": lambda a, b: _negated(_at_most(b, a)),
    "LessOrEqual": _at_most,
    "Max": lambda a, b: a if _at_most(b, a) else b if _at_most(a, b) else None,
    "Min": lambda a, b: a if _at_most(a, b) else b if _at_most(b, a) else None,
    "Mul": _multiply,
    "Not": _negated,
    "Or": _connective(True),
    "Sub": _subtract,
    "Where": _choose,
}
