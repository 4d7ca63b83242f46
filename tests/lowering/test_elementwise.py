"""Unary, binary and special functions, division and bit operations."""

from importlib.metadata import version

import numpy as np
import pytest
import tensorflow as tf

from tests.harness import Case, Input, check_converts, given, table
from tftrt_py.runtime.engine import Engine

raw = tf.raw_ops
INF, NAN = np.inf, np.nan
CORNERS = [[0.0, -0.0, 0.5, -0.5, 1.5, 2.5], [-2.5, 1.0, -1.0, INF, -INF, NAN]]
ANY_FLOAT = "Abs Neg Sign Square Round Ceil Floor Exp Sigmoid Tanh Erf Erfc Expm1 Atan Asinh Sinh Cosh"
KEEPS_NAN = ANY_FLOAT.replace("Erf Erfc ", "") if version("onnxruntime").startswith("1.23") else ANY_FLOAT
SMALL_FLOAT = "Sin Cos Tan Asin Acos Atanh Log Log1p Sqrt Rsqrt Reciprocal Inv"
PLAIN = "Add AddV2 Sub Mul Maximum Minimum"
DIVISIONS = "Div TruncateDiv FloorDiv FloorMod"
BITS = "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift"


def each(names):
    return lambda *inputs: [getattr(raw, op)(**dict(zip("xy", inputs, strict=False))) for op in names.split()]


def extremes(dtype):
    limits = np.iinfo(dtype)
    return given([[limits.min, limits.max, limits.min + 5], [limits.max - 6, 0, 77]], dtype)


def signs(dtype):
    return given([[7], [-7], [6], [-6], [0]], dtype), given([2, -2, 3, -3, -1], dtype)


def shape_arithmetic(x):
    rows, columns = tf.shape(x)[0], tf.shape(x)[1]
    half = (rows - 1) // 2 + 1
    return tf.reshape(x, [half, -1]), tf.zeros([rows // 2, -rows % 3 + tf.maximum(columns, 1)]) + x[0, 0]


def around_powers_of_two():
    powers = (2.0 ** np.arange(-125, 128)).astype(np.float32)
    ends = [0, INF, np.finfo(np.float32).max, np.finfo(np.float32).tiny, 0.3, 1e10]
    sizes = np.concatenate([powers, np.nextafter(powers, 0), np.nextafter(powers, INF), ends])
    return given([sizes, -sizes])


def sign_bit(x):
    return tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32) if x.dtype.is_floating else x, tf.int32.min) < 0


CONVERTS = [
    Case("bitcast", lambda x: tf.bitcast(x, tf.int32), around_powers_of_two()),
    Case("sign_bit", sign_bit, given(np.resize([0.0, -0.0, 2, -INF], (2, 5000)))),
    Case("integer_sign_bit", sign_bit, extremes("int32")),
    Case("corners", each(f"{KEEPS_NAN} {SMALL_FLOAT} Acosh Rint IsNan IsInf IsFinite"), given(CORNERS)),
    Case("acosh", each("Acosh"), Input((2, 3), low=1)),
    *(
        Case(f"unary_{t}", each(f"{ANY_FLOAT} {SMALL_FLOAT} IsNan IsInf IsFinite"), Input((3, 4), t, 0.1, 0.9))
        for t in ("float32", "float16", "bfloat16")
    ),
    *(Case(f"unary_{t}", each("Abs Neg Sign Square Invert"), extremes(t)) for t in ("int8", "int32", "int64")),
    # TensorFlow 2.18 rounds every integer to 0.
    Case("round_integers", each("Round Neg" if tf.raw_ops.Round(x=3) else "Neg"), Input((3,), "int32")),
    Case("gamma", each("Lgamma Digamma"), Input((8, 8), low=-6, high=30)),
    *(
        Case(
            f"binary_{t}",
            each(f"{PLAIN} SquaredDifference RealDiv Pow Atan2 DivNoNan MulNoNan Xdivy Xlogy Xlog1py"),
            Input((2, 1, 4), t, 0.5),
            Input((3, 1), t, 0.5),
        )
        for t in ("float32", "float16", "bfloat16")
    ),
    Case(
        "binary_corners",
        each(f"{PLAIN} RealDiv Pow Atan2 MulNoNan Xlogy Xlog1py"),
        given(np.reshape(CORNERS, (-1, 1))),
        given(np.ravel(CORNERS)),
    ),
    Case("no_nan", each("DivNoNan Xdivy"), given([[0], [2], [-3]]), given([0, -0.0, 4])),
    *(Case(f"wraps_{t}", each(PLAIN), extremes(t), given([3, 100, 1], t)) for t in ("uint8", "int32", "int64")),
    *(Case(f"signs_{t}", each(f"{DIVISIONS} Mod TruncateMod"), *signs(t)) for t in ("float32", "int32", "int64")),
    *(Case(f"signs_{t}", each(DIVISIONS), *signs(t)) for t in ("float16", "int8")),
    Case("floor_div_extremes", lambda x: (x // 7, x // -7, x % 7), extremes("int64")),
    Case("integer_power", each("Pow"), given([[3], [-2], [0]], "int64"), given([0, 1, 39, 63], "int64")),
    *(
        Case(f"bits_{t}", each(BITS), extremes(t), given([[1, 70, 31], [5, 0, np.iinfo(t).min + 9]], t))
        for t in ("uint8", "int8", "int32", "int64")
    ),
    Case("add_n", lambda *x: (tf.add_n(x), raw.AccumulateNV2(inputs=x, shape=[2, 3])), *[[2, 3]] * 3),
    Case("bias", lambda x, y: [tf.nn.bias_add(x, y, f) for f in ("NHWC", "NCHW")], [2, 3, 4, 3], [3]),
    Case("bias_v1", lambda x, y: raw.BiasAddV1(value=x, bias=y), [2, 3], [3]),
    Case(
        "clip",
        lambda x, y: [
            raw.ClipByValue(t=x, clip_value_min=low, clip_value_max=high)
            for low, high in [(-1.0, 1.0), (1.0, -1.0), (y, 2.0), (y, y + 1)]
        ],
        [2, 3],
        [2, 3],
    ),
    Case("cross", tf.linalg.cross, [2, 3], [2, 3]),
    Case("scalars", each(f"{PLAIN} FloorMod Atan2"), [], []),
    Case("empty", each(PLAIN), Input((0, 3), dynamic_axes=()), [3]),
    Case("shape_arithmetic", shape_arithmetic, [4, 3]),
]
HANDS_BACK = [
    Case("bits_of_nan", sign_bit, given([1, NAN])),
    Case("zero_divisor", each("FloorDiv"), given([4], "int32"), given([0], "int32")),
    Case("quotient_overflows", each("FloorMod"), given([-(2**31)], "int32"), given([-1], "int32")),
    Case("negative_exponent", each("Pow"), given([4], "int32"), given([-1], "int32")),
    Case("pole", each("Lgamma"), given([-2])),
    Case("add_n_does_not_broadcast", lambda *x: tf.add_n(x), [2, 3], [1, 3]),
]
REFUSES = [
    (Case("float64", each("Add"), Input((2,), "float64"), Input((2,), "float64")), "float64"),
    (Case("large_bits", each("BitwiseOr"), Input((5000,), "int32"), Input((), "int32")), "too large"),
]


@table(CONVERTS, HANDS_BACK, REFUSES)
def test_rules(check):
    check()


TINY = np.geomspace(1e-30, 0.9, 200)


@pytest.mark.parametrize(
    ("op", "points"), [("Erfc", np.linspace(-6, 9, 400)), ("Log1p", [TINY, -TINY]), ("Expm1", [TINY, -TINY])]
)
def test_small_results_keep_their_digits(op, points):
    case = Case(op, each(op), given(points))
    [got] = Engine(*case.record()).run(case.feeds())
    np.testing.assert_allclose(got, case.run_tensorflow(case.feeds())[0], rtol=2e-5)


def test_gelu_is_found_through_erfc():
    case = Case("gelu", lambda x: 0.5 * x * tf.math.erfc(-x * 0.5**0.5), [2, 3])
    check_converts(case)
    assert "Exp" not in {node.op_type for node in case.lower().graph}
