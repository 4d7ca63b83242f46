"""Counts the lines of Python that run, which unlike time is the same on every run."""

import random
import sys

import pytest

from tests.segment.reference import make_problem
from tftrt_py.segment import STRATEGIES, find_groups, merge_independent

SHAPES = {
    "residual_chain": lambda node, size, rng: [node - 1, node - 1 - (node - 1) % 4],
    "fan_out": lambda node, size, rng: range(2, node, 2) if node == size - 1 else [0 if node % 2 else node - 1],
    "shared_input": lambda node, size, rng: [node - 1, 0],
    "long_edges": lambda node, size, rng: [rng.randrange(max(0, node - 50), node), rng.randrange(node)],
    "towers": lambda node, size, rng: [max(0, node - 8), max(0, node - 8 * rng.randint(1, node // 8 + 1))],
}


def lines_run(shape, size, strategy):
    rng = random.Random(0)
    inputs = [[], *(SHAPES[shape](node, size, rng) for node in range(1, size))]
    problem = make_problem(inputs, set(rng.sample(range(1, size), size // 20)))
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        merge_independent(problem, find_groups(problem, strategy))
    finally:
        sys.settrace(previous)
    return lines


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("shape", SHAPES)
def test_work_is_nearly_linear(shape, strategy):
    assert lines_run(shape, 10_000, strategy) < 20 * lines_run(shape, 1_000, strategy)
