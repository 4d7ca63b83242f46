"""The facts of what is inside TensorLists and variables, which shape functions cannot see through stand-ins."""

from __future__ import annotations

from tftrt_py.graph.ir import Element, Facts, Node, Value
from tftrt_py.graph.types import Shape, common_shape


def common_element(a: Element | None, b: Element | None) -> Element | None:
    if a is None or b is None or a.dtype != b.dtype:
        return None
    if a.unset or b.unset:
        return b if a.unset else a
    return Element(a.dtype, common_shape(a.shape, b.shape))


def handle_facts(node: Node) -> list[Facts] | None:
    """None for an op that is not about such a handle, or whose handle is opaque."""
    op, inputs = node.op, node.inputs
    if op == "VarHandleOp":
        return [_handle(Element(node.attr("dtype"), node.attr("shape")))]
    if op == "TensorListFromTensor":
        shape = inputs[0].shape
        return [_handle(Element(inputs[0].dtype, shape[1:] if shape else None))]
    if op in ("TensorListReserve", "EmptyTensorList"):
        # Until something is stored, only what is stored later says what a read gives.
        return [_handle(Element(node.attr("element_dtype"), _stated_shape(inputs[0]), unset=True))]

    element = inputs[0].facts.element if inputs else None
    if element is None:
        return None
    if op in ("TensorListSetItem", "TensorListPushBack"):
        return [_handle(common_element(element, Element(inputs[-1].dtype, inputs[-1].shape)))]
    if op == "ReadVariableOp":
        return [Facts(element.shape)]
    if op in ("TensorListGetItem", "TensorListStack"):
        # A slot that was never written reads as zeros of the stated shape, if that is complete.
        stated = _stated_shape(inputs[-1])
        shape = (
            stated if stated is not None and None not in stated else None if element.unset else element.shape
        )
        if op == "TensorListGetItem" or shape is None:
            return [Facts(shape)]
        count = node.attr("num_elements")
        return [Facts((count if count >= 0 else None, *shape))]
    return None


def _handle(element: Element | None) -> Facts:
    return Facts((), element=element)


def _stated_shape(value: Value) -> Shape:
    if value.shape is None or len(value.shape) != 1 or value.shape[0] is None:
        return None
    entries = value.facts.partial or (None,) * value.shape[0]
    if value.constant is not None:
        entries = tuple(value.constant.tolist())
    return tuple(None if n is None or n < 0 else n for n in entries)
