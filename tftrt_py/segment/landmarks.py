"""Constant-time proofs that one node reaches another."""

from collections.abc import Collection, Iterable, Sequence

Adjacency = Sequence[Collection[int]]


class Landmarks:
    """Labels that can prove a path, though never its absence. Merges add paths, so a proof stays true."""

    def __init__(self, count: int) -> None:
        self.spine: list[int] = []
        """The path that touches the most edges."""
        self.joins = [count] * count
        """The first step of the spine that each node reaches."""
        self.leaves = [count] * count
        """Minus the last step that reaches each node, so `joins[a] + leaves[b] <= 0` proves a reaches b."""
        self.lanes = list(range(count))
        """Disjoint paths that cover the graph. Of two nodes in one lane, the earlier reaches the later."""

    def survey(self, order: Sequence[int], successors: Adjacency, predecessors: Adjacency) -> None:
        """Labels the nodes of `order`, which is topological, anew."""
        count = len(self.lanes)
        weights = [0] * count
        weight_of = weights.__getitem__
        for node in reversed(order):
            heaviest_tail = max(map(weight_of, successors[node]), default=0)
            weights[node] = heaviest_tail + len(successors[node]) + len(predecessors[node])
        self.spine = []
        for start in sorted(order, key=weight_of, reverse=True):
            lane, node = [], start
            while weights[node]:
                weights[node] = 0  # Taken.
                self.lanes[node] = start
                lane.append(node)
                node = max(successors[node], key=weight_of, default=node)
            self.spine = self.spine or lane
        steps = list(enumerate(self.spine))
        self.joins = _spread(steps, predecessors)
        self.leaves = _spread(((-step, node) for step, node in reversed(steps)), successors)

    def node_between(self, source: int, target: int) -> int | None:
        """Returns a node of the spine that `source` is or reaches, and that is or reaches `target`."""
        first, last = self.joins[source], -self.leaves[target]
        return self.spine[(first + last) // 2] if first <= last else None

    def merge(self, absorbed: int, kept: int) -> None:
        if self.joins[absorbed] < self.joins[kept]:
            self.joins[kept] = self.joins[absorbed]
        if self.leaves[absorbed] < self.leaves[kept]:
            self.leaves[kept] = self.leaves[absorbed]


def _spread(starts: Iterable[tuple[int, int]], neighbours: Adjacency) -> list[int]:
    """Gives each node the label of the first of `starts` from which `neighbours` lead to it."""
    unreached = len(neighbours)
    labels = [unreached] * len(neighbours)
    for label, start in starts:
        labels[start] = label
        found = [start]
        for node in found:
            for neighbour in neighbours[node]:
                if labels[neighbour] == unreached:
                    labels[neighbour] = label
                    found.append(neighbour)
    return labels
