import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.harness import Case, check_hands_back, given
from tests.lowering.optimize.support import check_becomes, randomized, weights

TOKENS = [2, 5, 6]


def mean(x, axis=-1):
    return tf.reduce_mean(x, axis, keepdims=True)


def from_moments(x):
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, [2], keepdims=True), weights(6), weights(1, 6), 1e-3)


def from_raw_moments(x):
    variance = tf.maximum(mean(x**2) - tf.square(mean(x)), 0)
    return (x - mean(x)) / tf.sqrt(variance + 1e-3)


LAYER_NORMS = {
    "keras": randomized(keras.layers.LayerNormalization(), TOKENS),
    "moments": from_moments,
    "raw_moments": from_raw_moments,
    "negated": lambda x: 1 - from_raw_moments(x) * 2,
}
GELUS = {
    "erfc": tf.nn.gelu,
    "tanh": lambda x: tf.nn.gelu(x, approximate=True),
    "erf": lambda x: x * (0.5 * (1 + tf.math.erf(x / 2**0.5))),
    "factored": lambda x: x * (0.5 + 0.5 * tf.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
}
LOOKALIKES = {
    "other_axis": lambda x: (x - mean(x, 1)) * tf.math.rsqrt(mean(tf.square(x - mean(x, 1)), 1) + 1e-3),
    "not_centred": lambda x: x * tf.math.rsqrt(mean(tf.square(x - mean(x))) + 1e-3),
    "other_slope": lambda x: 0.5 * x * (1 + tf.math.erf(x * 0.7)),
    "other_sign": lambda x: 0.5 * x * tf.math.erfc(x * 0.5**0.5),
}


@pytest.mark.parametrize("name", LAYER_NORMS)
def test_layer_norm(name):
    if name == "moments" and tf.__version__.startswith("2.18"):
        pytest.skip("TensorFlow's own fusion of this form fails")
    case = Case(name, lambda x: LAYER_NORMS[name](x), TOKENS)
    check_becomes(case, LayerNormalization=1, ReduceMean=0, Mul=0, Add=0)


def test_rms_norm():
    case = Case("rms", lambda x: x * tf.math.rsqrt(mean(tf.square(x)) + 1e-6) * weights(6), TOKENS)
    check_becomes(case, Pow=1, Div=1, Mul=1, Reciprocal=0)


@pytest.mark.parametrize("name", GELUS)
def test_gelu(name):
    check_becomes(Case(name, lambda x: GELUS[name](x + weights(6)), TOKENS), Gelu=1, Mul=0, Add=1)


def test_hard_swish():
    case = Case("hard", lambda x: [x * tf.nn.relu6(x + 3) / 6, keras.ops.hard_sigmoid(x * 2)], TOKENS)
    check_becomes(case, HardSwish=1, HardSigmoid=1, Clip=0)


def test_prelu():
    layer = randomized(keras.layers.PReLU(shared_axes=[1]), TOKENS)
    case = Case("prelu", lambda x: [layer(x), tf.nn.relu(x) + weights(6) * (x - abs(x)) * 0.5], TOKENS)
    check_becomes(case, PRelu=2, Relu=0)


def test_prelu_written_as_a_choice():
    def choices(x):
        return [tf.where(x > 0, x, weights(6) * x), tf.where(x < 0, x * 0.1, x), tf.where(x > 0, x, x * x)]

    check_becomes(Case("choices", choices, TOKENS), PRelu=2, Where=1)


def test_silu():
    check_becomes(Case("silu", tf.nn.silu, TOKENS), Sigmoid=1, Mul=1)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_left_alone(name):
    check_becomes(Case(name, LOOKALIKES[name], TOKENS), ("static",), LayerNormalization=0, Gelu=0)


ATTENTION = randomized(keras.layers.MultiHeadAttention(2, 3), TOKENS, TOKENS)
# With a row that is masked throughout.
MASK = np.random.default_rng(0).random((2, 5, 5)) < np.reshape([0.7, 0, 0.5, 1, 0.7], (5, 1))


def attend(query, memory, mask):
    return ATTENTION(query, memory, attention_mask=mask, return_attention_scores=True)[0]


masks_by_choosing = pytest.mark.skipif(
    tuple(map(int, keras.__version__.split(".")[:2])) < (3, 15),
    reason="older Keras adds its mask, which needs no rewrite",
)


@masks_by_choosing
def test_attention_adds_a_mask_that_is_computed_once():
    def function(x, mask):
        return attend(attend(x, x, mask) * 0.1, x, mask)

    case = Case("masked", function, TOKENS, given(MASK, "bool"), tolerance=1e-4)
    check_becomes(case, Softmax=2, Where=1)


@masks_by_choosing
def test_attention_hands_back_scores_that_are_not_finite():
    query = np.ones(TOKENS)
    query[:, 1] = np.nan
    check_hands_back(Case("nan", attend, given(query), TOKENS, given(MASK, "bool")))
