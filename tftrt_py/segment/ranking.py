"""A sequence of ids that can be rearranged, in which comparing two positions takes constant time."""

from collections.abc import Sequence
from itertools import pairwise

_SPACING = 1 << 32


class Ranking:
    """A linked list with increasing, widely spaced `ranks` (Dietz and Sleator's order maintenance)."""

    def __init__(self, order: Sequence[int]) -> None:
        head, self._tail = len(order), len(order) + 1
        self.ranks = [0] * (len(order) + 2)
        self._next = self.ranks.copy()
        self._previous = self.ranks.copy()
        for index, (left, right) in enumerate(pairwise([head, *order, self._tail]), start=1):
            self._next[left], self._previous[right] = right, left
            self.ranks[right] = index * _SPACING

    def move_after(self, anchor: int, nodes: Sequence[int]) -> None:
        """Puts `nodes`, in their present order, right after `anchor`."""
        self._unlink(nodes)
        self._insert(anchor, nodes)

    def move_before(self, anchor: int, nodes: Sequence[int]) -> None:
        """Puts `nodes`, in their present order, right before `anchor`."""
        self._unlink(nodes)
        self._insert(self._previous[anchor], nodes)

    def replace(self, old: int, new: int) -> None:
        """Gives `new` the place of `old`, which leaves the sequence."""
        self._unlink((new,))
        left, right = self._previous[old], self._next[old]
        self._previous[new], self._next[new] = left, right
        self._next[left] = self._previous[right] = new
        self.ranks[new] = self.ranks[old]

    def _unlink(self, nodes: Sequence[int]) -> None:
        for node in nodes:
            left, right = self._previous[node], self._next[node]
            self._next[left], self._previous[right] = right, left

    def _insert(self, anchor: int, nodes: Sequence[int]) -> None:
        if not nodes:
            return
        ranks, end = self.ranks, self._next[anchor]
        run = sorted(nodes, key=ranks.__getitem__)
        for left, right in pairwise([anchor, *run, end]):
            self._next[left], self._previous[right] = right, left
        # Respacing a run only once it has quadratic room keeps the amortized cost logarithmic.
        while end != self._tail and ranks[end] - ranks[anchor] <= (len(run) + 1) ** 2:
            run.append(end)
            end = self._next[end]
        step = _SPACING if end == self._tail else (ranks[end] - ranks[anchor]) // (len(run) + 1)
        for index, node in enumerate(run, start=1):
            ranks[node] = ranks[anchor] + index * step
