"""Constant-time proofs that one node reaches another."""

from collections.abc import Collection, Sequence

Adjacency = Sequence[Collection[int]]


class Spine:
    """Where each node joins and leaves the path of the graph that touches the most edges.

    `joins[a] <= leaves[b]` proves that a is b or reaches it; the opposite proves nothing. Merging
    nodes only adds paths, so a proof stays true.
    """

    def __init__(self, count: int) -> None:
        self.joins = [count] * count
        """The first step of the spine that each node reaches."""
        self.leaves = [-1] * count
        """The last step of the spine that reaches each node."""

    def trace(self, order: Sequence[int], successors: Adjacency, predecessors: Adjacency) -> None:
        """Chooses a new spine through the nodes of `order`, which is topological."""
        count = len(self.joins)
        weights = [0] * count
        for node in reversed(order):
            heaviest_tail = max(map(weights.__getitem__, successors[node]), default=0)
            weights[node] = heaviest_tail + len(successors[node]) + len(predecessors[node])
        path: list[int] = []
        choices: Collection[int] = order
        while choices:
            path.append(max(choices, key=weights.__getitem__))
            choices = successors[path[-1]]
        steps = list(enumerate(path))
        self.joins = _spread(steps, predecessors, unreached=count)
        self.leaves = _spread(steps[::-1], successors, unreached=-1)

    def merge(self, absorbed: int, kept: int) -> None:
        if self.joins[absorbed] < self.joins[kept]:
            self.joins[kept] = self.joins[absorbed]
        if self.leaves[absorbed] > self.leaves[kept]:
            self.leaves[kept] = self.leaves[absorbed]


def _spread(steps: Sequence[tuple[int, int]], neighbours: Adjacency, unreached: int) -> list[int]:
    """Labels each node with the first of `steps` from which `neighbours` lead to it."""
    labels = [unreached] * len(neighbours)
    for step, start in steps:
        labels[start] = step
        found = [start]
        for node in found:
            for neighbour in neighbours[node]:
                if labels[neighbour] == unreached:
                    labels[neighbour] = step
                    found.append(neighbour)
    return labels
