"""The graphs of a model that callers enter, and which of their nodes run together."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from tftrt_py.graph import ops
from tftrt_py.graph.graphdef import fetched
from tftrt_py.graph.ir import Graph, Node, Value, ancestors


@dataclass(frozen=True)
class Call:
    """One way to run a graph: a signature, or a function's one way."""

    name: str
    # Each input's name for the user, with its position in `Graph.inputs`.
    feeds: Mapping[str, int]
    # Node or tensor names. Empty for a function, which always runs whole.
    fetches: tuple[str, ...] = ()


@dataclass
class Entry:
    """The top-level graph, or a saved function."""

    graph: Graph
    calls: list[Call]
    # The signatures that are kept but not converted.
    other_calls: list[Call] = field(default_factory=list)
    # What loading the model runs, before any engine or weight can be relied on.
    startup: Call | None = None
    # As in TensorFlow 1, callers may fetch any one output and feed only what it needs.
    fetched_apart: bool = False
    # A GraphDef on its own, which has no folder for weights.
    is_bare: bool = False
    # It gets no engine of its own, only those that other entries have.
    reuses_only: bool = False
    # It must be written anew even if it gets no engine.
    is_changed: bool = False

    def needed_by(self, graph: Graph, call: Call) -> dict[Node, None]:
        """The nodes of this entry's graph, or of a copy, that run in a call."""
        if graph.is_function:
            return dict.fromkeys(graph)
        fed = [graph.inputs[position] for position in call.feeds.values()]
        return ancestors((fetched(graph, name) for name in call.fetches), fed)

    def needed_at_startup(self, graph: Graph) -> dict[Node, None]:
        return self.needed_by(graph, self.startup) if self.startup else {}

    def audiences(self, graph: Graph) -> dict[Node, Hashable]:
        """A label for each node that a call needs. Joining equal labels makes no call need more than it did."""
        labels: dict[Node, int] = {}
        for bit, call in enumerate(self.calls):
            for node in self.needed_by(graph, call):
                labels[node] = labels.get(node, 0) | 1 << bit
        for bit, call in enumerate(self.other_calls, len(self.calls)):
            for node in self.needed_by(graph, call).keys() & labels.keys():
                labels[node] |= 1 << bit
        for node in self.needed_at_startup(graph):
            labels.pop(node, None)
        if self.fetched_apart and len(graph.outputs) + len(graph.targets) > 1:
            available = _available_sources(graph, labels)
            return {node: (label, available[node]) for node, label in labels.items()}
        return dict(labels)


def _available_sources(graph: Graph, needed: Mapping[Node, object]) -> dict[Node, int]:
    """For each node, a bit set of the feeds and side effects that every fetch which needs the node has too."""
    order = [node for node in graph.order() if node in needed]
    fed: dict[Value, int] = {value: 1 << bit for bit, value in enumerate(graph.inputs)}
    effects = [node for node in order if node.has_side_effects and node.op not in ops.CHECKS]
    sources = dict.fromkeys(order, 0) | {node: 1 << bit for bit, node in enumerate(effects, len(fed))}
    available = dict.fromkeys(order, -1)

    def spread_forward(node: Node) -> bool:
        before = sources[node]
        for value in node.inputs:
            sources[node] |= fed.get(value) or sources.get(value.producer, 0)
        for other in node.control_inputs:
            sources[node] |= sources.get(other, 0)
        return sources[node] != before

    def spread_backward(node: Node) -> bool:
        before = available[node]
        for user in (*(user for value in node.outputs for user, _ in value.uses), *node.control_users):
            available[node] &= sources[node] if user is graph.sink else available.get(user, -1)
        if node in graph.targets:
            available[node] &= sources[node]
        return available[node] != before

    # Only a loop's back edge makes a second round change anything.
    while sum(map(spread_forward, order)):
        pass
    while sum(map(spread_backward, reversed(order))):
        pass
    return available
