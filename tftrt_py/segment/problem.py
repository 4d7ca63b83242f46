"""What a partitioning strategy is given."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from .order import execution_order

Edges = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Problem:
    """An acyclic graph on the ids 0..n-1, in any order, and what its nodes may be grouped with."""

    inputs: Edges
    """The data producers of each node. They may repeat."""
    control_inputs: Edges
    """These count for cycles, but never join two nodes."""
    kinds: Sequence[Hashable | None]
    """None marks a node that is not a candidate. Only equal kinds share a group."""
    devices: Sequence[str]
    """A group never holds two different devices. An empty one goes with any."""

    def __post_init__(self) -> None:
        if not len(self.inputs) == len(self.control_inputs) == len(self.kinds) == len(self.devices):
            raise ValueError("inputs, control_inputs, kinds and devices must each have one entry per node")
        count = len(self.inputs)
        for edges in (self.inputs, self.control_inputs):
            for node, producers in enumerate(edges):
                for producer in producers:
                    if not 0 <= producer < count:
                        raise ValueError(f"Node {node} reads {producer}, but ids run from 0 to {count - 1}")

    def producers(self) -> Edges:
        """Returns the data and control producers of each node."""
        pairs = zip(self.inputs, self.control_inputs, strict=True)
        return [(*data, *control) if control else data for data, control in pairs]

    def order(self) -> list[int]:
        """Returns every node, producers first, or raises CycleError."""
        return execution_order(range(len(self.inputs)), self.producers().__getitem__)

    def collapse(self, groups: Sequence[Sequence[int]]) -> "Problem":
        """Returns the graph whose node i stands for groups[i]. All other nodes follow, as non-candidates."""
        new_ids = [-1] * len(self.inputs)
        kinds: list[Hashable | None] = []
        devices: list[str] = []
        for index, group in enumerate(groups):
            group_kinds = {self.kinds[node] for node in group}
            group_devices = {self.devices[node] for node in group} - {""}
            if len(group_kinds) != 1 or None in group_kinds or len(group_devices) > 1:
                raise ValueError(f"Group {index} must hold candidates of one kind and at most one device")
            kinds.append(group_kinds.pop())
            devices.append(max(group_devices, default=""))
            for node in group:
                if new_ids[node] >= 0:
                    raise ValueError(f"Node {node} is in both group {new_ids[node]} and group {index}")
                new_ids[node] = index
        for node, new_id in enumerate(new_ids):
            if new_id < 0:
                new_ids[node] = len(kinds)
                kinds.append(None)
                devices.append("")

        def renumber(edges: Edges) -> Edges:
            result: list[list[int]] = [[] for _ in kinds]
            for new_id, producers in zip(new_ids, edges, strict=True):
                for producer in producers:
                    if new_ids[producer] != new_id:
                        result[new_id].append(new_ids[producer])
            return result

        return Problem(renumber(self.inputs), renumber(self.control_inputs), kinds, devices)


def reverse_edges(edges: Edges) -> Edges:
    """Turns producers into consumers, and consumers into producers."""
    result: list[list[int]] = [[] for _ in edges]
    for node, neighbours in enumerate(edges):
        for neighbour in neighbours:
            result[neighbour].append(node)
    return result


def expand(merged: Iterable[Iterable[int]], groups: Sequence[Sequence[int]]) -> list[list[int]]:
    """Turns groups of `Problem.collapse(groups)` into sorted groups of the original nodes."""
    return sorted(sorted(node for index in indices for node in groups[index]) for indices in merged)
