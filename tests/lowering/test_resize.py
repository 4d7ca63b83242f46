import numpy as np
import pytest
import tensorflow as tf

from tests.harness import (
    Case,
    Input,
    assert_close,
    check_converts,
    check_hands_back,
    given,
    ints,
    table_test,
)
from tftrt_py.runtime.engine import Engine

raw = tf.raw_ops

SIZES = [(10, 14), (3, 11), (1, 2)]
CONVENTIONS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
BOXES = given([[0, 0, 1, 1], [0.8, 0.1, 0.15, 0.7], [-0.2, 0.3, 0.6, 1.3]])
IMAGE = [2, 5, 7, 3]


def every_size(op, conventions=CONVENTIONS):
    return lambda x: [op(images=x, size=size, **convention) for size in SIZES for convention in conventions]


def every_op(x, size):
    ops = (raw.ResizeBilinear, raw.ResizeNearestNeighbor, raw.ResizeBicubic, raw.ResizeArea)
    return [op(images=x, size=size) for op in ops]


def every_kernel(x):
    kernels = (
        "lanczos1",
        "lanczos3",
        "lanczos5",
        "gaussian",
        "box",
        "triangle",
        "keyscubic",
        "mitchellcubic",
    )
    return [
        raw.ScaleAndTranslate(
            images=x,
            size=[9, 4],
            scale=[1.7, 0.45],
            translation=[1.2, -0.3],
            kernel_type=kernel,
            antialias=i % 3 != 1,
        )
        for i, kernel in enumerate(kernels)
    ]


def crops(x, boxes, owners):
    return [
        tf.image.crop_and_resize(x, boxes, owners, size, method, extrapolation_value=9)
        for size, method in (((3, 4), "bilinear"), ((1, 5), "bilinear"), ((4, 1), "nearest"))
    ]


CONVERTS = [
    Case("bilinear", every_size(raw.ResizeBilinear), IMAGE),
    Case("nearest", every_size(raw.ResizeNearestNeighbor), IMAGE),
    Case("bicubic", every_size(raw.ResizeBicubic), IMAGE),
    Case("area", every_size(raw.ResizeArea, CONVENTIONS[:2]), IMAGE),
    Case("fed_size", every_op, IMAGE, ints([4, 9])),
    Case("doubled_uint8", lambda x: every_op(x, tf.shape(x)[1:3] * 2), Input(IMAGE, "uint8", 0, 255)),
    Case("kernels", every_kernel, IMAGE),
    Case("antialias", lambda x: tf.image.resize(x, [3, 2], antialias=True), IMAGE),
    Case("crop_and_resize", crops, IMAGE, BOXES, given([1, 0, 1], "int32", dynamic_axes=(0,))),
]
HANDS_BACK = [
    Case("empty_size", every_op, IMAGE, ints([0, 9])),
    Case("no_such_image", crops, IMAGE, BOXES, ints([1, 0, 2])),
]


@pytest.mark.parametrize("convention", CONVENTIONS, ids=str)
def test_nearest_picks_the_same_pixel_at_every_size(convention):
    case = Case(
        "rows",
        lambda x, size: raw.ResizeNearestNeighbor(images=x, size=size, **convention),
        [1, 2, 1, 1],
        ints([2, 1]),
    )
    engine = Engine(*case.record(dynamic=True))
    for size, new in np.random.default_rng(0).integers(1, 200, (150, 2)):
        feeds = [np.arange(size, dtype=np.float32).reshape(1, -1, 1, 1), np.array([new, 1], np.int32)]
        assert_close(engine.run(feeds), case.run_tensorflow(feeds, dynamic=True))


test_converts = table_test(check_converts, CONVERTS)
test_hands_back = table_test(check_hands_back, HANDS_BACK, dynamic=True)
