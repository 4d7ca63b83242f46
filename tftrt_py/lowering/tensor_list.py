"""A TensorList inside an engine: one dense tensor, and a note of which slots were written."""

from __future__ import annotations

from dataclasses import dataclass

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Element, Value
from tftrt_py.graph.types import Shape, shape_fits
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import MAX_RANK, TENSORS
from tftrt_py.lowering.scalars import (
    Count,
    as_vector,
    compute,
    is_same,
    positions,
    require_ascending,
    tensor,
)


@dataclass(frozen=True)
class TensorList:
    """A refusal may rest on a list's facts, but never on these fields, which `stand_in` cannot foresee."""

    length: Count
    # Slots along the first axis, with zeros in those that are not written. None: no slot is written.
    data: OnnxValue | None = None
    # An int32 0 or 1 for each slot of `data`. None: every slot is written.
    written: OnnxValue | None = None


def element_of(value: Value) -> Element:
    element = value.facts.element
    if element is None:
        raise Unsupported("what its TensorList holds is unknown")
    if element.dtype not in TENSORS:
        raise Unsupported(f"TensorRT has no {element.dtype} tensors")
    if not element.unset and (element.shape is None or len(element.shape) >= MAX_RANK):
        raise Unsupported("the rank of its TensorList's elements is unknown or too high")
    return element


def slot_dtype(element: Element) -> str:
    # ONNX Runtime has no Where for bool.
    return "int32" if element.dtype == "bool" else element.dtype


def stand_in(b: Builder, value: Value) -> TensorList:
    element, length = element_of(value), b.input("int64", ())
    if element.unset:
        return TensorList(length)
    return TensorList(length, b.input(slot_dtype(element), (None, *(element.shape or ()))))


def filled(b: Builder, shape: list[int | OnnxValue], number: int, dtype: str) -> OnnxValue:
    return b.op("Expand", b.constant(number, dtype), b.vector(shape))


def dense_parts(b: Builder, items: TensorList, element: Element) -> tuple[OnnxValue, OnnxValue]:
    """`data` and `written` as tensors. Where nothing is written, a dynamic dimension of the elements is 1."""
    length = as_vector(b, items.length)
    sizes = [1 if size is None else size for size in element.shape or ()]
    data = items.data or filled(b, [length, *sizes], 0, slot_dtype(element))
    return data, items.written or filled(b, [length], int(items.data is not None), "int32")


def require_fit(b: Builder, x: OnnxValue, shape: Shape, stated: Shape) -> None:
    """The slots along the first axis of `x`, which have this static shape, must fit the stated one."""
    if not shape_fits(shape, stated):
        raise Unsupported("the elements of its TensorList differ in shape")
    for axis, (size, wanted) in enumerate(zip(shape or (), stated or (), strict=False), start=1):
        if size is None and wanted is not None:
            b.require(b.op("Equal", b.op("Shape", x, start=axis, end=axis + 1), b.int64s([wanted])))


def checked_slots(b: Builder, indices: Count, length: Count) -> OnnxValue:
    """Requires that every index is in the list, and clamps those that are not."""
    last = compute(b, "Sub", length, 1)
    if isinstance(indices, int):
        require_ascending(b, 0, indices, last)
        return tensor(b, compute(b, "Max", compute(b, "Min", indices, last), 0))
    clamped = b.op("Max", b.op("Min", indices, tensor(b, last)), tensor(b, 0))
    b.require(b.op("Equal", indices, clamped))
    require_ascending(b, 1, length)
    return clamped


def as_slots(b: Builder, x: OnnxValue, shape: Shape, element: Element) -> OnnxValue:
    """Elements of this shape, stacked in `x`, as a list stores them."""
    require_fit(b, x, shape, element.declared)
    return b.cast(x, slot_dtype(element))


def overwrite(b: Builder, items: TensorList, element: Element, hit: OnnxValue, new: OnnxValue) -> TensorList:
    """Takes `new`, which has one slot or as many as the list, wherever the bool vector `hit` is true."""
    shape = element.shape or ()
    if items.data is not None and None in shape:
        b.require(b.op("Equal", b.op("Shape", new, start=1), b.op("Shape", items.data, start=1)))
    column = b.op("Unsqueeze", hit, b.int64s(range(1, len(shape) + 1))) if shape else hit
    data = b.op("Where", column, new, items.data or b.constant(0, slot_dtype(element)))
    if items.data is None:
        return TensorList(items.length, data, b.cast(hit, "int32"))
    return TensorList(items.length, data, items.written and b.op("Max", items.written, b.cast(hit, "int32")))


def set_item(b: Builder, items: TensorList, element: Element, index: Count, slot: OnnxValue) -> TensorList:
    require_ascending(b, 0, index, compute(b, "Sub", items.length, 1))
    if is_same(items.length, 1):
        return TensorList(1, slot)
    return overwrite(b, items, element, b.op("Equal", positions(b, items.length), tensor(b, index)), slot)


def take_rows(
    b: Builder, items: TensorList, element: Element, rows: OnnxValue, count: Count, sources: OnnxValue
) -> TensorList:
    """Slot i becomes row `sources[i]`, if that is among the first `count` rows."""
    clamped = b.op("Max", b.op("Min", sources, tensor(b, compute(b, "Sub", count, 1))), tensor(b, 0))
    require_ascending(b, 1, count)
    return overwrite(b, items, element, b.op("Equal", sources, clamped), b.op("Gather", rows, clamped))


def resized(b: Builder, items: TensorList, length: Count) -> TensorList:
    if is_same(items.length, length):
        return items
    if items.data is None:
        return TensorList(length)
    zero, end = b.int64s([0]), as_vector(b, length)
    extra = as_vector(b, compute(b, "Max", compute(b, "Sub", length, items.length), 0))
    written = items.written or filled(b, [as_vector(b, items.length)], 1, "int32")

    def fit(x: OnnxValue) -> OnnxValue:
        return b.op("Slice", b.op("Pad", x, b.vector([0, extra]), None, zero), zero, end, zero)

    return TensorList(length, fit(items.data), fit(written))
