import tensorflow as tf

from tests.harness import Case, Input, check_converts, check_hands_back, check_refuses, given, table_test

raw = tf.raw_ops


def scores(*shape, dynamic_axes=None):
    return Input(shape, low=0, high=1, dynamic_axes=dynamic_axes)


def every_version(boxes, scores, iou):
    common = {"boxes": boxes, "scores": scores, "max_output_size": 12}
    limits = {**common, "iou_threshold": iou, "score_threshold": 0.6}
    return (
        raw.NonMaxSuppression(**common, iou_threshold=0.3),
        raw.NonMaxSuppressionV2(**common, iou_threshold=iou),
        raw.NonMaxSuppressionV3(**limits),
        [raw.NonMaxSuppressionV4(**limits, pad_to_max_output_size=pad) for pad in (False, True)],
        raw.NonMaxSuppressionV5(**limits, soft_nms_sigma=0.0, pad_to_max_output_size=True),
    )


def combined(boxes, scores):
    return [
        tuple(tf.image.combined_non_max_suppression(boxes, scores, 3, total, 0.2, 0.4, pad, clip_boxes=pad))
        for total, pad in ((5, False), (40, False), (40, True))
    ]


def classic(name, function, *inputs):
    return Case(name, function, *inputs, flavour="classic")


def fixed_boxes(count):
    return Input((count, 4), dynamic_axes=())


CONVERTS = [
    Case("looped", every_version, fixed_boxes(30), scores(30), given(0.2)),
    Case("looped_ties", every_version, fixed_boxes(5), given([0.7, 0.9, 0.7, 0.9, 0.6]), given(0.0)),
    classic("every_version", every_version, [20, 4], scores(20, dynamic_axes=(0,)), given(0.2)),
    classic("nothing_passes", every_version, [3, 4], given([0.1, 0.1, 0.1]), given(0.2)),
    classic("shared_boxes", combined, Input((2, 9, 1, 4), dynamic_axes=(0, 1)), scores(2, 9, 3)),
    classic("boxes_by_class", combined, Input((2, 9, 3, 4), dynamic_axes=(0, 1)), scores(2, 9, 3)),
]
HANDS_BACK = [
    classic("bad_threshold", every_version, [5, 4], scores(5), given(1.5)),
    classic("too_many_candidates", every_version, [5001, 4], scores(5001), given(0.5)),
]


def test_refuses_on_rtx():
    check_refuses(Case("rtx", every_version, [300, 4], scores(300), given(0.5)), "RTX has no NonMaxSuppression")


def test_refuses_soft_suppression():
    def soft(boxes, scores):
        return tf.image.non_max_suppression_with_scores(boxes, scores, 3, soft_nms_sigma=0.5)

    check_refuses(classic("soft", soft, [5, 4], scores(5)), "no soft suppression")


test_converts = table_test(check_converts, CONVERTS)
test_hands_back = table_test(check_hands_back, HANDS_BACK, dynamic=True)
