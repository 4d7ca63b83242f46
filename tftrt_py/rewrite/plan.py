"""Chooses the segments of a model, and records why each other node stays in TensorFlow."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from tftrt_py.graph import ops
from tftrt_py.graph.fingerprint import graph_key, node_key
from tftrt_py.graph.frames import ALWAYS, contexts
from tftrt_py.graph.ir import Graph, Node
from tftrt_py.lowering.builder import Flavour
from tftrt_py.lowering.lower import why_not, why_not_boundary
from tftrt_py.options import DEFAULT_MINIMUM_SEGMENT_SIZE, Options
from tftrt_py.passes.infer import constant_behind
from tftrt_py.rewrite.entry import Entry
from tftrt_py.rewrite.extract import boundary_of, extract
from tftrt_py.rewrite.grouping import Grouper, counted_nodes, counts
from tftrt_py.rewrite.views import identity_of
from tftrt_py.rewrite.work import SLOWER_IN_AN_ENGINE, pays_for_its_call, peak_activation_bytes, work_of
from tftrt_py.segment import execution_order

# Where a body is: the name of each enclosing node, with the key of the body in it.
Path = tuple[tuple[str, str], ...]


def graph_at(graph: Graph, path: Path) -> Graph:
    for name, key in path:
        graph = nodes_named(graph, [name])[0].bodies[key]
    return graph


def nodes_named(graph: Graph, names: Sequence[str]) -> list[Node]:
    return [node for name in names if (node := graph.find(name)) is not None]


@dataclass(frozen=True)
class Site:
    """A group of nodes, named so that it can be found in any copy of its entry's graph."""

    entry: int
    path: Path
    names: tuple[str, ...]


@dataclass(eq=False)
class Segment:
    """What one engine computes, and every place where it stands."""

    key: Hashable
    graph: Graph
    sites: list[Site]
    nodes: list[Node]  # Those that count, in the first site.
    work: int
    peak_bytes: int
    sources: list[str]  # The user's name for each input.


@dataclass(frozen=True)
class Refusal:
    node: Node
    reason: str
    work: int


@dataclass
class Plan:
    segments: list[Segment] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)

    def drop(self, segment: Segment, reason: str) -> None:
        self.segments.remove(segment)
        share = segment.work // len(segment.nodes)
        self.refusals += [Refusal(node, reason, share) for node in segment.nodes]


@dataclass(frozen=True)
class EntryView:
    entry: Entry
    graph: Graph  # With guessed ranks.
    typical: Callable[[], Graph]  # At the shapes that are expected most.


class Planner:
    """Holds what is learnt about nodes, so that planning again after a failed check or build is quick."""

    def __init__(self, options: Options, flavour: Flavour, excluded: Mapping[Hashable, str]) -> None:
        self._options = options
        self._flavour = flavour
        self._barred = dict(excluded)
        self._reasons: dict[Hashable, str | None] = {}

    def bar(self, nodes: Sequence[Node], reason: str) -> None:
        """Keeps these nodes, and their twins in other entries, out of later plans."""
        self._barred.update((identity_of(node), reason) for node in nodes)

    def with_options(self, options: Options) -> Planner:
        """A planner that shares what this one has learnt."""
        twin = copy.copy(self)
        twin._options = options
        return twin

    def plan(self, views: Sequence[EntryView]) -> Plan:
        draft = _Draft()
        for index, view in enumerate(views):
            draft.occurrences.clear()
            self._plan_graph(draft, view, index, (), view.entry.audiences(view.graph))
        plan = Plan(list(draft.segments.values()), list(draft.refusals.values()))
        if (limit := self._options.max_engines) is not None:
            for segment in sorted(plan.segments, key=lambda segment: -segment.work)[limit:]:
                plan.drop(segment, f"max_engines is {limit}, and other segments do more work")
        for number, segment in enumerate(plan.segments):
            segment.graph.name = f"engine_{number}"
        return plan

    def _why_not(self, node: Node) -> str | None:
        for inner in (node, *counted_nodes([node])) if node.bodies else (node,):
            if reason := self._barred.get(identity_of(inner)):
                return reason if inner is node else f"{inner.name} in its body stays: {reason}"
        if node.op in ops.DATAFLOW_CONTROL:
            return "TensorFlow 1 control flow (the ops between its nodes can convert)"
        if node.has_side_effects and node.op not in (*ops.CHECKS, "DeepCopy") and not node.bodies:
            return "it is stateful or random"
        if node.op in SLOWER_IN_AN_ENGINE and self._options.minimum_segment_size is None:
            return "TensorFlow's own kernel is faster, so it converts only with a minimum_segment_size"
        outputs = tuple((bool(value.uses), value.shape, value.facts.guessed) for value in node.outputs)
        key = node_key(node), outputs, tuple(map(graph_key, node.bodies.values()))
        if key not in self._reasons:
            self._reasons[key] = why_not(node, self._flavour)
        return self._reasons[key]

    def _plan_graph(
        self, draft: _Draft, view: EntryView, entry: int, path: Path, audiences: Mapping[Node, Hashable]
    ) -> None:
        graph = graph_at(view.graph, path)
        pinned = {value.producer for value in graph.inputs} | (set() if graph.is_function else set(graph.targets))
        reasons: dict[Node, str] = {}
        for node in audiences:
            if node in pinned or node.op == "Const" or node.op in ops.INPUTS or node.op in ops.VARIABLES:
                reasons[node] = "callers feed it or run it by name"
            elif reason := self._why_not(node):
                reasons[node] = reason

        places, is_loop_body = contexts(graph), any(key == "body" for _, key in path)
        for group in self._groups(graph, audiences, reasons):
            in_loop = is_loop_body or bool(places.get(group[0], ALWAYS).frames)
            site = Site(entry, path, tuple(node.name for node in group))
            if reason := self._place(draft, view, site, audiences[group[0]], in_loop):
                reasons.update(dict.fromkeys(group, reason))

        for node in graph:
            if node not in reasons or not counts(node) or constant_behind(node):
                continue
            if not view.entry.reuses_only:
                key = draft.numbered(identity_of(node), audiences[node])
                work = 0 if node.bodies else work_of(nodes_named(graph_at(view.typical(), path), [node.name]))
                draft.refusals.setdefault(key, Refusal(node, reasons[node], work))
            for name, body in node.bodies.items():
                self._plan_graph(draft, view, entry, (*path, (node.name, name)), dict.fromkeys(body, audiences[node]))

    def _groups(self, graph: Graph, audiences: Mapping[Node, Hashable], reasons: dict[Node, str]) -> list[list[Node]]:
        """The groups that are worth an engine. Every other candidate gets its reason."""
        if len(reasons) == len(audiences):
            return []
        grouper = Grouper(graph, joins_checks=True)
        while True:
            labels = {node: label for node, label in audiences.items() if node not in reasons}
            groups = grouper.groups(labels, self._options.segmenter)
            misfits = {node: why for group in groups for node, why in _misfits(graph, group).items()}
            if not misfits:
                break
            reasons.update(misfits)
        kept = []
        for group in groups:
            if reason := self._why_too_small(graph, group):
                reasons.update(dict.fromkeys(group, reason))
            else:
                kept.append(group)
        return grouper.merged(labels, kept) if self._options.merge_segments and len(kept) > 1 else kept

    def _why_too_small(self, graph: Graph, group: list[Node]) -> str | None:
        size = len(counted_nodes(group))
        minimum = self._options.minimum_segment_size or DEFAULT_MINIMUM_SEGMENT_SIZE
        if size < minimum:
            return f"its segment has {size} of the {minimum} nodes that minimum_segment_size asks for"
        boundary = boundary_of(graph, group)
        if not boundary.inputs:
            return "its segment does not depend on any input"
        return None if boundary.outputs else "its segment only checks its inputs"

    def _place(self, draft: _Draft, view: EntryView, site: Site, audience: Hashable, in_loop: bool) -> str | None:
        """Gives the site an engine, or returns why not. Equal segments of different calls share one."""
        graph = graph_at(view.graph, site.path)
        group = nodes_named(graph, site.names)
        function = extract("segment", group, boundary_of(graph, group))
        key = draft.numbered(graph_key(function), audience)
        if key not in draft.segments and key not in draft.declined:
            if view.entry.reuses_only:
                return "no signature has this segment"
            typical = graph_at(view.typical(), site.path)
            members = dict.fromkeys(nodes_named(typical, site.names))
            order = execution_order(members, lambda node: [n for n in node.predecessors if n in members])
            boundary = boundary_of(typical, order)
            if self._options.minimum_segment_size is None and not pays_for_its_call(
                order, boundary.inputs, boundary.outputs, in_loop
            ):
                draft.declined[key] = TOO_LITTLE_WORK
            else:
                keys = {
                    typical.inputs[i]: key
                    for call in view.entry.calls
                    for key, i in call.feeds.items()
                    if not site.path
                }
                sources = [keys.get(v, v.name) for v in boundary_of(typical, list(members)).inputs]
                peak = peak_activation_bytes(order, boundary.outputs)
                draft.segments[key] = Segment(key, function, [], counted_nodes(group), work_of(order), peak, sources)
        if key in draft.segments:
            draft.segments[key].sites.append(site)
        return draft.declined.get(key)


TOO_LITTLE_WORK = "its segment does too little work to pay for an engine call"


@dataclass
class _Draft:
    segments: dict[Hashable, Segment] = field(default_factory=dict)
    declined: dict[Hashable, str] = field(default_factory=dict)
    refusals: dict[Hashable, Refusal] = field(default_factory=dict)
    occurrences: collections.Counter[Hashable] = field(default_factory=collections.Counter)

    def numbered(self, key: Hashable, audience: Hashable) -> Hashable:
        """Tells apart repeats within one call, and matches them in order with those of another call."""
        self.occurrences[key, audience] += 1
        return key, self.occurrences[key, audience]


def _misfits(graph: Graph, group: list[Node]) -> dict[Node, str]:
    """The members that would put on the boundary a tensor which cannot cross it."""
    boundary, members = boundary_of(graph, group), set(group)
    found = {value.producer: reason for value in boundary.outputs if (reason := why_not_boundary(value))}
    for value in boundary.inputs:
        if reason := why_not_boundary(value):
            found.update((user, reason) for user in value.consumers if user in members)
    return found
