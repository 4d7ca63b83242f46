"""The partitioning strategies, by name."""

from collections.abc import Callable, Mapping

from .contraction import contract_from_inputs, contract_from_outputs
from .pairwise import group_compatible_pairs
from .problem import Problem

STRATEGIES: Mapping[str, Callable[[Problem], list[list[int]]]] = {
    "contraction": contract_from_outputs,
    "forward": contract_from_inputs,
    "pairwise": group_compatible_pairs,
}


def find_groups(problem: Problem, strategy: str = "contraction") -> list[list[int]]:
    """Puts each candidate in one group, so that the graph between the groups has no cycle.

    Each group is sorted, and the groups are sorted by their first node.
    """
    if strategy not in STRATEGIES:
        raise ValueError(f"Unknown strategy {strategy!r}; choose one of: {', '.join(STRATEGIES)}")
    return STRATEGIES[strategy](problem)
