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


@pytest.mark.parametrize("resizes, length", [(False, 4), (True, None)])
def test_a_stack_has_the_reserved_length_unless_the_list_may_grow(resizes, length):
    def fill(x):
        def step(i, items):
            return i + 1, tf.raw_ops.TensorListSetItem(
                input_handle=items, index=i, item=x, resize_if_index_out_of_bounds=resizes
            )

        items = tf.raw_ops.TensorListReserve(element_shape=[3], num_elements=4, element_dtype=F32)
        _, items = tf.while_loop(lambda i, _: i < tf.cast(x[0], tf.int32), step, (0, items))
        return tf.raw_ops.TensorListStack(input_handle=items, element_shape=[3], element_dtype=F32)

    assert Case("fill", fill, [3]).graph().outputs[0].shape == (length, 3)
