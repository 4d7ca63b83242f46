"""Greedy edge contraction, from the outputs back or from the inputs forward."""

from collections.abc import Sequence

from .group_graph import GroupGraph
from .problem import Edges, Problem, reverse_edges


def contract_from_outputs(problem: Problem) -> list[list[int]]:
    """TF-TRT's strategy: each node, consumers first, joins the groups that read it."""
    consumers = reverse_edges(problem.inputs)
    successors = reverse_edges(problem.producers()) if any(problem.control_inputs) else consumers
    return _Contraction(problem, consumers, successors, problem.order()).run()


def contract_from_inputs(problem: Problem) -> list[list[int]]:
    """Paddle's strategy: each node, producers first, joins the groups that it reads."""
    return _Contraction(problem, problem.inputs, problem.producers(), problem.order()[::-1]).run()


class _Contraction:
    """Contracts `data_edges`, last node first. `order` is topological for `all_edges`, which hold them."""

    def __init__(self, problem: Problem, data_edges: Edges, all_edges: Edges, order: Sequence[int]) -> None:
        self._problem = problem
        self._data_edges = data_edges
        self._order = order
        self._graph = GroupGraph(all_edges, order)
        self._devices = list(problem.devices)  # Of each group, by its root.

    def run(self) -> list[list[int]]:
        kinds = self._problem.kinds
        # A detour through a refused data edge stays for good. One through a control edge between
        # candidates can be swallowed by a later merge, so only then can another sweep find more.
        may_unblock = any(
            kinds[node] is not None and kinds[node] == kinds[producer]
            for node, producers in enumerate(self._problem.control_inputs)
            for producer in producers
        )
        candidates = [node for node in reversed(self._order) if kinds[node] is not None]
        while sum(map(self._join_neighbours, candidates)) and may_unblock:
            pass
        return self._graph.members.candidate_groups(kinds)

    def _join_neighbours(self, node: int) -> int:
        """Contracts every edge of `node` that can be, and returns how many merges that took."""
        graph, kinds, devices = self._graph, self._problem.kinds, self._devices
        find, kind = graph.members.find, kinds[node]
        group = find(node)
        targets = {find(other) for other in self._data_edges[node] if kinds[other] == kind}
        targets.discard(group)
        # Nearest first: a target can only be on the detour to a later one.
        waiting = sorted(targets, key=graph.ranks.__getitem__)
        merges = 0
        # A group with no device takes the first, by name, that it can join.
        for device in [devices[group]] if devices[group] else sorted({devices[t] for t in waiting}):
            refused = []
            for target in waiting:
                merged = graph.contract(group, target) if devices[target] in ("", device) else None
                if merged is None:
                    refused.append(target)
                else:
                    devices[merged] = devices[group] or devices[target]
                    group = merged
                    merges += 1
            if devices[group]:
                break
            waiting = refused
        return merges
