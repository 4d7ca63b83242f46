"""The order of the passes, and their driver."""

from __future__ import annotations

from collections.abc import Callable

from tftrt_py.graph.ir import Graph
from tftrt_py.passes.fold import (
    fold_constants,
    move_constants_into_branches,
    take_known_branches,
    take_known_switches,
)
from tftrt_py.passes.infer import Inference
from tftrt_py.passes.simplify import drop_unused_operands, prune, remove_identities

# A pass edits one graph in place, and says whether it changed anything.
Pass = Callable[[Graph], bool]


def run_pass(run: Pass, graph: Graph) -> bool:
    """Runs a pass on the bodies inside a graph, innermost first, and then on the graph."""
    changed = False
    for inner in reversed(list(graph.walk())):
        if run(inner):
            changed = True
            try:
                inner.check()
            except RuntimeError as error:
                raise RuntimeError(f"The pass {run.__name__} broke the graph: {error}") from error
    return changed


def tidy(graph: Graph) -> None:
    for run in (remove_identities, prune):
        run_pass(run, graph)
    if run_pass(drop_unused_operands, graph):
        tidy(graph)


def simplify(graph: Graph, inference: Inference) -> None:
    """Takes a graph whose calls are inlined to the form that is segmented, with its facts set."""
    tidy(graph)
    while True:
        inference.annotate(graph)
        if run_pass(fold_constants, graph):
            tidy(graph)
        if not any(run_pass(run, graph) for run in _BRANCH_PASSES):
            return
        tidy(graph)


# What these change gives inference more to find.
_BRANCH_PASSES = (take_known_branches, take_known_switches, move_constants_into_branches)
