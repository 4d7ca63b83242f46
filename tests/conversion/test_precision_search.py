import math

import numpy as np
import pytest

from tftrt_py.conversion.precision.cuts import CUTS
from tftrt_py.conversion.precision.meter import squared_error
from tftrt_py.conversion.precision.search import fewest_to_raise, rank


def test_finds_the_few_harmful_layers_of_many_in_few_trials():
    harm, trials = {17: 1.0, 400: math.inf, 901: 0.3}, []

    def error(layers):
        trials.append(layers)
        return sum(harm.get(layer, 1e-5) for layer in layers)

    ranked = rank(list(range(1000)), error, allowed=0.02, trials=100)
    assert ranked[:3] == [400, 17, 901] and sorted(ranked) == list(range(1000))
    assert fewest_to_raise(ranked, lambda rest: error(rest) < 0.02) == 3
    assert len(trials) < 70


def test_ranking_stops_at_its_budget():
    trials = []
    ranked = rank(list(range(1000)), lambda layers: trials.append(layers) or len(layers), 0, trials=10)
    assert len(trials) <= 12 and sorted(ranked) == list(range(1000))


def test_raises_everything_if_nothing_less_holds():
    assert fewest_to_raise("abc", lambda rest: False) == 3


@pytest.mark.parametrize("method", CUTS)
def test_each_method_clips_a_long_tail_and_keeps_a_flat_range(method):
    sizes = np.abs(np.random.default_rng(0).laplace(size=2_000_000))
    counts, edges = np.histogram(sizes, 2048, (0, 40))
    counts[-1] += 1
    assert 5 < edges[CUTS[method](counts)] < 20
    assert CUTS[method](np.full(2048, 100)) > 2000


@pytest.mark.parametrize(
    "got, want, error",
    [
        ([1.0, np.nan], [1.0, 2.0], math.inf),
        ([1.0, 2.0], [1.0, np.inf], math.inf),
        ([3.0, np.nan, -np.inf], [1.0, np.nan, -np.inf], 4),
        ([1.0], [1.0, 2.0], math.inf),
        ([1, 2, 9], [1, 2, 3], 1),
    ],
)
def test_the_error_of_odd_outputs(got, want, error):
    assert squared_error(np.array(got), np.array(want))[0] == error
