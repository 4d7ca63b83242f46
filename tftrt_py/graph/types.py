"""Data types, shapes and constant tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from tensorflow.core.framework import tensor_pb2, tensor_shape_pb2
from tensorflow.python.framework import dtypes, tensor_util

# None is an unknown rank; a None inside is an unknown dimension.
Shape = tuple[int | None, ...] | None

UNKNOWN_DTYPE = "unknown"
HANDLE_DTYPES = ("resource", "variant")


@functools.cache
def dtype_name(enum: int) -> str:
    """TensorFlow's name for the type, such as "float32", without any "_ref"."""
    return dtypes.as_dtype(enum).base_dtype.name if enum else UNKNOWN_DTYPE


@functools.cache
def dtype_enum(name: str) -> int:
    return dtypes.as_dtype(name).as_datatype_enum


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(dtypes.as_dtype(name).as_numpy_dtype)


def shape_from_proto(proto: tensor_shape_pb2.TensorShapeProto) -> Shape:
    return None if proto.unknown_rank else tuple(d.size if d.size >= 0 else None for d in proto.dim)


def shape_to_proto(shape: Shape) -> tensor_shape_pb2.TensorShapeProto:
    if shape is None:
        return tensor_shape_pb2.TensorShapeProto(unknown_rank=True)
    return tensor_shape_pb2.TensorShapeProto(dim=[{"size": -1 if d is None else d} for d in shape])


def element_count(shape: Shape) -> int | None:
    """None unless the shape is fully known."""
    if shape is None or None in shape:
        return None
    return math.prod(d or 0 for d in shape)


def common_shape(a: Shape, b: Shape) -> Shape:
    """The most specific shape that describes both."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def shape_fits(shape: Shape, declared: Shape) -> bool:
    if shape is None or declared is None:
        return True
    return len(shape) == len(declared) and all(
        x is None or y is None or x == y for x, y in zip(shape, declared, strict=True)
    )


def format_shape(shape: Shape) -> str:
    if shape is None:
        return "[unknown rank]"
    return "[" + ", ".join("?" if d is None else str(d) for d in shape) + "]"


class Constant:
    """A tensor that is read on first use and then shared by every copy of a graph."""

    __slots__ = ("_array", "_load", "dtype", "shape")

    def __init__(self, dtype: str, shape: tuple[int, ...], load: Callable[[], np.ndarray]) -> None:
        self.dtype = dtype
        self.shape = shape
        self._load = load
        self._array: np.ndarray | None = None

    @classmethod
    def of(cls, array: np.ndarray, dtype: str | None = None) -> Constant:
        return cls(dtype or dtypes.as_dtype(array.dtype).name, array.shape, lambda: array)

    @classmethod
    def from_proto(cls, proto: tensor_pb2.TensorProto) -> Constant:
        dtype, shape = dtype_name(proto.dtype), tuple(d.size for d in proto.tensor_shape.dim)

        def load() -> np.ndarray:
            content = proto.tensor_content
            if content and dtype != "string":
                return np.frombuffer(content, numpy_dtype(dtype)).reshape(shape)
            return tensor_util.MakeNdarray(proto)

        return cls(dtype, shape, load)

    @property
    def array(self) -> np.ndarray:
        if self._array is None:
            self._array = self._load()
        return self._array

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * numpy_dtype(self.dtype).itemsize

    def reload_from(self, load: Callable[[], np.ndarray]) -> None:
        """Frees the array, for when the same bytes can be had from a mapped file."""
        self._load, self._array = load, None

    def to_proto(self) -> tensor_pb2.TensorProto:
        return tensor_util.make_tensor_proto(self.array, dtypes.as_dtype(self.dtype), self.shape)
