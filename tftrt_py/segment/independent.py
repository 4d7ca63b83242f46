"""Merges groups that need not be neighbours, to get fewer of them."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from .problem import Problem, expand, reverse_edges


def merge_independent(problem: Problem, groups: Sequence[Sequence[int]]) -> list[list[int]]:
    """Merges groups of equal kind and compatible device where that makes no cycle.

    Nodes outside `groups` count as non-candidates. With one kind and one device the result has the
    fewest groups possible. With more, the choice is greedy.
    """
    merged = expand(_Schedule(problem.collapse(groups)).batches(), groups)
    # A batch can start too early for a later group to join it. Scheduling from the outputs finds those.
    forward = problem.collapse(merged)
    backward = replace(
        forward, inputs=reverse_edges(forward.inputs), control_inputs=reverse_edges(forward.control_inputs)
    )
    return expand(_Schedule(backward).batches(), merged)


class _Schedule:
    """Runs the graph on paper: all the non-candidates that can run, then one batch of like candidates.

    A batch runs without interruption, so making one node of it cannot make a cycle.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        producers = problem.producers()
        self._consumers = reverse_edges(producers)
        self._inputs_missing = [len(nodes) for nodes in producers]
        self._urgency = self._batches_downstream()
        self._ready: dict[tuple[Hashable | None, str], list[int]] = defaultdict(list)
        self._most_urgent: list[tuple[int, int]] = []
        self._most_urgent_of_kind: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        self._done = [False] * len(producers)
        for node, missing in enumerate(self._inputs_missing):
            if not missing:
                self._make_ready(node)

    def batches(self) -> list[list[int]]:
        kinds, devices = self._problem.kinds, self._problem.devices
        batches = []
        self._run_ready(None, "")
        while self._most_urgent:
            _, node = heapq.heappop(self._most_urgent)
            if self._done[node]:
                continue
            batch = self._run_ready(kinds[node], devices[node])
            if not devices[node]:
                batch += self._run_ready(kinds[node], self._waiting_device(kinds[node]))
            batches.append(batch)
            self._run_ready(None, "")
        return batches

    def _batches_downstream(self) -> list[int]:
        """Estimates how many batches must follow each node. The longest such chain should start first."""
        kinds, devices = self._problem.kinds, self._problem.devices
        counts = [0] * len(kinds)
        for node in reversed(self._problem.order()):
            for consumer in self._consumers[node]:
                alike = kinds[consumer] == kinds[node] and devices[consumer] in ("", devices[node])
                starts_batch = kinds[consumer] is not None and not alike
                counts[node] = max(counts[node], counts[consumer] + starts_batch)
        return counts

    def _waiting_device(self, kind: Hashable) -> str:
        """Returns the device of the most urgent ready node of this kind, if there is one."""
        queue = self._most_urgent_of_kind[kind]
        while queue and self._done[queue[0][1]]:
            heapq.heappop(queue)
        return self._problem.devices[queue[0][1]] if queue else ""

    def _make_ready(self, node: int) -> None:
        kind = self._problem.kinds[node]
        self._ready[kind, self._problem.devices[node]].append(node)
        if kind is not None:
            for queue in (self._most_urgent, self._most_urgent_of_kind[kind]):
                heapq.heappush(queue, (-self._urgency[node], node))

    def _run_ready(self, kind: Hashable | None, device: str) -> list[int]:
        """Runs the ready nodes that suit `kind` and `device`, and those that become ready meanwhile."""
        placed, unplaced = self._ready[kind, device], self._ready[kind, ""]
        batch = []
        while placed or unplaced:
            node = (placed or unplaced).pop()
            batch.append(node)
            self._done[node] = True
            for consumer in self._consumers[node]:
                self._inputs_missing[consumer] -= 1
                if not self._inputs_missing[consumer]:
                    self._make_ready(consumer)
        return batch
