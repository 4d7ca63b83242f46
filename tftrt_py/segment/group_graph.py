"""An acyclic graph whose edges can be contracted, with an incremental cycle check."""

from collections.abc import Sequence
from heapq import heappop, heappush

from .landmarks import Landmarks
from .problem import Edges
from .ranking import Ranking
from .union_find import UnionFind


class _Search:
    """A search from one end of an edge toward the other, nearest rank first."""

    __slots__ = ("best_label", "cost", "expanded", "labels", "neighbours", "queue", "sign", "start")

    def __init__(self, start: int, rank: int, sign: int, neighbours: list[set[int]], labels: list[int]) -> None:
        self.start = start
        self.sign = sign  # 1 along the edges, -1 against them.
        self.neighbours = neighbours
        self.labels = labels
        self.best_label = labels[start]
        self.queue = [(sign * rank, start)]
        self.expanded: list[int] = []
        self.cost = len(neighbours[start])  # The edges read, with those of the next group in the queue.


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
        self._detours: dict[tuple[int, int], int] = {}  # A node that was on each detour found.
        self._landmarks = Landmarks(len(order))
        self._search_budget = len(order) + sum(map(len, successors))
        self._edges_searched = 0

    def contract(self, source: int, target: int) -> int | None:
        """Merges the ends of an edge and returns the new root, or None if that would make a cycle."""
        if len(self._successors[source]) == 1:
            return self._merge(source, target, place=target)
        if len(self._predecessors[target]) == 1:
            return self._merge(source, target, place=source)
        if self._edges_searched > self._search_budget:
            self._survey()
        for between in (self._landmarks.node_between(source, target), self._detours.get((source, target))):
            if between is not None and self.members.find(between) not in (source, target):
                return None

        down = _Search(source, self.ranks[source], 1, self._successors, self._landmarks.joins)
        up = _Search(target, self.ranks[target], -1, self._predecessors, self._landmarks.leaves)
        between = self._find_detour(down, up)
        if between is not None:
            self._detours[source, target] = between
            return None
        return self._merge(source, target, place=self._make_room(down, up))

    def _find_detour(self, down: _Search, up: _Search) -> int | None:
        """Returns a group on a detour, or None once the searches run out or pass each other in rank."""
        ranks, lanes = self.ranks, self._landmarks.lanes
        low, high = ranks[down.start], ranks[up.start]
        finders: dict[int, _Search] = {}
        while down.queue and up.queue and down.queue[0][0] < -up.queue[0][0]:
            search, other = (down, up) if down.cost <= up.cost else (up, down)
            queue, neighbours, labels = search.queue, search.neighbours, search.labels
            _, current = heappop(queue)
            if search.expanded and other.start in neighbours[current]:
                return current
            search.expanded.append(current)
            goal_lane, goal_label = lanes[other.start], -other.best_label
            for group in neighbours[current]:
                self._edges_searched += 1
                if not low < ranks[group] < high or (finder := finders.get(group)) is search:
                    continue
                if finder is other or labels[group] <= goal_label or lanes[group] == goal_lane:
                    return group
                finders[group] = search
                heappush(queue, (search.sign * ranks[group], group))
                if labels[group] < search.best_label:
                    search.best_label = labels[group]
            if queue:
                search.cost += len(neighbours[queue[0][1]])
        return None

    def _make_room(self, down: _Search, up: _Search) -> int:
        """Reorders the searched groups so that the merged one fits at one end, and returns that end."""
        if not down.queue:
            self._ranking.move_after(up.start, down.expanded[1:])
            return up.start
        if not up.queue:
            self._ranking.move_before(down.start, up.expanded[1:])
            return down.start
        pivot_rank, pivot = down.queue[0]
        self._ranking.move_before(pivot, [group for group in up.expanded[1:] if self.ranks[group] > pivot_rank])
        self._ranking.move_before(pivot, down.expanded)
        return down.start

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
        self._landmarks.merge(absorbed, kept)
        self.members.attach(absorbed, kept)
        return kept

    def _survey(self) -> None:
        """Renews the landmarks. A survey reads the whole graph, so it waits until searches have cost more."""
        linked = [g for g, successors in enumerate(self._successors) if successors or self._predecessors[g]]
        self._landmarks.survey(sorted(linked, key=self.ranks.__getitem__), self._successors, self._predecessors)
        self._edges_searched = 0
        self._search_budget *= 2
