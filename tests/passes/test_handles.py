import pytest
import tensorflow as tf

from tests.harness import Case
from tftrt_py.graph.ir import Element
from tftrt_py.passes.handles import common_element

F32 = "float32"


def blank(shape):
    return Element(F32, shape, unset=True, declared=shape)


@pytest.mark.parametrize(
    "a, b, common",
    [
        (blank(None), Element(F32, (2, 3)), Element(F32, (2, 3))),
        (Element(F32, (2, 3)), Element(F32, (4, 3)), Element(F32, (None, 3))),
        (blank((3,)), Element(F32, (4,), declared=(3,)), Element(F32, (None,), declared=(3,))),
        (blank((3,)), blank((4,)), None),
        (blank(None), Element("int32", (3,)), None),
    ],
)
def test_the_common_element_describes_both_lists(a, b, common):
    assert common_element(a, b) == common_element(b, a) == common


def test_a_read_has_the_shape_of_what_a_loop_stored():
    graph = Case("map", lambda x: tf.map_fn(lambda row: tf.stack([row, row]), x), [4, 3]).graph(dynamic=True)
    assert graph.outputs[0].shape == (None, 2, 3)
