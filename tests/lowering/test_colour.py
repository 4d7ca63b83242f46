import tensorflow as tf

from tests.harness import Case, Input, check_converts, check_hands_back, given, table_test

raw = tf.raw_ops

# Black, grey, and colours in which two channels tie.
TIES = given([[[0, 0, 0], [0.5, 0.5, 0.5], [1, 1, 0], [0, 1, 1], [1, 0, 1], [0.2, 0.2, 0.9]]])


def adjustments(x, amount):
    return (
        raw.AdjustContrastv2(images=x, contrast_factor=amount),
        [raw.AdjustHue(images=x, delta=delta) for delta in (amount, -0.7)],
        [raw.AdjustSaturation(images=x, scale=scale) for scale in (amount, 3.0)],
        raw.RGBToHSV(images=x),
        raw.HSVToRGB(images=x),
    )


CONVERTS = [
    Case("random", adjustments, Input((2, 4, 5, 3), low=0, high=1), given(0.4)),
    Case("ties", adjustments, TIES, given(0.25)),
]
HANDS_BACK = [Case("four_channels", tf.image.rgb_to_hsv, Input((2, 4), dynamic_axes=(1,)))]


test_converts = table_test(check_converts, CONVERTS)
test_hands_back = table_test(check_hands_back, HANDS_BACK, dynamic=True)
