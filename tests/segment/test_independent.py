import graphlib

import pytest

from tests.segment.reference import SlowGraph, assert_valid, make_problem, random_problem
from tftrt_py.segment import CycleError, find_groups, merge_independent


def test_merges_parallel_branches_but_not_across_a_non_candidate():
    problem = make_problem([[], [0], [0], [1, 2], [3]], unsupported=[0, 3])
    assert merge_independent(problem, [[1], [2], [4]]) == [[1, 2], [4]]


def test_merges_over_direct_data_and_control_edges():
    assert merge_independent(make_problem([[], [0], []], control={2: [1]}), [[0], [1], [2]]) == [[0, 1, 2]]


def test_candidates_outside_the_groups_are_in_the_way():
    assert merge_independent(make_problem([[], [0], [1]]), [[0], [2]]) == [[0], [2]]


def test_waits_for_another_kind_when_that_saves_a_group():
    problem = make_problem([[], [], [1]], kinds=["a", "b", "a"])
    assert merge_independent(problem, [[0], [1], [2]]) == [[0, 2], [1]]


def test_a_batch_that_starts_too_early_is_still_merged():
    problem = make_problem([[], [3, 0], [1], [], [3, 0]], kinds=["a", None, "b", "b", "a"])
    assert merge_independent(problem, [[0], [2], [3], [4]]) == [[0, 4], [2], [3]]


def test_a_group_without_a_device_joins_one_device():
    problem = make_problem([[], [], [], []], devices=["", "gpu0", "gpu1", "gpu0"])
    assert merge_independent(problem, [[0], [1], [2], [3]]) == [[0, 1, 3], [2]]


@pytest.mark.parametrize("kinds", [(0,), (0, 1, 2)])
@pytest.mark.parametrize("devices", [("",), ("", "", "gpu0", "gpu1")])
def test_result_is_valid_and_splits_no_group(kinds, devices):
    for seed in range(150):
        problem = random_problem(seed, kinds=kinds, devices=devices, control=0.2)
        groups = [group for group in find_groups(problem) if len(group) > seed % 2]
        merged = merge_independent(problem, groups)
        assert_valid(problem, merged, [node for group in groups for node in group])
        assert all(any(set(group) <= set(whole) for whole in merged) for group in groups)


def test_one_kind_gets_the_fewest_groups_possible():
    """Each run of groups on a path needs an engine of its own, so the most runs is a lower bound."""
    for seed in range(150):
        problem = random_problem(seed, control=0.2)
        groups = [group for group in find_groups(problem) if len(group) > seed % 2]
        labels = {group[0] for group in groups}
        predecessors = SlowGraph(problem, groups).predecessors()
        runs = {}
        for node in graphlib.TopologicalSorter(predecessors).static_order():
            inherited = [runs[p] + (node in labels and p not in labels) for p in predecessors[node]]
            runs[node] = max(inherited, default=int(node in labels))
        assert len(merge_independent(problem, groups)) == max(runs.values()), seed


@pytest.mark.parametrize(
    "groups, message",
    [([[0, 1], [1]], "in both group 0 and group 1"), ([[2]], "candidates of one kind"), ([[]], "Group 0")],
)
def test_bad_groups_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        merge_independent(make_problem([[], [0], [1]], unsupported=[2]), groups)


def test_groups_that_already_make_a_cycle_are_refused():
    with pytest.raises(CycleError):
        merge_independent(make_problem([[], [0], [1]]), [[0, 2]])
