"""Plain, slow versions of the algorithms, and graphs to try them on."""

import graphlib
import random

from tftrt_py.segment import Problem


def make_problem(inputs, unsupported=(), control=None, kinds=None, devices=None):
    nodes = range(len(inputs))
    return Problem(
        inputs,
        [(control or {}).get(node, []) for node in nodes],
        kinds or [None if node in unsupported else 0 for node in nodes],
        devices or [""] * len(inputs),
    )


def random_problem(seed, size=40, *, kinds=(0,), devices=("",), control=0.0):
    """A random acyclic graph with shuffled ids. Its density and edge length vary with the seed."""
    rng = random.Random(seed)
    ids = rng.sample(range(size), size)
    reach, fan_in, unsupported = (
        rng.choice([3, 10, size]),
        rng.choice([2, 3, 4]),
        rng.choice([0.05, 0.2, 0.4]),
    )
    inputs, control_inputs = [[] for _ in ids], [[] for _ in ids]
    for index in range(1, size):
        for _ in range(rng.randint(0, fan_in)):
            earliest = 0 if rng.random() < 0.1 else max(0, index - reach)
            edges = control_inputs if rng.random() < control else inputs
            edges[ids[index]].append(ids[rng.randrange(earliest, index)])
    return Problem(
        inputs,
        control_inputs,
        [None if rng.random() < unsupported else rng.choice(kinds) for _ in ids],
        [rng.choice(devices) for _ in ids],
    )


def edge_list(*tables):
    return [(source, node) for table in tables for node, sources in enumerate(table) for source in sources]


class SlowGraph:
    """Groups as a label per node, with a whole search for each question."""

    def __init__(self, problem, groups=(), mirrored=False):
        self.problem = problem
        step = -1 if mirrored else 1
        self.data_edges = [edge[::step] for edge in edge_list(problem.inputs)]
        self.edges = [edge[::step] for edge in edge_list(problem.inputs, problem.control_inputs)]
        self.labels = list(range(len(problem.inputs)))
        for group in groups:
            for node in group:
                self.labels[node] = group[0]

    def members(self, node):
        return [other for other, label in enumerate(self.labels) if label == self.labels[node]]

    def device(self, node):
        return max(self.problem.devices[member] for member in self.members(node))

    def predecessors(self):
        result = {label: set() for label in self.labels}
        for source, target in self.edges:
            if self.labels[source] != self.labels[target]:
                result[self.labels[target]].add(self.labels[source])
        return result

    def has_detour(self, source, target):
        predecessors = self.predecessors()
        seen = predecessors[self.labels[target]] - {self.labels[source]}
        stack = list(seen)
        while stack:
            new = predecessors[stack.pop()] - seen
            seen |= new
            stack += new
        return self.labels[source] in seen

    def can_contract(self, source, target):
        kinds = self.problem.kinds
        return (
            self.labels[source] != self.labels[target]
            and kinds[source] is not None
            and kinds[source] == kinds[target]
            and len({self.device(source), self.device(target)} - {""}) <= 1
            and not self.has_detour(source, target)
        )

    def contract_edges_from(self, sources):
        """Contracts edges that leave `sources()` until none can be, and says whether any was."""
        merged = False
        while True:
            allowed = set(sources())
            free = [edge for edge in self.data_edges if edge[0] in allowed and self.can_contract(*edge)]
            if not free:
                return merged
            source, target = min(free, key=lambda edge: self.device(edge[1]))
            for member in self.members(target):
                self.labels[member] = self.labels[source]
            merged = True

    def groups(self):
        candidates = [node for node, kind in enumerate(self.problem.kinds) if kind is not None]
        return sorted(map(list, {tuple(self.members(node)) for node in candidates}))


def slow_contraction(problem, forward=False):
    """Each node in turn contracts its own edges. Sweeps repeat until one changes nothing."""
    graph = SlowGraph(problem, mirrored=forward)
    order = problem.order() if forward else problem.order()[::-1]
    while sum(graph.contract_edges_from(lambda node=node: [node]) for node in order):
        pass
    return graph.groups()


def tf_trt_contraction(problem):
    """The algorithm as TF-TRT has it: one sweep, in which each node contracts its whole group's edges."""
    graph = SlowGraph(problem)
    for node in reversed(problem.order()):
        graph.contract_edges_from(lambda node=node: graph.members(node))
    return graph.groups()


def assert_valid(problem, groups, nodes):
    """The groups hold exactly `nodes`, once each, respect kinds and devices, and leave no cycle."""
    assert sorted(node for group in groups for node in group) == sorted(nodes)
    assert groups == sorted(sorted(group) for group in groups)
    for group in groups:
        assert len({problem.kinds[node] for node in group}) == 1
        assert len({problem.devices[node] for node in group} - {""}) <= 1
    graphlib.TopologicalSorter(SlowGraph(problem, groups).predecessors()).prepare()
