"""The CPU engine's own rewrites: that each one applies, and that the answers are still TensorFlow's."""

from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.harness import Case, Input, assert_close, given
from tests.lowering.optimize.support import conv, weights
from tests.models import random
from tftrt_py.errors import Fallback
from tftrt_py.runtime import cpu
from tftrt_py.runtime.engine import Engine, Host
from tftrt_py.runtime.graphs import backend_graph
from tftrt_py.runtime.rows import largest_row_bytes
from tftrt_py.runtime.tuning import tune
from tftrt_py.runtime.tuning.tuner import Machine

MACHINE = Machine(threads=2, block=16)


@pytest.fixture(autouse=True)
def same_machine_everywhere(monkeypatch):
    monkeypatch.setattr(cpu, "_channel_block", lambda: MACHINE.block)


def batches(*shape):
    return Input(shape, dynamic_axes=(0,))


def run(case, feeds, dynamic=True, allocate=None):
    return Engine(*case.record(dynamic), Host(MACHINE.threads, cpu_only=True)).run(feeds, allocate)


def tuned(case, machine=MACHINE):
    """Checks the case with static and with dynamic shapes, and gives the graph for the dynamic ones."""
    for dynamic in (False, True):
        assert_close(run(case, case.feeds(), dynamic), case.run_tensorflow(case.feeds()), 1e-4)
    model = backend_graph(*case.record(True), "cpu")
    tune(model, machine)
    return model.graph


def ops_in(graph):
    return Counter(node.op_type for node in graph)


def kernels_in(graph):
    return [node.inputs[1].shape.numpy() for node in graph if node.op_type == "Conv"]


def depthwise(x):
    return tf.nn.depthwise_conv2d(x, weights(3, 3, x.shape[-1], 1) / 3, [1] * 4, "SAME")


def prelu(x, shape=None):
    return tf.nn.relu(x) - 2 * weights(*(shape or x.shape[-1:])) * tf.nn.relu(-x)


@pytest.mark.parametrize(
    "case",
    [
        Case("strided", lambda x: conv(x, 16, strides=2), batches(2, 9, 8, 3)),
        Case("scaled", lambda x: conv((x * 0.5 - weights(3)) / weights(3, low=0.5), 16), batches(2, 9, 8, 3)),
        Case("any_size", lambda x: conv(x - 1, 16, padding="VALID"), [2, 9, 8, 3]),
    ],
    ids=str,
)
def test_an_image_is_read_channels_last(case):
    graph = tuned(case)
    assert kernels_in(graph) == [(16, 1, 3, 9)] and ops_in(graph)["Transpose"] == 1


NARROW = [
    Case("along_rows", lambda x: tf.nn.conv2d(x, weights(3, 21, 8, 8), 1, "SAME") + weights(8), batches(2, 30, 61, 8)),
    Case("along_columns", lambda x: tf.nn.conv2d(x, weights(9, 3, 32, 1), (2, 1), "SAME"), batches(2, 75, 40, 32)),
    Case("filter", lambda x: tf.nn.conv1d(x, weights(128, 1, 1), 2, "VALID"), batches(2, 9001, 1)),
    Case("twice", lambda x: conv(tf.tanh(conv(x, 5, 9) / 9), 2, 9), batches(1, 50, 50, 5)),
]


@pytest.mark.parametrize("case", NARROW, ids=str)
def test_a_narrow_convolution_fills_its_block(case):
    assert all(kernel[0] > 8 for kernel in kernels_in(tuned(case)))


@pytest.mark.parametrize("case", NARROW, ids=str)
@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_its_zeros_never_spread_a_value_that_is_not_finite(case, odd):
    [x] = case.feeds()
    x.flat[x.size // 3] = odd
    with pytest.raises(Fallback, match="values"):
        run(case, [x])


def test_a_small_convolution_is_left_alone():
    assert kernels_in(tuned(Case("small", conv, batches(2, 6, 6, 8)))) == [(4, 8, 3, 3)]


def test_channels_are_padded_between_layers_and_cut_where_they_are_seen():
    def net(x):
        x = tf.nn.max_pool2d(prelu(conv(x, 28)), 2, 2, "VALID")
        return tf.nn.avg_pool2d(conv(x, 20), 2, 2, "VALID")

    graph = tuned(Case("net", net, batches(2, 8, 8, 8)))
    assert kernels_in(graph) == [(32, 8, 3, 3), (32, 1, 1, 1), (32, 1, 1, 1), (32, 32, 3, 3)]
    assert (ops_in(graph)["Pad"], ops_in(graph)["Slice"]) == (0, 1)


def test_an_input_is_padded_for_a_depthwise_convolution():
    case = Case("depthwise", lambda x: depthwise(x) + x, batches(2, 8, 8, 11))
    assert kernels_in(tuned(case)) == [(16, 1, 3, 3)]


def test_added_channels_bring_no_nan_where_tensorflow_has_none():
    case = Case("net", lambda x: conv(tf.nn.avg_pool2d(tf.tanh(conv(x, 11)), 2, 2, "VALID"), 16), batches(1, 8, 8, 16))
    [x] = case.feeds()
    x[0, 3, 3, 3] = np.inf
    assert_close(run(case, [x]), case.run_tensorflow([x]), 1e-4)


def test_an_infinity_in_the_repeated_channel_stays_one():
    case = Case("net", lambda x: tf.tanh(conv(tf.nn.max_pool2d(x, 2, 2, "VALID"), 16, 1)), batches(1, 4, 4, 12))
    [x] = case.feeds()
    x[0, 0, 0, -1] = np.inf
    assert_close(run(case, [x]), case.run_tensorflow([x]), 1e-4)


def test_shared_weights_stay_shared():
    kernel = weights(3, 3, 20, 20) / 9

    def net(x):
        for _ in range(3):
            x = tf.nn.avg_pool2d(tf.nn.conv2d(x, kernel, 1, "SAME"), 2, 1, "SAME")
        return x

    graph = tuned(Case("shared", net, batches(1, 4, 4, 20)))
    assert len({node.inputs[1] for node in graph if node.op_type == "Conv"}) == 2  # The first reads no padding.


def test_a_batch_may_become_empty_before_the_first_convolution():
    case = Case("empty", lambda x: conv(x[2:], 16, padding="VALID"), [2, 9, 8, 3])
    [one_row] = case.run_tensorflow([random(3, 9, 8, 3)], dynamic=True)  # oneDNN misshapes an empty result.
    assert run(case, case.feeds())[0].shape == one_row[:0].shape


def gated_sequence(x):
    for rate in (1, 4):
        padded = tf.pad(x, [[0, 0], [2 * rate, 0], [0, 0]])
        a, b = (tf.nn.conv1d(padded, weights(3, 64, 64) / n, 1, "VALID", dilations=rate) for n in (8, -9))
        x = x + tf.tanh(a) * tf.sigmoid(b) * weights(64)
    return tf.nn.conv1d(x, weights(5, 64, 128), 2, "SAME")


@pytest.mark.parametrize("sequence", [batches(2, 200, 64), [2, 200, 64]], ids=["fixed", "any_length"])
def test_a_sequence_with_few_channels_is_a_product(sequence):
    graph = tuned(Case("gated", gated_sequence, sequence))
    assert kernels_in(graph) == [*[(64, 64, 3)] * 4, (128, 64, 1, 5)]


PRELUS = [
    Case("blocked", lambda x: prelu(tf.nn.max_pool2d(x, 1, 2, "VALID")), batches(2, 5, 5, 16)),
    Case("for_each_position", lambda x: prelu(x, (5, 5, 16)), batches(2, 5, 5, 16)),
    Case("sequence", prelu, [2, 5, 7]),
]


@pytest.mark.parametrize("case", PRELUS, ids=str)
def test_prelu_is_spelled_out_and_keeps_what_is_not_finite(case):
    assert "PRelu" not in ops_in(tuned(case))
    [x] = case.feeds()
    x.flat[:8] = np.nan, np.inf, *[-np.inf] * 6
    if case.name == "blocked":  # Pooling has its own way with these.
        case = Case("alone", lambda x: tf.transpose(prelu(tf.transpose(x, [0, 2, 3, 1])), [0, 3, 1, 2]), [2, 16, 1, 5])
        x = x[:, :1].transpose(0, 3, 1, 2).copy()
    assert_close(run(case, [x], dynamic=False), case.run_tensorflow([x]))


@pytest.mark.parametrize("perm", [[0, 3, 2, 1], [0, 4, 3, 1, 2], [0, 2, 4, 1, 3]], ids=str)
def test_a_transpose_becomes_two_fast_ones(perm):
    shape = (2, 17, 18, 29, 3)[: len(perm)]
    assert ops_in(tuned(Case("turn", lambda x: tf.transpose(x, perm), batches(*shape))))["Transpose"] == 2


def test_a_broadcast_skips_a_last_axis_of_one():
    graph = tuned(Case("grey", lambda x, y: (2 - x) * y, [2, 9, 8, 1], [2, 1, 1, 1]))
    assert ops_in(graph)["Unsqueeze"]


ATTENTION = keras.layers.MultiHeadAttention(4, 3)
ATTENTION(*[tf.zeros([1, 2, 8])] * 2)
ATTENTION.set_weights([random(*w.shape, seed=seed) for seed, w in enumerate(ATTENTION.weights)])
TEXT, OTHER_TEXT = Input((2, 5, 8), low=-0.5, high=0.5), Input((2, 7, 8), low=-0.5, high=0.5)


def attend(x, y=None, mask=None, causal=False):
    return ATTENTION(x, x if y is None else y, attention_mask=mask, use_causal_mask=causal)


def by_hand(x, memory=None):
    sources = zip((x, *[x if memory is None else memory] * 2), (0, 0.1, -0.2), strict=True)
    q, k, v = (tf.reshape(y @ (weights(8, 8) + n), [-1, 5, 2, 4]) for y, n in sources)
    scores = tf.transpose(q, [0, 2, 1, 3]) @ tf.transpose(k, [0, 2, 3, 1]) / 2 + weights(2, 5, 5)
    return tf.transpose(tf.nn.softmax(scores) @ tf.transpose(v, [0, 2, 1, 3]), [0, 2, 1, 3])


ATTENTIONS = [
    (Case("self", attend, TEXT), "Attention"),
    (Case("causal", lambda x: attend(x, causal=True), TEXT), "Attention"),
    (Case("padded", lambda x, m: attend(x, mask=m[:, None]), TEXT, Input((2, 5), "bool")), "Attention"),
    (Case("by_hand", by_hand, batches(2, 5, 8)), "Attention"),
    (Case("cross", attend, TEXT, OTHER_TEXT), "MultiHeadAttention"),
    (Case("cross_masked", attend, TEXT, OTHER_TEXT, Input((2, 5, 7), "bool")), "MultiHeadAttention"),
]


@pytest.mark.parametrize("case, op", ATTENTIONS, ids=str)
def test_attention_is_one_op(case, op):
    found = ops_in(tuned(case))
    assert (found[op], found["Softmax"]) == (1, 0)


@pytest.mark.parametrize("case", [case for case, _ in ATTENTIONS], ids=str)
@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_attention_does_not_hide_a_nan(case, odd):
    feeds = case.feeds()
    feeds[case.name.startswith("cross")][0, 1, 2] = odd
    if case.name in ("causal", "padded", "cross_masked"):
        with pytest.raises(Fallback, match="values"):
            run(case, feeds)
    else:
        assert_close(run(case, feeds), case.run_tensorflow(feeds), 1e-4)


def test_a_row_that_is_masked_throughout_is_as_in_tensorflow():
    mask = np.arange(5) < np.reshape([[0, 1, 5, 0, 3]] * 2, (2, 5, 1))
    tuned(Case("masked", lambda x, m: attend(attend(x, mask=m) / 9, mask=m), TEXT, given(mask, "bool")))


def test_attention_may_broadcast_its_batch():
    tuned(Case("shared", by_hand, batches(3, 5, 8), Input((1, 5, 8), dynamic_axes=())))


@pytest.mark.parametrize(
    "function",
    [lambda x: attend(x[:, 5:], x), lambda x: attend(x, x[:, 5:]), lambda x: attend(x[:, 5:])],
    ids=["queries", "keys", "both"],
)
def test_attention_hands_back_a_length_of_zero(function):
    case, longer = Case("empty", function, TEXT), [random(2, 7, 8) / 4]
    assert_close(run(case, longer), case.run_tensorflow(longer, dynamic=True), 1e-4)
    with pytest.raises(Fallback):
        run(case, case.feeds())


def test_attention_stays_in_steps_if_its_heads_would_leave_threads_idle():
    assert ops_in(tuned(ATTENTIONS[0][0], Machine(threads=16, block=16)))["Softmax"] == 1


def classify(x):
    x = tf.nn.relu6(conv(tf.pad(x, [[0, 0], [1, 1], [0, 2], [0, 0]], "REFLECT"), 16))
    x = tf.concat([x * tf.sigmoid(tf.reduce_mean(x, (1, 2), keepdims=True)), x], 3)[:, 1:]
    return tf.nn.softmax(tf.reshape(x, [-1, np.prod(x.shape[1:])])[:, :40] @ weights(40, 3) / 40), x


@pytest.mark.parametrize("rows", [1, 3, 4, 11])
def test_a_large_batch_runs_in_parts(monkeypatch, rows):
    case = Case("classify", classify, batches(rows, 6, 6, 3))
    row_bytes = largest_row_bytes(backend_graph(*case.record(True), "cpu").graph)
    monkeypatch.setattr(cpu, "_CACHED_BYTES", 3 * row_bytes // MACHINE.threads)
    parts, whole = [], cpu.CpuEngine._run_whole
    monkeypatch.setattr(cpu.CpuEngine, "_run_whole", lambda e, x, a: parts.append(len(x[0])) or whole(e, x, a))
    for allocate in (None, lambda index, shape: np.empty(shape, np.float32)):
        assert_close(run(case, case.feeds(), allocate=allocate), case.run_tensorflow(case.feeds()), 1e-4)
    assert (len(parts), sum(parts)) == (2 * -(-rows // 3), 2 * rows)


MIXING_ROWS = {
    "mean": lambda x: x - tf.reduce_mean(x, 0, keepdims=True),
    "softmax": lambda x: tf.nn.softmax(x, 0),
    "join": lambda x: tf.concat([x, x], 0),
    "slice": lambda x: x[1:],
    "reverse": lambda x: x[::-1],
    "pad": lambda x: tf.pad(x, [[1, 0], [0, 0]]),
    "reshape": lambda x: tf.reshape(x, [-1, 8]),
    "gram": lambda x: tf.matmul(x, x, transpose_b=True),
    "pairs": lambda x: tf.reduce_sum(x[:, None] * x, 1),
    "sums": lambda x: tf.cumsum(x),
    "count": lambda x: x * tf.cast(tf.shape(x)[0], tf.float32),
    "constant": lambda x: x + weights(6, 4),
}


@pytest.mark.parametrize("name", MIXING_ROWS)
def test_a_batch_whose_rows_meet_runs_whole(monkeypatch, name):
    monkeypatch.setattr(cpu, "_CACHED_BYTES", 1)
    case = Case(name, MIXING_ROWS[name], batches(6, 4))
    assert_close(run(case, case.feeds()), case.run_tensorflow(case.feeds()))


def random_net(seed):
    def net(x):
        rng, seen = np.random.default_rng(seed), []
        for _ in range(rng.integers(2, 6)):
            size, depth = rng.choice([1, 2, 3, 7], 2).tolist(), int(rng.choice([1, 2, 3, 8, 10, 16, 28, 33]))
            kernel = weights(*size, x.shape[-1], depth) / np.sqrt(np.prod(size) * x.shape[-1])
            strides = rng.choice([1, 1, 1, 2], 2).tolist()
            padding = str(rng.choice(["SAME", "VALID"])) if min(x.shape[1:3]) > 15 else "SAME"
            x = tf.nn.conv2d(x, kernel, strides, padding)
            for step in rng.choice(12, rng.integers(5)):
                steps = [
                    prelu,
                    depthwise,
                    lambda x: x * tf.sigmoid(x),
                    lambda x: tf.concat([x, -x], 3),
                    lambda x: tf.pad(x, [[0, 0], [1, 0], [0, 1], [0, 0]])[:, :, 1:],
                    lambda x: x + tf.reduce_mean(x, (1, 2), keepdims=True),
                    tf.nn.relu,
                    lambda x: tf.nn.max_pool2d(x, 2, 1, "SAME"),
                    lambda x: tf.nn.avg_pool2d(x, 2, 1, "SAME"),
                    lambda x: x * 0.5 + weights(x.shape[-1]),
                    lambda x: tf.transpose(x, [0, 2, 1, 3]),
                    lambda x: seen.append(x) or x,
                ]
                x = steps[step](x)
        return [x, *seen]

    return Case(f"net_{seed}", net, batches(3, 64 + seed % 7, 81, [1, 3, 4, 8][seed % 4]))


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutional_nets(monkeypatch, seed):
    monkeypatch.setattr(cpu, "_CACHED_BYTES", 500_000)
    case = random_net(seed)
    assert_close(run(case, case.feeds(), seed % 3 > 0), case.run_tensorflow(case.feeds()), 1e-4)
