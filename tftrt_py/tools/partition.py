"""A plan as rows of blocks: engines and TensorFlow nodes in turn, each row after all that it reads."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tftrt_py.conversion.report import plural
from tftrt_py.graph.graphdef import fetched
from tftrt_py.graph.ir import Graph, Node
from tftrt_py.graph.types import format_shape
from tftrt_py.rewrite.entry import Entry
from tftrt_py.rewrite.grouping import counts, sources_of
from tftrt_py.rewrite.plan import EntryView, Path, Plan, Segment, Site, graph_at, nodes_named
from tftrt_py.segment import execution_order
from tftrt_py.tools.advice import total_work

_LISTED_OPS = 6


@dataclass(eq=False)
class Block:
    kind: str  # "input", "engine", "node" or "output".
    label: str
    name: str
    detail: str  # A node's reason, an engine's ops, or a tensor's type.
    work_share: float = 0.0
    reads: dict[Block, None] = field(default_factory=dict, repr=False)


@dataclass
class Picture:
    title: str
    rows: list[list[list[Block]]]  # A row is made of boxes. The blocks in a box are connected.


def draw_partition(views: Sequence[EntryView], plan: Plan) -> list[Picture]:
    """One picture for each graph or body that has a part of the plan. What signatures share is drawn once."""
    total = total_work(plan)
    refused = {r.node: Block("node", r.node.op, r.node.name, r.reason, r.work / total) for r in plan.refusals}
    sites: dict[tuple[int, Path], dict[Site, Block]] = collections.defaultdict(dict)
    for segment in plan.segments:
        block, home = _engine_block(segment, total), segment.sites[0]
        here = (site for site in segment.sites if (site.entry, site.path) == (home.entry, home.path))
        sites[home.entry, home.path].update(dict.fromkeys(here, block))
    pictures = []
    for index, view in enumerate(views):
        for path in _paths(view.graph):
            graph, engines = graph_at(view.graph, path), sites.get((index, path), {})
            if engines or any(node in refused for node in graph):
                title = "Saved function " + graph.name if index else "The model"
                title = f"The {path[-1][1]} of {path[-1][0]}" if path else title
                pictures.append(Picture(title, _rows(graph, None if path else view.entry, engines, refused)))
    return pictures


def _paths(graph: Graph, path: Path = ()) -> Iterator[Path]:
    yield path
    for node in graph:
        for key, body in node.bodies.items():
            yield from _paths(body, (*path, (node.name, key)))


def _engine_block(segment: Segment, total: int) -> Block:
    ops = collections.Counter(node.op for node in segment.nodes)
    listed = [f"{count} {op}" for op, count in ops.most_common(_LISTED_OPS)]
    detail = f"{plural(len(segment.nodes), 'node')}: {', '.join(listed)}{', ...' * (len(ops) > _LISTED_OPS)}"
    span = f"{segment.nodes[0].name} ... {segment.nodes[-1].name}"
    return Block("engine", segment.graph.name, span, detail, segment.work / total)


def _rows(
    graph: Graph, entry: Entry | None, engines: Mapping[Site, Block], refused: Mapping[Node, Block]
) -> list[list[list[Block]]]:
    members = {site: nodes_named(graph, site.names) for site in engines}
    site_of = {node: site for site, nodes in members.items() for node in nodes}
    inputs = _input_blocks(graph, entry)

    def predecessors(unit: Node | Site) -> list[Node | Site]:
        nodes = members[unit] if isinstance(unit, Site) else [] if unit in inputs else [unit]
        found = (site_of.get(other, other) for node in nodes for other in sources_of(node))
        return [other for other in dict.fromkeys(found) if other is not unit]

    # Inputs are at depth 0, TensorFlow nodes at odd depths and engines at even ones.
    depths: dict[Node | Site, int] = {}
    sources: dict[Node | Site, dict[Block, None]] = {}  # The blocks that a reader of the unit is joined to.
    placed: dict[Block, int] = {}
    for unit in execution_order(dict.fromkeys(site_of.get(node, node) for node in graph), predecessors):
        before = predecessors(unit)
        depth = max((depths[other] for other in before), default=0)
        reads = {block: None for other in before for block in sources[other]}
        if isinstance(unit, Site):
            block, depth = engines[unit], depth // 2 * 2 + 2
        elif unit in inputs:
            block = inputs[unit]
        elif unit in refused:
            block, depth = refused[unit], depth | 1
        else:
            # A pass-through node, or else one that is drawn for another signature.
            depths[unit], sources[unit] = depth, {} if counts(unit) else reads
            continue
        block.reads.update(reads)
        placed.setdefault(block, depth)
        depths[unit], sources[unit] = depth, {block: None}

    rows = collections.defaultdict(list)
    for block, depth in placed.items():
        rows[depth].append(block)
    outputs: dict[str, Block] = {}
    for name, node in _outputs(graph, entry):
        if reads := sources[site_of.get(node, node)]:
            outputs.setdefault(name, Block("output", name, name, "an output")).reads.update(reads)
    return [_boxes(row) for row in (*(rows[depth] for depth in sorted(rows)), list(outputs.values())) if row]


def _input_blocks(graph: Graph, entry: Entry | None) -> dict[Node, Block]:
    if entry is None:
        named = [(value.producer.name, value) for value in graph.inputs]
    else:
        named = [(name, graph.inputs[i]) for call in entry.calls for name, i in call.feeds.items()]
    blocks = {name: Block("input", name, name, f"{v.dtype} {format_shape(v.shape)}") for name, v in named}
    return {value.producer: blocks[name] for name, value in named if not counts(value.producer)}


def _outputs(graph: Graph, entry: Entry | None) -> list[tuple[str, Node]]:
    if entry is None or graph.is_function:
        return [(name, value.producer) for name, value in zip(graph.output_names, graph.outputs, strict=True)]
    return [
        (name if entry.is_bare else call.name, fetched(graph, name)) for call in entry.calls for name in call.fetches
    ]


def _boxes(row: list[Block]) -> list[list[Block]]:
    """The connected parts of a row, each in the row's order."""
    neighbours: dict[Block, list[Block]] = {block: [] for block in row}
    for block in row:
        for other in (other for other in block.reads if other in neighbours):
            neighbours[block].append(other)
            neighbours[other].append(block)
    boxes: dict[Block, list[Block]] = {}
    first_of: dict[Block, Block] = {}
    for block in row:
        pending = [block]
        while pending:
            if (reached := pending.pop()) not in first_of:
                first_of[reached] = block
                pending += neighbours[reached]
        boxes.setdefault(first_of[block], []).append(block)
    return list(boxes.values())
