import numpy as np
import pytest
import tensorflow as tf

from tests.harness import Case, check_converts, check_hands_back, check_refuses, given

raw = tf.raw_ops
# Eighths land on the ties of the ranges whose step is a quarter.
DATA = given(np.concatenate([np.arange(-30, 30) / 8, np.linspace(-2.9, 3.3, 60)]).reshape(10, 4, 3))
RANGES = [(-1.0, 2.75), (0.3, 2.0), (-2.0, -0.1), (-1.875, 1.875)]
LOWS, HIGHS = [-1.0, 0.0, -2.0], [2.75, 0.0, 0.5]


def fake_quants(x):
    return [
        op(inputs=x, min=low, max=high, num_bits=bits, narrow_range=bits == 8)
        for op in (raw.FakeQuantWithMinMaxArgs, raw.FakeQuantWithMinMaxVars)
        for low, high in RANGES
        for bits in (4, 8)
    ]


def with_vars(x, low, high):
    return raw.FakeQuantWithMinMaxVars(inputs=x, min=low, max=high)


def per_channel(x, low=LOWS, high=HIGHS):
    return raw.FakeQuantWithMinMaxVarsPerChannel(inputs=x, min=low, max=high, num_bits=4)


def quantized(x, low=-2.0, high=1.0, op=raw.QuantizeAndDequantizeV2, **attrs):
    return op(input=x, input_min=low, input_max=high, **{"range_given": True, "num_bits": 4, **attrs})


def versions(x):
    ops = (raw.QuantizeAndDequantizeV2, raw.QuantizeAndDequantizeV3, raw.QuantizeAndDequantizeV4)
    return [quantized(x, op=op, range_given=is_given) for op in ops for is_given in (True, False)]


def options(x):
    return [
        quantized(x, round_mode="HALF_UP"),
        quantized(x, narrow_range=True),
        quantized(x, 0.0, 3.75, signed_input=False),
        quantized(x, 0.0, 0.0),
        quantized(x, [-1.0, -2, 0, -3], [2.0, 1, 1, 3], raw.QuantizeAndDequantizeV3, axis=1),
        quantized(x, [0.0] * 4, [0.0] * 4, axis=1, range_given=False),
    ]


CONVERTS = [
    Case("fake_quants", fake_quants, DATA),
    Case("unset_range", lambda x: with_vars(x, 0.0, 0.0), DATA),
    Case("fed_range", lambda *x: (with_vars(*x), quantized(*x)), DATA, given(-1.3), given(2)),
    Case("per_channel", per_channel, DATA),
    Case("fed_per_channel", per_channel, DATA, given(LOWS), given(HIGHS)),
    Case("versions", versions, DATA),
    Case("options", options, DATA),
]


@pytest.mark.parametrize("case", CONVERTS, ids=str)
def test_matches_tensorflow(case):
    check_converts(case)


def test_a_range_that_is_backwards_is_left_to_tensorflow():
    check_hands_back(Case("fed", quantized, DATA, given(1), given(-1)))
    check_refuses(Case("constant", lambda x: quantized(x, 1.0, -1.0), DATA), "range is empty")
