"""What an engine asks of a backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

# (output index, shape) -> the caller's own C-order buffer. Called at most once for each output of a call.
Allocate: TypeAlias = Callable[[int, tuple[int, ...]], np.ndarray]

_MEMO_SIZE = 1024
_Value = TypeVar("_Value")


class Runner(Protocol):
    def run(self, inputs: Sequence[np.ndarray], allocate: Allocate | None = None) -> list[np.ndarray]:
        """The outputs in order, and then the validity flag if the model has one."""


def remember(memo: dict[tuple, _Value], shapes: tuple, value: _Value) -> None:
    """Bounds the memo, so that ever-changing shapes cost no memory."""
    if len(memo) >= _MEMO_SIZE:
        memo.clear()
    memo[shapes] = value
