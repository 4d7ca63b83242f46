import tensorflow as tf

from tests.harness import Case, Input, check_converts, check_hands_back, ints, table_test

raw = tf.raw_ops

BANDS = [
    ((-1, 2), "RIGHT_LEFT"),
    ((-2, 1), "LEFT_RIGHT"),
    ((1, 3), "RIGHT_RIGHT"),
    ((-2, -1), "LEFT_LEFT"),
    (1, "RIGHT_LEFT"),
]


def first_versions(x):
    part = raw.MatrixDiagPart(input=x)
    return part, raw.MatrixDiag(diagonal=part), raw.MatrixSetDiag(input=x, diagonal=-part)


def second_versions(x):
    part = raw.MatrixDiagPartV2(input=x, k=[-1, 1], padding_value=7.0)
    square = raw.MatrixDiagV2(diagonal=part, k=[-1, 1], num_rows=-1, num_cols=-1, padding_value=8.0)
    return part, square, raw.MatrixSetDiagV2(input=x, diagonal=-part[:, 0], k=0)


def bands(x):
    for k, align in BANDS:
        part = tf.linalg.diag_part(x, k=k, padding_value=7, align=align)
        yield part
        yield (
            tf.linalg.diag(part, k=k, align=align),
            tf.linalg.diag(part, k=k, num_cols=5, padding_value=8, align=align),
        )


CONVERTS = [
    Case("first_versions", first_versions, [2, 3, 4]),
    Case("second_versions", second_versions, [2, 4, 3]),
    Case("bands", lambda x: list(bands(x)), [2, 3, 4]),
    Case("tensor_diagonal", lambda x: (raw.Diag(diagonal=x), raw.DiagPart(input=x)), [3, 3]),
    Case(
        "band_part",
        lambda x, n: [tf.linalg.band_part(x, *k) for k in ((-1, 0), (1, 2), (-1, -1), (n, -n))],
        [2, 70, 4],
        ints(1),
    ),
]
HANDS_BACK = [
    Case("band_too_wide", lambda x: tf.linalg.band_part(x, 4, 0), [3, 4]),
    Case("diagonal_too_short", tf.linalg.set_diag, [3, 4], Input((2,), dynamic_axes=(0,))),
]


test_converts = table_test(check_converts, CONVERTS)
test_hands_back = table_test(check_hands_back, HANDS_BACK, dynamic=True)


def test_sets_a_band():
    def set_bands(x):
        parts = [tf.linalg.diag_part(x, k=k, align=align) for k, align in BANDS]
        return [tf.linalg.set_diag(x, -part, k=k, align=a) for part, (k, a) in zip(parts, BANDS, strict=True)]

    # TensorFlow's shape function rejects this with dynamic shapes.
    check_converts(Case("set_bands", set_bands, [2, 3, 4]), ["static"])
