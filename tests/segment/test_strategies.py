import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from tests.segment.reference import (
    SlowGraph,
    assert_valid,
    make_problem,
    random_problem,
    slow_contraction,
    tf_trt_contraction,
)
from tftrt_py.segment import STRATEGIES, CycleError, Problem, find_groups

SIMPLE = "0=f+f 1=f+f 2=0+1 3=0+2 4=2+2"
REFERENCE_CASES = {
    "Empty": ("", [], []),
    "Simple": (SIMPLE, [], [[0, 1, 2, 3, 4]]),
    "AvoidCycle": (SIMPLE, [2], []),
    "Multiple": ("0=f+f 1=f+f 7=f+f 2=0+1 5=2+7 8=7+7 3=0+2 4=2+5 6=5+8", [5], [[0, 1, 2, 3], [6, 8]]),
    "BigIfElse": ("0=f+f 1=0+0 2=1+1 3=2+2 4=0+0 5=4+4 6=5+5 7=3+6", [2], [[0, 1], [3, 4, 5, 6, 7]]),
}
VARIANTS = {
    "plain": {},
    "kinds": {"kinds": ("a", "a", "b")},
    "devices": {"devices": ("", "", "gpu0", "gpu1")},
    "control": {"control": 0.4},
    "all": {"kinds": (0, 0, 0, 1), "devices": ("", "", "", "gpu0", "gpu1"), "control": 0.25},
}
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
each_variant = pytest.mark.parametrize("variant", VARIANTS)


def parse_sums(text, unsupported):
    """Reads "2=0+1 ...". The placeholder f becomes the last node."""
    sums = dict(term.split("=") for term in text.split())
    count = len(sums)
    inputs = [[count if x == "f" else int(x) for x in sums[str(node)].split("+")] for node in range(count)]
    return make_problem([*inputs, []] if sums else [], [*unsupported, count])


@pytest.mark.parametrize("case", REFERENCE_CASES)
@pytest.mark.parametrize("contract", [find_groups, slow_contraction, tf_trt_contraction])
def test_reference_cases(case, contract):
    text, unsupported, expected = REFERENCE_CASES[case]
    assert [group for group in contract(parse_sums(text, unsupported)) if len(group) >= 2] == expected


@pytest.mark.parametrize(
    "strategy, expected",
    [("contraction", [[0], [1, 2]]), ("forward", [[0, 1], [2]]), ("pairwise", [[0], [1, 2]])],
)
def test_diamond(strategy, expected):
    assert find_groups(make_problem([[], [0], [1, 3], [0]], unsupported=[3]), strategy) == expected


@each_strategy
def test_two_groups_never_need_each_other(strategy):
    a, b, c, d, u, v = range(6)
    problem = make_problem([[], [a, v], [], [c, u], [a], [c]], unsupported=[u, v])
    assert find_groups(problem, strategy) in ([[a, b], [c], [d]], [[a], [b], [c, d]])


@each_strategy
def test_control_edges_block_but_never_join(strategy):
    assert find_groups(make_problem([[], []], control={1: [0]}), strategy) == [[0], [1]]
    assert find_groups(make_problem([[], [0]], control={1: [0]}), strategy) == [[0, 1]]
    assert find_groups(make_problem([[], [], [0]], [1], control={1: [0], 2: [1]}), strategy) == [[0], [2]]


@each_strategy
def test_a_later_merge_unblocks_an_edge(strategy):
    # 1 -> 3 has a detour through 2 until 0 has joined 2 and 3.
    problem = make_problem([[], [], [0], [0, 1]], control={2: [1], 3: [2]})
    assert find_groups(problem, strategy) == [[0, 1, 2, 3]]


@each_strategy
def test_a_node_without_a_device_does_not_bridge_two(strategy):
    groups = find_groups(make_problem([[], [0], [1]], devices=["gpu0", "", "gpu1"]), strategy)
    assert groups in ([[0, 1], [2]], [[0], [1, 2]])


@each_strategy
@each_variant
def test_groups_are_valid_and_no_edge_is_left_to_contract(strategy, variant):
    for seed in range(100):
        problem = random_problem(seed, **VARIANTS[variant])
        groups = find_groups(problem, strategy)
        assert_valid(problem, groups, [node for node, kind in enumerate(problem.kinds) if kind is not None])
        graph = SlowGraph(problem, groups)
        assert not any(graph.can_contract(*edge) for edge in graph.data_edges), seed


@pytest.mark.parametrize("strategy", ["contraction", "forward"])
@each_variant
def test_matches_the_slow_version(strategy, variant):
    for seed, size in enumerate([30] * 60 + [200] * 3):
        problem = random_problem(seed, size, **VARIANTS[variant])
        assert find_groups(problem, strategy) == slow_contraction(problem, strategy == "forward"), seed


@pytest.mark.parametrize("variant", ["plain", "kinds", "devices"])
def test_matches_tf_trts_single_sweep_without_control_edges(variant):
    for seed in range(50):
        problem = random_problem(seed, 30, **VARIANTS[variant])
        assert find_groups(problem) == tf_trt_contraction(problem), seed


def test_pairwise_memory_is_linear():
    def peak(size):
        problem = make_problem(
            [[max(node - 2, 0), node - 1] if node else [] for node in range(size)], range(0, size, 20)
        )
        tracemalloc.start()
        try:
            find_groups(problem, "pairwise")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(16_000) < 16 * peak(2_000)  # Linear is 8 times, quadratic 64.


def test_groups_are_the_same_in_every_process():
    script = (
        "from tests.segment.reference import random_problem\n"
        "from tftrt_py.segment import STRATEGIES, find_groups, merge_independent\n"
        "problem = random_problem(1, 300, kinds='aab', devices=('', '', 'x', 'y'), control=0.1)\n"
        "for groups in [find_groups(problem, name) for name in STRATEGIES]:\n"
        "    print(groups, merge_independent(problem, groups))"
    )
    root = Path(__file__).parents[2]
    outputs = {
        subprocess.check_output([sys.executable, "-c", script], cwd=root, env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "123"
    }
    assert len(outputs) == 1


@each_strategy
def test_a_cycle_is_an_error(strategy):
    with pytest.raises(CycleError) as caught:
        find_groups(make_problem([[], [0], [1], [2]], control={1: [2]}), strategy)
    assert sorted(caught.value.nodes) == [1, 2]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="'fastest'; choose one of: contraction, forward, pairwise"):
        find_groups(make_problem([]), "fastest")
    with pytest.raises(ValueError, match="Node 1 reads -1"):
        make_problem([[], [-1]])
    with pytest.raises(ValueError, match="one entry per node"):
        Problem([[]], [], [0], [""])
