import random

import pytest

from tests.segment.reference import random_problem
from tftrt_py.segment import (
    CycleError,
    MissingInputError,
    OrderError,
    execution_order,
    last_uses,
    peak_bytes,
    validate_order,
)

GRAPH = {"x": "", "w": "", "a": "xw", "b": "a", "c": "ba", "z": "x"}


def order_of(fetches, graph=GRAPH, feeds=""):
    return "".join(execution_order(fetches, graph.__getitem__, feeds))


def test_leaves_out_what_the_fetches_do_not_need():
    assert order_of("cc") == "xwabc"


def test_a_feed_cuts_off_what_only_it_needs_and_an_unused_feed_is_left_out():
    assert order_of("c", feeds="az") == "abc"


def test_a_producer_that_is_needed_anyway_precedes_its_fed_consumer():
    assert order_of("bz", feeds="a") == "xabz"


def test_a_feed_may_stand_for_a_missing_node():
    assert order_of("b", {"b": "a"}, feeds="a") == "ab"
    assert order_of("b", {"b": "a", "a": "?"}, feeds="a") == "ab"


def test_random_graphs_get_a_valid_order_of_just_the_needed_nodes():
    for seed in range(200):
        rng, inputs = random.Random(seed), random_problem(seed).inputs
        fetches, feeds = rng.sample(range(40), 5), rng.sample(range(40), seed % 8)
        needed = set(fetches)
        for _ in inputs:
            needed |= {producer for node in needed if node not in feeds for producer in inputs[node]}
        order = execution_order(fetches, inputs.__getitem__, feeds)
        assert sorted(order) == sorted(needed)
        assert all(order.index(p) < order.index(node) for node in order for p in inputs[node] if p in needed)
        validate_order(order, inputs.__getitem__, feeds)
        assert execution_order(order, inputs.__getitem__, feeds) == order


def test_depth_is_no_limit():
    assert execution_order([50_000], lambda node: [node - 1] if node else []) == list(range(50_001))


@pytest.mark.parametrize("graph, cycle", [({"z": "a", "a": "c", "b": "a", "c": "b"}, "abc"), ({"z": "z"}, "z")])
def test_a_cycle_is_named_in_the_direction_of_its_edges(graph, cycle):
    with pytest.raises(CycleError, match=" -> ".join((cycle + cycle[0]).upper())) as caught:
        execution_order("z", graph.__getitem__, name_of=str.upper)
    assert caught.value.nodes == list(cycle)


def test_a_long_cycle_is_abridged():
    with pytest.raises(CycleError, match=r"11 -> \(988 more\) -> 0$") as caught:
        execution_order([0], lambda node: [(node - 1) % 1000])
    assert caught.value.nodes == list(range(1000))


def test_a_missing_input_is_named_with_its_consumer():
    graph = {"c": "b", "b": "a"}
    with pytest.raises(MissingInputError, match="'a' is an input of 'b'"):
        order_of("c", graph)
    nodes = {name: name.upper() for name in graph}
    with pytest.raises(MissingInputError, match="'a' is an input of 'b'"):
        execution_order("C", lambda node: (nodes[name] for name in graph[node.lower()]), name_of=str.lower)
    with pytest.raises(MissingInputError, match="'q' is fetched"):
        order_of("q")


@pytest.mark.parametrize(
    "order, feeds, message",
    [
        ("xx", "", "'x' is in the order twice"),
        ("zx", "", "'z' reads 'x', which does not come before it"),
        ("xa", "", "'a' reads 'w', which is not in the order"),
        ("ax", "a", "'a' reads 'x', which does not come before it"),
    ],
)
def test_validation_names_the_fault(order, feeds, message):
    with pytest.raises(OrderError, match=message):
        validate_order(order, GRAPH.__getitem__, feeds)


# Each step is (reads, writes). Nothing reads u.
STEPS = [("xx", "au"), ("a", "b"), ("ab", "c"), ("cw", "d")]
PLAN = (STEPS, lambda step: step[0], lambda step: step[1])


def test_last_uses():
    assert last_uses(*PLAN, keep="bd") == [["x", "u"], [], ["a"], ["c", "w"]]


@pytest.mark.parametrize(
    "sizes, keep, peak",
    [
        ({}, "d", 4),
        ({"u": 100}, "d", 103),
        ({"u": 100, "d": 100}, "d", 103),
        ({"u": 100, "d": 100}, "ud", 202),
    ],
)
def test_peak_bytes(sizes, keep, peak):
    assert peak_bytes(*PLAN, keep, lambda tensor: sizes.get(tensor, 1)) == peak
