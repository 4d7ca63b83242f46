import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf
from keras import layers

from tests.harness import Case, Input, assert_close, check_converts, given
from tftrt_py.errors import Fallback
from tftrt_py.runtime.engine import Engine

SEQUENCE = Input((4, 6, 3))
# Padded on the right, on the left, in the middle, and all through.
MASK = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1], [0] * 6], bool)
STATE = Input((4, 5))


def case(name, layer, *inputs, masked=False):
    """The layer is made on first use, with random weights in place of its zero biases."""
    rng = np.random.default_rng(0)
    made = []

    def call(x, *rest):
        if not made:
            with tf.init_scope():
                made.append(layer())
                made[0].build(x.shape)
                made[0].set_weights([rng.uniform(-0.7, 0.7, w.shape) for w in made[0].weights])
        mask, states = (rest[-1], rest[:-1]) if masked else (None, rest)
        return made[0](x, mask=mask, initial_state=list(states) or None)

    return Case(name, call, *(inputs or [SEQUENCE]), *([given(MASK, "bool", (0, 1))] if masked else []))


def ops_of(case):
    return {node.op_type for node in ir.traversal.RecursiveGraphIterator(case.lower(dynamic=True).graph)}


EVERYTHING = {"return_sequences": True, "return_state": True}
FUSED = [
    case("lstm", lambda: layers.LSTM(5, **EVERYTHING), SEQUENCE, STATE, STATE),
    case("lstm_last", lambda: layers.LSTM(5, use_bias=False, go_backwards=True)),
    case("gru", lambda: layers.GRU(5, **EVERYTHING), SEQUENCE, STATE),
    case("gru_reset_before", lambda: layers.GRU(5, reset_after=False)),
    case("masked_gru", lambda: layers.GRU(5, **EVERYTHING), SEQUENCE, STATE, masked=True),
    case("masked_lstm_last", lambda: layers.LSTM(5), masked=True),
    case("masked_both_ways", lambda: layers.Bidirectional(layers.LSTM(5, return_sequences=True)), masked=True),
]
LOOPS = [
    case("simple", lambda: layers.SimpleRNN(5, return_sequences=True)),
    case("other_activation", lambda: layers.LSTM(5, activation="softsign")),
    case("other_gate", lambda: layers.GRU(5, recurrent_activation="tanh")),
    case("masked_cell_state", lambda: layers.LSTM(5, **EVERYTHING), masked=True),
    case("stacked_cells", lambda: layers.RNN([layers.LSTMCell(4), layers.GRUCell(5)])),
    case(
        "convolutional",
        lambda: layers.ConvLSTM2D(2, 3, padding="same"),
        Input((2, 3, 4, 4, 2), dynamic_axes=(0, 1)),
    ),
]


@pytest.mark.parametrize("case", FUSED, ids=str)
def test_a_standard_cell_is_one_op(case):
    check_converts(case)
    assert "Loop" not in ops_of(case)


@pytest.mark.parametrize("case", LOOPS, ids=str)
def test_any_other_cell_is_a_loop(case):
    check_converts(case, shapes=["dynamic"])
    assert not ops_of(case) & {"LSTM", "GRU"}


@pytest.mark.parametrize("case", [FUSED[0], FUSED[2]], ids=str)
def test_extreme_values_and_other_sizes(case):
    rng = np.random.default_rng(1)
    x, *states = (rng.normal(size=(5, 9, 3) if a.ndim == 3 else (5, 5)).astype("float32") for a in case.feeds())
    x[2] *= 1e4
    states[-1][3] *= 1e3
    feeds = [x, *states]
    engine = Engine(*case.record(dynamic=True))
    assert_close(engine.run(feeds), case.run_tensorflow(feeds, dynamic=True))
    x[0, 4, 0] = np.nan
    with pytest.raises(Fallback):
        engine.run(feeds)
