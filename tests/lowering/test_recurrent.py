import numpy as np
import pytest
import tensorflow as tf

from tests.harness import Case, check_converts, check_hands_back, given

RNG = np.random.default_rng(0)


def weights(**shapes):
    return {name: RNG.uniform(-1, 1, shape).astype("float32") for name, shape in shapes.items()}


LSTM = weights(w=(7, 16), wci=4, wcf=4, wco=4, b=16)
GRU = weights(w_ru=(7, 8), w_c=(7, 4), b_ru=8, b_c=4)
STATE = [2, 4]


def cell(**attrs):
    return lambda x, c, h: tf.raw_ops.LSTMBlockCell(x=x, cs_prev=c, h_prev=h, **LSTM, **attrs)


def block(op, outputs=range(7), **attrs):
    def run(n, x, c, h):
        results = op(seq_len_max=n, x=x, cs_prev=c, h_prev=h, **LSTM, **attrs)
        return [results[index] for index in outputs]

    return run


CONVERTS = [
    Case("cell", cell(cell_clip=-1), [2, 3], STATE, STATE),
    Case("cell_options", cell(use_peephole=True, cell_clip=0.5, forget_bias=0.3), [2, 3], STATE, STATE),
    Case("block", block(tf.raw_ops.BlockLSTM, use_peephole=True), given(5, "int64"), [5, 2, 3], STATE, STATE),
    Case("short_block", block(tf.raw_ops.BlockLSTMV2, (1, 6)), given(3, "int64"), [5, 2, 3], STATE, STATE),
    Case("gru", lambda x, h: tf.raw_ops.GRUBlockCell(x=x, h_prev=h, **GRU), [2, 3], STATE),
]


@pytest.mark.parametrize("case", CONVERTS, ids=str)
def test_matches_tensorflow(case):
    check_converts(case)


def test_a_length_beyond_the_input_is_handed_back():
    check_hands_back(Case("long", block(tf.raw_ops.BlockLSTM), given(6, "int64"), [5, 2, 3], STATE, STATE))
