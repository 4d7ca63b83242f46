"""An acyclic graph whose edges can be contracted, with an incremental cycle check."""

from collections.abc import Sequence

from .problem import Edges
from .ranking import Ranking
from .spine import Spine
from .union_find import UnionFind


class GroupGraph:
    """The graph between groups of nodes, each named by its root in `members`.

    Contracting an edge makes a cycle exactly when a second path, a detour, joins its ends. The
    groups are kept in topological order, so only those ranked between the ends can be on one.
    """

    def __init__(self, successors: Edges, order: Sequence[int]) -> None:
        self.members = UnionFind(len(order))
        self._ranking = Ranking(order)
        self.ranks = self._ranking.ranks
        self._successors = [set(nodes) for nodes in successors]
        self._predecessors: list[set[int]] = [set() for _ in successors]
        for node, nodes in enumerate(successors):
            for successor in nodes:
                self._predecessors[successor].add(node)
        self._detours: dict[tuple[int, int], int] = {}
        self._spine = Spine(len(order))
        self._spine_cost = len(order) + sum(map(len, successors))
        self._edges_searched = 0

    def contract(self, source: int, target: int) -> int | None:
        """Merges the groups at the ends of an edge and returns the new root, or None if that makes a cycle."""
        if len(self._successors[source]) == 1:
            return self._merge(source, target, place=target)
        if len(self._predecessors[target]) == 1:
            return self._merge(source, target, place=source)
        known = self._detours.get((source, target))
        if known is not None and self.members.find(known) not in (source, target):
            return None
        if self._edges_searched > self._spine_cost:
            self._trace_spine()
        return self._search_and_merge(source, target)

    def _search_and_merge(self, source: int, target: int) -> int | None:
        """Searches from both ends, always on the side with fewer edges, until they meet or one runs out."""
        successors, predecessors, ranks = self._successors, self._predecessors, self.ranks
        joins, leaves = self._spine.joins, self._spine.leaves
        low, high = ranks[source], ranks[target]
        below, above = [source], [target]
        is_below = {source: True, target: False}
        below_done = above_done = 0
        below_edges, above_edges = len(successors[source]), len(predecessors[target])
        first_join, last_leave = joins[source], leaves[target]
        while True:
            if below_edges <= above_edges:
                neighbours = successors[below[below_done]]
                self._edges_searched += len(neighbours)
                for group in neighbours:
                    if ranks[group] >= high:
                        if group == target and below_done:
                            return self._refuse(source, target, below[below_done])
                    elif group not in is_below:
                        if joins[group] <= last_leave:
                            return self._refuse(source, target, group)
                        first_join = min(first_join, joins[group])
                        is_below[group] = True
                        below.append(group)
                        below_edges += len(successors[group])
                    elif not is_below[group]:
                        return self._refuse(source, target, group)
                below_done += 1
                if below_done == len(below):
                    if below_done > 1:
                        self._ranking.move_after(target, sorted(below[1:], key=ranks.__getitem__))
                    return self._merge(source, target, place=target)
            else:
                neighbours = predecessors[above[above_done]]
                self._edges_searched += len(neighbours)
                for group in neighbours:
                    if ranks[group] <= low:
                        if group == source and above_done:
                            return self._refuse(source, target, above[above_done])
                    elif group not in is_below:
                        if leaves[group] >= first_join:
                            return self._refuse(source, target, group)
                        last_leave = max(last_leave, leaves[group])
                        is_below[group] = False
                        above.append(group)
                        above_edges += len(predecessors[group])
                    elif is_below[group]:
                        return self._refuse(source, target, group)
                above_done += 1
                if above_done == len(above):
                    if above_done > 1:
                        self._ranking.move_before(source, sorted(above[1:], key=ranks.__getitem__))
                    return self._merge(source, target, place=source)

    def _refuse(self, source: int, target: int, detour: int) -> None:
        self._detours[source, target] = detour

    def _merge(self, source: int, target: int, place: int) -> int:
        """Merges two groups into one that is ranked where `place`, one of the two, was."""
        successors, predecessors = self._successors, self._predecessors
        successors[source].remove(target)
        predecessors[target].remove(source)
        source_edges = len(successors[source]) + len(predecessors[source])
        target_edges = len(successors[target]) + len(predecessors[target])
        absorbed, kept = (source, target) if source_edges <= target_edges else (target, source)
        for outward, inward in ((successors, predecessors), (predecessors, successors)):
            for neighbour in outward[absorbed]:
                inward[neighbour].remove(absorbed)
                inward[neighbour].add(kept)
            outward[kept] |= outward[absorbed]
            outward[absorbed].clear()
        if place == absorbed:
            self._ranking.replace(absorbed, kept)
        self._spine.merge(absorbed, kept)
        self.members.attach(absorbed, kept)
        return kept

    def _trace_spine(self) -> None:
        """Runs once searches have cost as much as tracing does, so it at most doubles the work."""
        linked = [g for g, successors in enumerate(self._successors) if successors or self._predecessors[g]]
        self._spine.trace(sorted(linked, key=self.ranks.__getitem__), self._successors, self._predecessors)
        self._edges_searched = 0
