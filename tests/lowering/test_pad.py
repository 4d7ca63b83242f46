import numpy as np
import tensorflow as tf

from tests.harness import (
    Case,
    check_converts,
    check_hands_back,
    given,
    ints,
    table_test,
)

PADS = [[1, 0], [2, 3]]


def every_mode(x, paddings):
    return [tf.pad(x, paddings, mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")]


CONVERTS = [
    Case("constant_paddings", lambda x: every_mode(x, PADS), [3, 4]),
    Case("fed_paddings", every_mode, [3, 4], given(PADS, "int32", dynamic_axes=())),
    Case(
        "filler",
        lambda x, v: (tf.pad(x, PADS, constant_values=v), tf.pad(x, PADS, constant_values=-np.inf)),
        [3, 4],
        [],
    ),
    Case("whole_mirror", lambda x: tf.pad(x, [[3, 3], [0, 4]], "SYMMETRIC"), [3, 4]),
]
HANDS_BACK = [
    Case("negative", lambda x, n: tf.pad(x, [[n, 0], [0, 0]]), [3, 4], ints(-1)),
    Case("wide_reflect", lambda x: tf.pad(x, [[3, 0], [0, 0]], "REFLECT"), [3, 4]),
    Case("wide_symmetric", lambda x: tf.pad(x, [[0, 4], [0, 0]], "SYMMETRIC"), [3, 4]),
]


def test_zero_padding_is_one_plain_pad():
    case = Case("zeros", lambda x: tf.raw_ops.PadV2(input=x, paddings=PADS, constant_values=0.0), [3, 4])
    [pad] = [node for node in case.lower(dynamic=True).graph if node.op_type != "Identity"]
    assert (pad.op_type, len(pad.inputs), len(pad.attributes)) == ("Pad", 2, 0)


test_converts = table_test(check_converts, CONVERTS)
test_hands_back = table_test(check_hands_back, HANDS_BACK, dynamic=True)
