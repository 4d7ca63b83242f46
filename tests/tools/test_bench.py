import pytest

import tftrt_py
from tests.tools.models import pair, rows


def test_each_distinct_shape_is_timed_on_the_engine():
    result = tftrt_py.bench(*pair(), [rows(2), rows(2, seed=1), rows(5)], seconds=0)
    assert result.failure is None
    assert [case.shapes for case in result.measurements] == [{"x": [2, 24]}, {"x": [5, 24]}]
    case = result.measurements[1]
    assert case.engines[0].calls == case.converted.calls == case.original.calls == 10
    assert case.speedup == case.original.p50_ms / case.converted.p50_ms
    assert case.converted.p50_ms <= case.converted.p90_ms <= case.converted.p99_ms
    assert case.converted.examples_per_second == pytest.approx(5e3 / case.converted.mean_ms)


@pytest.mark.parametrize("how, shape", [({"batch_size": 7}, [7, 24]), ({"shapes": {"x:0": [[3, 24]] * 3}}, [3, 24])])
def test_random_inputs_take_the_size_that_is_asked_for(how, shape):
    assert tftrt_py.bench(*pair(), seconds=0, **how).measurements[0].shapes == {"x": shape}


def test_a_fallback_gets_no_speedup():
    result = tftrt_py.bench(*pair(), [rows(0)], seconds=0)
    assert result.to_dict()["measurements"][0]["speedup"] is None
    assert "fell back" in result.failure
    assert "10 fallbacks because an input is empty" in str(result)
