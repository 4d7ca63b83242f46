import numpy as np
import tensorflow as tf

from tests.harness import Case, Input, given, table

linalg = tf.linalg
SINGULAR = given([[1, 2], [2, 4]])
NEEDS_SWAPS = given([[[0, 2, 1], [0, 0, -3], [4, 1, 1]], [[1, 2, 0], [-3, 1, 1], [2, 5, 1]]])


def inverses(x):
    return linalg.inv(x), linalg.inv(x, adjoint=True), linalg.det(x), tuple(linalg.slogdet(x))


def solutions(x, y):
    forms = ((True, False), (False, False), (True, True))
    return linalg.solve(x, y), [linalg.triangular_solve(x, y, *form) for form in forms]


CONVERTS = [
    Case("inverses", inverses, NEEDS_SWAPS),
    Case("one_entry", inverses, given([[-2]])),
    Case("solutions", solutions, given([[2, 7, 1], [-3, 1, 1], [2, 5, 4]]), [3, 2]),
    Case("cholesky", linalg.cholesky, given([[[4, np.nan, 9], [1, 3, 9], [-1, 0.5, 2]]])),
]
HANDS_BACK = [
    Case("singular", linalg.inv, SINGULAR),
    Case("not_finite", linalg.det, given([[1, np.nan], [2, 4]])),
    Case("not_positive", linalg.cholesky, given([[1, 2], [2, 1]])),
    Case("broadcast", linalg.triangular_solve, given([np.eye(2)]), [3, 2, 1]),
]
REFUSES = [
    (Case("large", linalg.inv, [11, 11]), "at most 10 rows"),
    (Case("dynamic", linalg.det, Input((2, 2), dynamic_axes=(0, 1))), "must be static"),
]


@table(CONVERTS, HANDS_BACK, REFUSES)
def test_rules(check):
    check()
