"""What is inside TensorLists and variables, which shape functions cannot see through stand-ins."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tftrt_py.graph import ops
from tftrt_py.graph.ir import Element, Facts, Node, Value
from tftrt_py.graph.types import Constant, Shape, common_shape, element_count, shape_fits

# The input slot of the element shape, for the ops that make a list out of their first input's rows.
_FROM_ROWS = {
    "TensorListFromTensor": 1,
    "TensorListSplit": 1,
    "TensorListScatter": 2,
    "TensorListScatterV2": 2,
}


def common_element(a: Element | None, b: Element | None) -> Element | None:
    if a is None or b is None or a.dtype != b.dtype:
        return None
    if a.unset != b.unset:
        # An unwritten list gives way, unless its slots would read as zeros of some other shape.
        blank, written = (a, b) if a.unset else (b, a)
        shape = written.shape if shape_fits(blank.shape, written.shape) else common_shape(a.shape, b.shape)
    else:
        shape = common_shape(a.shape, b.shape)
    if a.declared == b.declared:
        return Element(a.dtype, shape, a.unset and b.unset, a.declared)
    return None


def merged_shape(a: Shape, b: Shape) -> Shape:
    """The shape of a tensor that has both, or None if none can."""
    if a is None or b is None:
        return b if a is None else a
    return tuple(y if x is None else x for x, y in zip(a, b, strict=True)) if shape_fits(a, b) else None


def stated_shape(value: Value) -> Shape:
    """What an `element_shape` input says. -1 stands for an unknown dimension, or as a scalar for any rank."""
    if value.shape is None or len(value.shape) != 1 or value.shape[0] is None:
        return None
    entries = value.facts.partial or (None,) * value.shape[0]
    if value.constant is not None:
        entries = tuple(value.constant.tolist())
    return tuple(None if n is None or n < 0 else n for n in entries)


def handle_facts(node: Node) -> list[Facts] | None:
    """None for an op that is not about such a handle, or whose handle is opaque."""
    op, inputs = node.op, node.inputs
    if op == "VarHandleOp":
        return [_handle(Element(node.attr("dtype"), node.attr("shape")))]
    if op in _FROM_ROWS:
        shape = _piece_shape(node) if op == "TensorListSplit" else _row_shape(inputs[0])
        return [_handle(Element(inputs[0].dtype, shape, declared=stated_shape(inputs[_FROM_ROWS[op]])))]
    if op in ("TensorListReserve", "EmptyTensorList"):
        # Until something is stored, only what is stored later says what a read gives.
        declared = stated_shape(inputs[0])
        return [_handle(Element(node.attr("element_dtype"), declared, unset=True, declared=declared))]

    element = inputs[0].facts.element if inputs else None
    if element is None:
        return None
    if op == "ReadVariableOp":
        return [Facts(element.shape)]
    return _written_facts(node, element) or _read_facts(node, element)


def _written_facts(node: Node, element: Element) -> list[Facts] | None:
    if node.op == "TensorListResize":
        return [_handle(element)]
    if node.op in ("TensorListSetItem", "TensorListPushBack"):
        shape = node.inputs[-1].shape
    elif node.op == "TensorListScatterIntoExistingList":
        shape = _row_shape(node.inputs[1])
    else:
        return None
    stored = replace(element, dtype=node.attr("element_dtype"), shape=shape, unset=False)
    return [_handle(common_element(element, stored))]


def _read_facts(node: Node, element: Element) -> list[Facts] | None:
    op, inputs = node.op, node.inputs
    if op == "TensorListElementShape":
        return _declared_facts(node, element)
    if op == "TensorListGetItem":
        return [Facts(_read_shape(element, inputs[2]))]
    if op == "TensorListPopBack":
        return [_handle(element), Facts(_read_shape(element, inputs[1]))]
    if op == "TensorListConcatV2":
        shape = _read_shape(element, inputs[1])
        return [Facts((None, *shape[1:]) if shape else None), Facts((None,))]
    if op == "TensorListStack":
        count = node.attr("num_elements") if node.attr("num_elements") >= 0 else _length(inputs[0])
    elif op == "TensorListGather":
        count = element_count(inputs[1].shape)
    else:
        return None
    shape = _read_shape(element, inputs[-1])
    return [Facts(None if shape is None else (count, *shape))]


def _length(items: Value) -> int | None:
    """Of a list that was reserved with a constant length, and has only had its slots set since."""
    maker = _before_writes(items).producer
    count = maker.inputs[1].constant if maker.op == "TensorListReserve" else None
    return int(count) if count is not None and count.shape == () and count >= 0 else None


def _before_writes(items: Value) -> Value:
    while True:
        node = items.producer
        body = node.bodies.get("body") if node.op in ops.WHILES else None
        if body and _before_writes(body.outputs[items.index]) is body.inputs[items.index]:
            items = node.inputs[items.index]
        elif node.op in ("Identity", "TensorListSetItem") and not node.attr("resize_if_index_out_of_bounds"):
            items = node.inputs[0]
        else:
            return items


def _read_shape(element: Element, stated: Value) -> Shape:
    """A slot that was never written reads as zeros of the stated shape, as far as that is known."""
    return merged_shape(element.shape, stated_shape(stated))


def _declared_facts(node: Node, element: Element) -> list[Facts] | None:
    if element_count(element.declared) is None:
        return None
    array = np.array(element.declared, node.outputs[0].dtype)
    return [Facts(array.shape, Constant.of(array))]


def _row_shape(value: Value) -> Shape:
    return value.shape[1:] if value.shape else None


def _piece_shape(split: Node) -> Shape:
    rest, lengths = _row_shape(split.inputs[0]), split.inputs[2].constant
    sizes = set() if lengths is None else set(lengths.ravel().tolist())
    return None if rest is None else (sizes.pop() if len(sizes) == 1 else None, *rest)


def _handle(element: Element | None) -> Facts:
    return Facts((), element=element)
