"""Disjoint sets of ids."""

from collections.abc import Hashable, Sequence


class UnionFind:
    """Each set is named by one of its members, its root."""

    def __init__(self, count: int) -> None:
        self._parent = list(range(count))

    def find(self, node: int) -> int:
        parent = self._parent
        while (above := parent[node]) != node:
            parent[node] = node = parent[above]
        return node

    def attach(self, root: int, new_root: int) -> None:
        self._parent[root] = new_root

    def candidate_groups(self, kinds: Sequence[Hashable | None]) -> list[list[int]]:
        """Returns the sets of nodes that have a kind, each sorted, by their first member."""
        groups: dict[int, list[int]] = {}
        for node, kind in enumerate(kinds):
            if kind is not None:
                groups.setdefault(self.find(node), []).append(node)
        return list(groups.values())
