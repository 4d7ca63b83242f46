import tensorflow as tf

from tests.harness import Case, Input, check_converts, check_hands_back, given, ints, table_test

raw = tf.raw_ops


def there_and_back(x, block, margins):
    batched = raw.SpaceToBatchND(input=x, block_shape=block, paddings=margins)
    return batched, raw.BatchToSpaceND(input=batched, block_shape=block, crops=margins)


def dilation_blocks(x):
    """The paddings depend on the size of the image, as in a dilated convolution."""
    return there_and_back(x, [2, 3], tf.required_space_to_batch_paddings(tf.shape(x)[1:3], [2, 3])[0])


def square_blocks(x):
    batched = raw.SpaceToBatch(input=x, paddings=[[1, 1], [0, 2]], block_size=2)
    return batched, raw.BatchToSpace(input=batched, crops=[[0, 1], [2, 0]], block_size=2)


def depth(x):
    return tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(x, 2)


def patches(x):
    settings = [((2, 2), (2, 2), (1, 1)), ((3, 2), (1, 2), (2, 1)), ((1, 3), (3, 1), (1, 2))]
    return [
        tf.image.extract_patches(x, *([1, *pair, 1] for pair in setting), padding)
        for setting in settings
        for padding in ("SAME", "VALID")
    ]


CONVERTS = [
    Case("depth", depth, [2, 4, 6, 8]),
    Case("depth_int32", depth, Input((2, 4, 6, 8), "int32", 0, 999)),
    Case("one_block_axis", lambda x: there_and_back(x, [3], [[1, 0]]), [2, 5]),
    Case(
        "three_block_axes",
        lambda x: there_and_back(x, [2, 1, 2], [[0, 0], [1, 0], [0, 1]]),
        [1, 2, 2, 3, 2, 2],
    ),
    Case(
        "fed_blocks",
        there_and_back,
        [2, 3, 4, 2],
        ints([2, 2]),
        given([[1, 0], [0, 2]], "int32", dynamic_axes=()),
    ),
    Case("dilation_blocks", dilation_blocks, [2, 5, 7, 3]),
    Case("square_blocks", square_blocks, [2, 4, 6, 3]),
    Case("patches", patches, [2, 7, 6, 3]),
]
HANDS_BACK = [
    Case("uneven_blocks", lambda x: there_and_back(x, [2], [[0, 0]]), [2, 5, 3]),
    Case("crops_too_much", lambda x: tf.batch_to_space(x, [2], [[3, 2]]), [2, 2, 3]),
]


test_converts = table_test(check_converts, CONVERTS)
test_hands_back = table_test(check_hands_back, HANDS_BACK, dynamic=True)
