"""TensorLists. A list never crosses an engine's boundary, and its elements all have one shape."""

from __future__ import annotations

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Element, Node, Value
from tftrt_py.graph.types import Shape, element_count
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import dims, lowers, require_constant
from tftrt_py.lowering.scalars import (
    Count,
    as_vector,
    compute,
    count_of,
    is_same,
    positions,
    require_ascending,
    require_equal,
    size_at,
    tensor,
)
from tftrt_py.lowering.tensor_list import (
    TensorList,
    as_slots,
    checked_slots,
    dense_parts,
    element_of,
    filled,
    require_fit,
    resized,
    set_item,
    take_rows,
)
from tftrt_py.passes.handles import merged_shape, stated_shape


def _new_element(node: Node, element_shape: Value) -> Element:
    require_constant(element_shape, "the shape of a TensorList's elements")
    return element_of(node.outputs[0])


def element_after_write(node: Node, shape: Shape) -> Element:
    """What the list holds once the node has stored elements of this shape in it."""
    before = element_of(node.inputs[0])
    if merged_shape(before.shape, shape) is None:
        raise Unsupported("the elements of its TensorList differ in shape")
    return element_of(node.outputs[0])


@lowers("TensorListReserve", dtypes=None)
def reserve(b: Builder, node: Node) -> TensorList:
    _new_element(node, node.inputs[0])
    length = count_of(b, node.inputs[1])
    require_ascending(b, 0, length)
    return TensorList(length)


@lowers("EmptyTensorList", dtypes=None)
def empty(b: Builder, node: Node) -> TensorList:
    """The list may not have a maximum length."""
    _new_element(node, node.inputs[0])
    if require_constant(node.inputs[1], "max_num_elements") != -1:
        raise Unsupported("the TensorList has a maximum length")
    return TensorList(0)


def _row_count(b: Builder, x: Value) -> Count:
    if not dims(x):
        raise Unsupported("a scalar has no rows to store")
    return size_at(b, x, 0)


@lowers("TensorListFromTensor", dtypes=None)
def from_tensor(b: Builder, node: Node) -> TensorList:
    x, element_shape = node.inputs
    element = _new_element(node, element_shape)
    return TensorList(_row_count(b, x), as_slots(b, b.value(x), dims(x)[1:], element))


@lowers("TensorListSplit", dtypes=None)
def split(b: Builder, node: Node) -> TensorList:
    """The lengths must be constant and equal."""
    x, element_shape, lengths = node.inputs
    sizes = require_constant(lengths, "lengths").ravel().tolist()
    if len(set(sizes)) != 1 or sizes[0] < 1:
        raise Unsupported("the elements of its TensorList differ in shape")
    element = _new_element(node, element_shape)
    require_equal(b, _row_count(b, x), sum(sizes))
    shape = b.vector([len(sizes), sizes[0], *(b.dim(x, axis) for axis in range(1, len(dims(x))))])
    data = b.op("Reshape", b.value(x), shape, allowzero=1)
    return TensorList(len(sizes), as_slots(b, data, element.shape, element))


@lowers("TensorListLength", dtypes=None)
def length(b: Builder, node: Node) -> OnnxValue:
    return b.cast(tensor(b, b.value(node.inputs[0]).length), "int32")


def read_slots(b: Builder, node: Node, items: TensorList, stated: Value, seen: OnnxValue | None = None) -> OnnxValue:
    """All the slots of a list. TensorFlow takes the shape of an unwritten one from the `seen` slots."""
    element = element_of(node.inputs[0])
    require_constant(stated, "the shape of a TensorList's elements")
    if element.dtype != node.attr("element_dtype"):
        raise Unsupported("its TensorList holds another type")
    known = merged_shape(element.declared, stated_shape(stated))
    if element.unset:
        if element_count(known) is None:
            raise Unsupported("it reads a TensorList that is unwritten and has no full element shape")
        return dense_parts(b, items, Element(element.dtype, known))[0]
    data, written = dense_parts(b, items, element)
    require_fit(b, data, element.shape, stated_shape(stated))
    if element_count(known) is None and (items.data is None or items.written is not None):
        written = written if seen is None else b.op("Gather", written, seen)
        b.require(b.op("Greater", b.op("ReduceSum", written, keepdims=0), b.constant(0, "int32")))
    elif element_count(known) is None:
        require_ascending(b, 1, items.length)
    return data


@lowers("TensorListStack", dtypes=None)
def stack(b: Builder, node: Node) -> OnnxValue:
    items = b.value(node.inputs[0])
    data = read_slots(b, node, items, node.inputs[1])
    if (count := node.attr("num_elements")) >= 0 and not is_same(items.length, count):
        # Later nodes rely on the static length, even in a call that is handed back.
        require_equal(b, items.length, count)
        data = b.op("Gather", data, checked_slots(b, positions(b, count), items.length))
    return b.op("Identity", b.cast(data, node.outputs[0].dtype))


@lowers("TensorListGetItem", dtypes=None)
def get_item(b: Builder, node: Node) -> OnnxValue:
    source, index, stated = node.inputs
    items = b.value(source)
    data = read_slots(b, node, items, stated)
    return b.cast(b.op("Gather", data, checked_slots(b, count_of(b, index), items.length)), node.outputs[0].dtype)


@lowers("TensorListGather", dtypes=None)
def gather(b: Builder, node: Node) -> OnnxValue:
    source, indices, stated = node.inputs
    items = b.value(source)
    require_ascending(b, 1, _index_count(b, indices))
    slots = checked_slots(b, b.indices(indices), items.length)
    return b.cast(b.op("Gather", read_slots(b, node, items, stated, slots), slots), node.outputs[0].dtype)


def _index_count(b: Builder, indices: Value) -> Count:
    if len(dims(indices)) != 1 or dims(indices) == (0,):
        raise Unsupported("its indices are empty or are not a vector")
    return _row_count(b, indices)


@lowers("TensorListConcatV2", dtypes=None)
def concat(b: Builder, node: Node) -> list[OnnxValue]:
    source, stated, _ = node.inputs
    items, element = b.value(source), element_of(source)
    if element.unset or not element.shape:
        raise Unsupported("its TensorList is unwritten or holds scalars")
    data = read_slots(b, node, items, stated)
    b.require(b.cast(dense_parts(b, items, element)[1], "bool"))
    count, rows = as_vector(b, items.length), b.op("Shape", data, start=1, end=2)
    rest = [b.op("Shape", data, start=2)] if len(element.shape) > 1 else []
    joined = b.op("Reshape", data, b.vector([b.op("Mul", count, rows), *rest]), allowzero=1)
    return [b.cast(joined, element.dtype), b.op("Expand", rows, count)]


def grows(node: Node) -> bool:
    """Whether a write may make the list longer."""
    return node.op == "TensorListPushBack" or bool(node.attr("resize_if_index_out_of_bounds"))


@lowers("TensorListSetItem", "TensorListPushBack", dtypes=None)
def write(b: Builder, node: Node) -> TensorList:
    items, item = b.value(node.inputs[0]), node.inputs[-1]
    element = element_after_write(node, dims(item))
    index = items.length if node.op == "TensorListPushBack" else count_of(b, node.inputs[1])
    if grows(node):
        items = resized(b, items, compute(b, "Max", items.length, compute(b, "Add", index, 1)))
    slot = as_slots(b, b.op("Unsqueeze", b.value(item), b.int64s([0])), item.shape, element)
    return set_item(b, items, element, index, slot)


@lowers("TensorListPopBack", dtypes=None)
def pop_back(b: Builder, node: Node) -> list[TensorList | OnnxValue]:
    items = b.value(node.inputs[0])
    last = compute(b, "Sub", items.length, 1)
    slot = checked_slots(b, last, items.length)
    item = b.op("Gather", read_slots(b, node, items, node.inputs[1], as_vector(b, slot)), slot)
    return [resized(b, items, compute(b, "Max", last, 0)), b.cast(item, node.outputs[1].dtype)]


@lowers("TensorListResize", dtypes=None)
def resize(b: Builder, node: Node) -> TensorList:
    size = count_of(b, node.inputs[1])
    require_ascending(b, 0, size)
    return resized(b, b.value(node.inputs[0]), compute(b, "Max", size, 0))


def _needed_length(b: Builder, indices: Value) -> Count:
    if indices.constant is not None:
        return max(int(indices.constant.max()) + 1, 1)
    return compute(b, "Add", b.op("ReduceMax", b.indices(indices), keepdims=0), 1)


def _scattered(b: Builder, items: TensorList, element: Element, x: Value, indices: Value) -> TensorList:
    count = _index_count(b, indices)
    require_equal(b, _row_count(b, x), count)
    slots, numbers = checked_slots(b, b.indices(indices), items.length), positions(b, count)
    untouched = filled(b, [as_vector(b, items.length)], -1, "int64")
    sources = b.op("ScatterElements", untouched, slots, numbers)
    # Among repeated indices TensorFlow keeps the last, and TensorRT any one.
    b.require(b.op("Equal", b.op("Gather", sources, slots), numbers))
    rows = as_slots(b, b.value(x), dims(x)[1:], element)
    return take_rows(b, items, element, rows, _row_count(b, x), sources)


@lowers("TensorListScatter", "TensorListScatterV2", dtypes=None)
def scatter(b: Builder, node: Node) -> TensorList:
    x, indices, element_shape, *size = node.inputs
    _index_count(b, indices)
    is_sized = size and not (size[0].is_constant and size[0].constant == -1)
    length = compute(b, "Max", count_of(b, size[0]) if is_sized else _needed_length(b, indices), 0)
    return _scattered(b, TensorList(length), _new_element(node, element_shape), x, indices)


@lowers("TensorListScatterIntoExistingList", dtypes=None)
def scatter_into(b: Builder, node: Node) -> TensorList:
    source, x, indices = node.inputs
    items, element = b.value(source), element_after_write(node, dims(x)[1:])
    _index_count(b, indices)
    if indices.is_constant:
        items = resized(b, items, compute(b, "Max", items.length, _needed_length(b, indices)))
    return _scattered(b, items, element, x, indices)
