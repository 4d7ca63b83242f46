"""Symbolic sizes: a number times some unknowns. Sizes that compare equal are equal on every call."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

# The size that some numbered dimensions broadcast to. Most often there is only one.
Unknown = frozenset[int]

_MAX_UNKNOWNS = 16
_numbers = itertools.count()


@dataclass(frozen=True)
class Symbolic:
    """Never negative."""

    factor: int
    unknowns: tuple[Unknown, ...]


Size = int | Symbolic
Sizes = tuple[Size, ...]


def fresh() -> Symbolic:
    return Symbolic(1, (frozenset([next(_numbers)]),))


def _parts(size: Size) -> tuple[int, tuple[Unknown, ...]]:
    return (size.factor, size.unknowns) if isinstance(size, Symbolic) else (size, ())


def _size(factor: int, unknowns: Iterable[Unknown]) -> Size:
    ordered = tuple(sorted(unknowns, key=sorted))
    if not factor or not ordered:
        return factor
    return Symbolic(factor, ordered) if len(ordered) <= _MAX_UNKNOWNS else fresh()


def product(sizes: Iterable[Size]) -> Size:
    factor, unknowns = 1, []
    for size in sizes:
        number, symbols = _parts(size)
        factor *= number
        unknowns += [*symbols]
    return _size(factor, unknowns)


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless it is sure to divide evenly."""
    (top, above), (bottom, below) = _parts(dividend), _parts(divisor)
    if bottom <= 0 or top % bottom or Counter(below) - Counter(above):
        return None
    return _size(top // bottom, (Counter(above) - Counter(below)).elements())


def broadcast(one: Size, other: Size) -> Size:
    if one == other or other == 1:
        return one
    if one == 1 or isinstance(other, int):
        return other
    if isinstance(one, int):
        return one
    if one.factor == other.factor == len(one.unknowns) == len(other.unknowns) == 1:
        joined = one.unknowns[0] | other.unknowns[0]
        if len(joined) <= _MAX_UNKNOWNS:
            return Symbolic(1, (joined,))
    return fresh()


def broadcast_shapes(shapes: Iterable[Sizes]) -> Sizes:
    result: Sizes = ()
    for shape in shapes:
        if shape != result:
            pairs = itertools.zip_longest(result[::-1], shape[::-1], fillvalue=1)
            result = tuple(itertools.starmap(broadcast, pairs))[::-1]
    return result


def with_rank(shape: Sizes, rank: int) -> Sizes:
    """The shape as broadcasting sees it."""
    return (1,) * (rank - len(shape)) + shape
