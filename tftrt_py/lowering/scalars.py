"""Lengths of lists and counts of steps, as int64 scalars that are worked out now where they can be.

A requirement here never refuses, even if it is known to fail: whether a length is known depends on the
nodes around, and a node that converts alone must convert among them too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Value
from tftrt_py.lowering.builder import Builder, OnnxValue, describe
from tftrt_py.lowering.registry import dims

Count = int | OnnxValue

_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Min": np.minimum,
    "Max": np.maximum,
}


def count_of(b: Builder, value: Value) -> Count:
    if value.shape != ():
        raise Unsupported("an index or a length is not a scalar")
    return b.indices(value) if value.constant is None else int(value.constant)


def size_at(b: Builder, value: Value, axis: int) -> Count:
    size = dims(value)[axis]
    return b.op("Squeeze", b.dim(value, axis), b.int64s([0])) if size is None else size


def tensor(b: Builder, count: Count) -> OnnxValue:
    return b.constant(count, "int64") if isinstance(count, int) else count


def as_vector(b: Builder, count: Count) -> OnnxValue:
    return b.int64s([count]) if isinstance(count, int) else b.op("Unsqueeze", count, b.int64s([0]))


def positions(b: Builder, count: Count) -> OnnxValue:
    return b.op("Range", tensor(b, 0), tensor(b, count), tensor(b, 1))


def is_same(x: Count, y: Count) -> bool:
    """Whether they are surely equal."""
    return _before_cast(x) == _before_cast(y)


def _before_cast(count: Count) -> Count | None:
    producer = None if isinstance(count, int) else count.producer()
    return producer.inputs[0] if producer is not None and producer.op_type == "Cast" else count


def compute(b: Builder, op: str, *counts: Count) -> Count:
    """Add, Sub, Min or Max."""

    def step(x: Count, y: Count) -> Count:
        if isinstance(x, int) and isinstance(y, int):
            return int(_ARITHMETIC[op](x, y))
        if is_same(y, 0 if op in ("Add", "Sub") else x):
            return x
        return y if op == "Add" and is_same(x, 0) else b.op(op, tensor(b, x), tensor(b, y))

    return functools.reduce(step, counts)


def require_ascending(b: Builder, *counts: Count) -> None:
    """Requires that none is less than the one before it."""
    for x, y in itertools.pairwise(counts):
        if not is_same(x, y) and not (isinstance(x, int) and isinstance(y, int) and x < y):
            _require(b, "LessOrEqual", x, y)


def require_equal(b: Builder, x: Count, y: Count) -> None:
    if not is_same(x, y):
        _require(b, "Equal", x, y)


def _require(b: Builder, op: str, x: Count, y: Count) -> None:
    b.require(describe(b.op(op, tensor(b, x), tensor(b, y)), "bool", ()))
