"""MXNet's strategy: find the incompatible pairs first, then group what is left."""

from .contraction import contract_from_outputs
from .problem import Problem, expand
from .union_find import UnionFind


def group_compatible_pairs(problem: Problem) -> list[list[int]]:
    """Grows groups from the outputs, never joining an ancestor of a non-candidate with its descendant.

    Listing those pairs takes quadratic memory. One number per node stands in for the list: the two
    nodes of such a pair always differ in depth. Neighbours of equal depth are therefore grouped with
    no cycle check, and as every edge out of a group descends, these groups cannot need each other.
    """
    depths = _depths(problem)
    members = UnionFind(len(depths))
    for node, producers in enumerate(problem.inputs):
        for producer in producers:
            if depths[producer] == depths[node] and problem.kinds[producer] is not None:
                members.attach(members.find(node), members.find(producer))
    groups = members.candidate_groups(problem.kinds)
    # Different depths do not prove a pair incompatible, so those are settled between whole groups.
    return expand(contract_from_outputs(problem.collapse(groups)), groups)


def _depths(problem: Problem) -> list[int]:
    """Returns the most barriers on any path from each node to an output.

    Every edge out of a candidate is a barrier, except a data edge to its own kind and device.
    """
    kinds, devices = problem.kinds, problem.devices
    depths = [0] * len(kinds)
    for node in reversed(problem.order()):
        kind, device, depth = kinds[node], devices[node], depths[node]
        for producer in problem.inputs[node]:
            is_unlike = kinds[producer] != kind or devices[producer] != device
            depths[producer] = max(depths[producer], depth + (is_unlike and kinds[producer] is not None))
        for producer in problem.control_inputs[node]:
            depths[producer] = max(depths[producer], depth + (kinds[producer] is not None))
    return depths
