import random

import pytest

from tests.segment.reference import SlowGraph, random_problem
from tftrt_py.segment.group_graph import GroupGraph
from tftrt_py.segment.problem import reverse_edges
from tftrt_py.segment.ranking import Ranking


@pytest.mark.parametrize("survey_every", [1, 25, 10_000])
def test_contracts_exactly_the_edges_without_a_detour(survey_every):
    """Edges come in any order here, and the landmarks are fresh, stale or absent."""
    for seed in range(25):
        problem = random_problem(seed, 100)
        slow, graph = SlowGraph(problem), GroupGraph(reverse_edges(problem.inputs), problem.order())
        find = graph.members.find
        for step, (source, target) in enumerate(random.Random(seed).choices(slow.edges, k=120), start=1):
            if step % survey_every == 0:
                graph._survey()
            if find(source) != find(target):
                refused = graph.contract(find(source), find(target)) is None
                assert refused == slow.has_detour(source, target), seed
                slow.labels = [find(node) for node in range(100)]
                assert all(graph.ranks[find(a)] < graph.ranks[find(b)] for a, b in slow.edges if find(a) != find(b))


@pytest.mark.parametrize("anchors", [[0], range(30)], ids=["crowded", "spread"])
def test_ranks_follow_the_moves(anchors):
    rng = random.Random(0)
    expected = list(range(30))
    ranking = Ranking(expected)
    for _ in range(2000):
        anchor, after = rng.choice(anchors), rng.random() < 0.5
        moved = [node for node in expected if node != anchor and rng.random() < 0.1]
        (ranking.move_after if after else ranking.move_before)(anchor, moved[::-1])
        expected = [node for node in expected if node not in moved]
        place = expected.index(anchor) + after
        expected[place:place] = moved
        assert [ranking.ranks[node] for node in expected] == sorted(set(ranking.ranks[:30]))
