"""Finds few layers to raise, given only a way to measure the error of a set of low ones."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

# A half with more than this share of its group's error hides what the other half has.
_DOMINANT = 0.8


def rank(
    layers: Sequence[T],
    squared_error: Callable[[Sequence[T]], float],
    allowed: float,
    trials: int,
    worth: Callable[[T], float] = lambda layer: 1,
) -> list[T]:
    """The most harmful for their worth first.

    Squared errors about add up, so the worst group is halved again and again. That stops when all that is left
    in groups is allowed, or after about `trials` measurements.
    """
    groups = [(squared_error(layers), layers)]
    while trials > 0:
        unsplit = [group for group in groups if len(group[1]) > 1]
        if sum(error for error, _ in unsplit) <= allowed:
            break
        total, members = worst = max(unsplit, key=lambda group: group[0])
        groups.remove(worst)
        left, right = members[: len(members) // 2], members[len(members) // 2 :]
        measured = squared_error(left)
        can_subtract = math.isfinite(total) and measured <= _DOMINANT * total
        groups += [(measured, left), (total - measured if can_subtract else squared_error(right), right)]
        trials -= 1 if can_subtract else 2
    groups.sort(key=lambda group: -group[0] / sum(map(worth, group[1])))
    return [layer for _, members in groups for layer in members]


def fewest_to_raise(ranked: Sequence[T], holds: Callable[[Sequence[T]], bool]) -> int:
    """The length of a short prefix without which `holds` is true of the rest, or else of all of them."""
    return bisect.bisect_left(range(len(ranked)), True, lo=1, key=lambda count: holds(ranked[count:]))
