"""States a TensorFlow graph, with its safety rules, as a problem for the segmenter."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tftrt_py.errors import InvalidModel, InvalidOption
from tftrt_py.graph import ops
from tftrt_py.graph.frames import ALWAYS, context_of, contexts
from tftrt_py.graph.graphdef import collector_paused, read_graph, split_name
from tftrt_py.graph.ir import Graph, Node, forward_predecessors, with_inner_nodes
from tftrt_py.options import Options, suggest
from tftrt_py.segment import CycleError, Problem, find_groups, merge_independent

_NOT_COUNTED = ops.PASS_THROUGH | ops.INPUTS | ops.VARIABLES | {"Const", "ReadVariableOp"}


def counts(node: Node) -> bool:
    """Whether the node does any work, and so counts toward a segment's size and in the report."""
    return node.op not in _NOT_COUNTED


def counted_nodes(nodes: Iterable[Node]) -> list[Node]:
    """Those that count, with the nodes of their bodies."""
    return [node for node in with_inner_nodes(nodes) if counts(node)]


def matching(patterns: Sequence[str], names: Iterable[str], option: str) -> set[str]:
    """The names that these names or globs pick. One that picks nothing is an error."""
    known = dict.fromkeys(names) if patterns else {}
    picked = set()
    for pattern in patterns:
        name = pattern if pattern in known else split_name(pattern)[0]
        found = [name] if name in known else list(filter(re.compile(fnmatch.translate(name)).match, known))
        if not found:
            raise InvalidOption(f"{option}: nothing in the model matches {pattern!r}.{suggest(name, known)}")
        picked.update(found)
    return picked


def device_of(graph: Graph, node: Node) -> str:
    """The device that the node is pinned to, by name or by colocation, in one spelling."""
    device = node.device
    if not device and "_class" in node.attrs:
        partners = (graph.find(group.removeprefix("loc:@")) for group in node.attr("_class"))
        device = next((partner.device for partner in partners if partner and partner.device), "")
    return device and _canonical_device(device)


@functools.cache
def _canonical_device(device: str) -> str:
    try:
        return tf.DeviceSpec.from_string(device).to_string()
    except ValueError:
        raise InvalidModel(f"A node is pinned to {device!r}, which is not the name of a device.") from None


def sources_of(node: Node) -> list[Node]:
    """A constant is copied into the segment, which then waits for whatever the constant waited for."""
    if node.op in ops.MERGES:
        return forward_predecessors(node)
    sources = list(node.control_inputs)
    for value in node.inputs:
        is_copied = value.producer.op == "Const" and value.is_constant
        sources += value.producer.control_inputs if is_copied else [value.producer]
    return sources


class Grouper:
    """Groups never cross a frame, a branch, a device or a label, and never make a cycle."""

    def __init__(self, graph: Graph, joins_checks: bool = False) -> None:
        """With `joins_checks`, waiting for a node counts as reading it, so that a check can join a group."""
        self._graph = graph
        self._nodes = list(graph)
        self._ids = ids = {node: index for index, node in enumerate(self._nodes)}
        self._contexts = contexts(graph)
        self._devices = [device_of(graph, node) for node in self._nodes]
        self._inputs: list[list[int]] = []
        self._waits: list[Sequence[int]] = []
        for node in self._nodes:
            if joins_checks or node.op in ops.MERGES:
                self._inputs.append([ids[other] for other in sources_of(node)])
            else:
                self._inputs.append([ids[value.producer] for value in node.inputs])
            self._waits.append(() if joins_checks else [ids[other] for other in node.control_inputs])
        self._join_loops()

    def _join_loops(self) -> None:
        """Without its back edges, a loop's results would seem not to depend on its body.

        So each frame gets one more id, which waits for all that enters an iteration, and which its Exits wait for.
        """
        ends: dict[Hashable, list[int]] = {}
        for node, context in self._contexts.items():
            if node.op in ops.ENTERS or node.op in ops.NEXT_ITERATIONS:
                ends.setdefault(context.frames, []).append(self._ids[node])
        joints = {frames: len(self._nodes) + number for number, frames in enumerate(ends)}
        for node in self._nodes if ends else ():
            if node.op in ops.EXITS and (joint := joints.get(context_of(node.inputs[0], self._contexts).frames)):
                self._inputs[self._ids[node]].append(joint)
        self._inputs += ends.values()
        self._waits += [()] * len(ends)
        self._devices += [""] * len(ends)

    def _problem(self, labels: Mapping[Node, Hashable]) -> Problem:
        kinds = [(labels[node], self._contexts.get(node, ALWAYS)) if node in labels else None for node in self._nodes]
        kinds += [None] * (len(self._inputs) - len(kinds))
        return Problem(self._inputs, self._waits, kinds, self._devices)

    def groups(self, labels: Mapping[Node, Hashable], strategy: str) -> list[list[Node]]:
        """`labels` holds the candidates."""
        try:
            return self._to_nodes(find_groups(self._problem(labels), strategy))
        except CycleError:
            self._graph.order()  # Raises the same, with the nodes' names.
            raise

    def merged(self, labels: Mapping[Node, Hashable], groups: list[list[Node]]) -> list[list[Node]]:
        ids = [[self._ids[node] for node in group] for group in groups]
        return self._to_nodes(merge_independent(self._problem(labels), ids))

    def _to_nodes(self, groups: list[list[int]]) -> list[list[Node]]:
        return [[self._nodes[index] for index in group] for group in groups]


def segment_graph(
    graph_def: GraphDef,
    is_candidate: Callable[[NodeDef], bool],
    *,
    minimum_segment_size: int = 2,
    exclude_nodes: Iterable[str] = (),
    strategy: str = "contraction",
) -> list[set[str]]:
    """Groups the nodes that `is_candidate` accepts, without changing the graph or running any pass."""
    options = Options.of(minimum_segment_size=minimum_segment_size, exclude_nodes=exclude_nodes, segmenter=strategy)
    with collector_paused():
        graph = read_graph(graph_def)
        excluded = matching(options.exclude_nodes, (node.name for node in graph), "exclude_nodes")
        candidates = {
            node: True
            for node in graph
            if _can_be_grouped(node.op) and node.name not in excluded and is_candidate(node.origin)
        }
        groups = Grouper(graph).groups(candidates, options.segmenter)
        large = (group for group in groups if sum(map(counts, group)) >= minimum_segment_size)
        return [{node.name for node in group} for group in large]


def _can_be_grouped(op: str) -> bool:
    definition = ops.op_def(op)
    return op not in ops.DATAFLOW_CONTROL and op not in ops.INPUTS and not (definition and definition.is_stateful)
