"""Attribute values, between their protos and Python."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from tftrt_py.graph.types import (
    Constant,
    Shape,
    dtype_enum,
    dtype_name,
    shape_from_proto,
    shape_to_proto,
)

_DECODERS: dict[str, Any] = {
    "s": lambda text: text.decode(errors="replace"),
    "i": int,
    "f": float,
    "b": bool,
    "type": dtype_name,
    "shape": shape_from_proto,
    "tensor": lambda proto: Constant.from_proto(proto).array,
    "func": lambda function: function.name,
}


def decode(attr: AttrValue) -> Any:
    kind = attr.WhichOneof("value")
    if kind == "list":
        return [_DECODERS[field.name](item) for field, items in attr.list.ListFields() for item in items]
    return _DECODERS[kind](getattr(attr, kind)) if kind in _DECODERS else None


def type_attr(dtype: str) -> AttrValue:
    return AttrValue(type=dtype_enum(dtype))


def types_attr(dtypes: Iterable[str]) -> AttrValue:
    return AttrValue(list={"type": [dtype_enum(dtype) for dtype in dtypes]})


def shapes_attr(shapes: Iterable[Shape]) -> AttrValue:
    return AttrValue(list={"shape": [shape_to_proto(shape) for shape in shapes]})


def function_attr(name: str) -> AttrValue:
    return AttrValue(func={"name": name})


def function_names(attr: AttrValue) -> list[str]:
    kind = attr.WhichOneof("value")
    if kind == "func":
        return [attr.func.name]
    return [function.name for function in attr.list.func] if kind == "list" else []
