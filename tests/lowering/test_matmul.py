import tensorflow as tf

from tests.harness import Case, Input, table

raw = tf.raw_ops
SIZES = dict(zip("abcde", (2, 3, 4, 5, 6), strict=True))


def einsum(equation, *shapes):
    shapes = shapes or [[SIZES[label] for label in term] for term in equation.split("->")[0].split(",")]
    return Case(equation, lambda *x: raw.Einsum(inputs=x, equation=equation), *shapes)


def integers(*shape):
    return Input(shape, "int32", -(2**20), 2**20)


def quantized(x, y):
    return raw.BatchMatMulV3(x=x, y=y, Tout=tf.int32, adj_y=True)


CONVERTS = [
    Case("int8", quantized, Input((2, 3, 70), "int8", -128, 128), Input((4, 70), "int8", -128, 128)),
    Case("int8_past_float32", quantized, Input((2, 2500), "int8", 120, 128), Input((3, 2500), "int8", 120, 128)),
    Case(
        "flips",
        lambda x, y: [tf.matmul(x, y, a, b) for a in (False, True) for b in (False, True)],
        [3, 3],
        [3, 3],
    ),
    Case("v1", lambda x, y: raw.BatchMatMul(x=x, y=y, adj_y=True), [2, 3, 4], [2, 5, 4]),
    Case("broadcast", lambda x, y: raw.BatchMatMulV2(x=x, y=y, adj_x=True), [2, 1, 4, 3], [3, 4, 5]),
    Case("v3", lambda x, y: raw.BatchMatMulV3(x=x, y=y, Tout=tf.float32), [2, 3, 4], [4, 5]),
    Case("float16", tf.matmul, Input((3, 4), "float16"), Input((4, 2), "float16")),
    Case("bfloat16", tf.matmul, Input((3, 4), "bfloat16"), Input((4, 2), "bfloat16")),
    Case("integers_wrap", tf.matmul, integers(2, 3, 4), integers(4, 5)),
    *map(einsum, ["abc,cde->abde", "aecd,abcd->acbe", "acbe,aecd->abcd", "abcd,cde->abe", "ab,cd->cadb"]),
    *map(einsum, ["a,a->", "ab,ab->ab", "abc,bd->a", "abc->ca", "aab,b->a", "aa->"]),
    einsum("...ab,...bcd->...adc", [2, 1, 2, 3], [4, 3, 2, 5]),
]
REFUSES = [
    (Case("deep_integers", tf.matmul, integers(2, 65), integers(65, 2)), "at most 64"),
    (Case("empty", tf.matmul, [2, 0], [0, 3]), "empty"),
    (einsum("a->aa"), "repeated in its output"),
]
HANDS_BACK = [einsum("abc,adc->abd", [1, 3, 4], [2, 5, 4])]  # A label that would broadcast.


@table(CONVERTS, HANDS_BACK, REFUSES)
def test_rules(check):
    check()
