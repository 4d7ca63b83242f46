"""What is known of each ONNX value."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from tftrt_py.lowering.optimize.sizes import Size, Sizes, fresh

MAX_ENTRIES = 16
_MAX_SMALL_MATRIX = 256
_MAX_SMALL_VECTOR = 16384

# The entries of a short integer or bool vector or scalar, with None for those that are not known.
Entries = tuple[Size | None, ...]


class Facts:
    def __init__(self) -> None:
        self.shapes: dict[ir.Value, Sizes | None] = {}
        self.tracked: dict[ir.Value, Entries] = {}
        # Results that are worked out from initializers when the engine loads.
        self.folded: set[ir.Value] = set()

    def shape(self, value: ir.Value) -> Sizes | None:
        if value not in self.shapes:
            self.shapes[value] = refined(None, value.shape)
        return self.shapes[value]

    def rank(self, value: ir.Value) -> int | None:
        shape = self.shape(value)
        return None if shape is None else len(shape)

    def is_fixed(self, value: ir.Value) -> bool:
        """Whether it costs nothing at run time. It may be a large weight."""
        return value.const_value is not None or value in self.folded

    def array(self, value: ir.Value | None) -> np.ndarray | None:
        """The contents of a small constant. A large weight is never read."""
        tensor = None if value is None else value.const_value
        if tensor is None:
            return None
        size = tensor.size
        is_small = size <= _MAX_SMALL_MATRIX or (size <= _MAX_SMALL_VECTOR and size in tensor.shape.dims)
        return tensor.numpy() if is_small else None

    def number(self, value: ir.Value | None) -> Any:
        """The one entry of a constant that has only one, or else None."""
        tensor = None if value is None else value.const_value
        return tensor.numpy().item() if tensor is not None and tensor.size == 1 else None

    def integers(self, value: ir.Value | None) -> list[int] | None:
        array = self.array(value)
        return None if array is None else array.ravel().tolist()

    def axes(self, value: ir.Value | None, rank: int) -> list[int] | None:
        """Constant axes, counted from the front."""
        axes = self.integers(value)
        return None if axes is None else [axis + rank if axis < 0 else axis for axis in axes]

    def entries(self, value: ir.Value) -> Entries | None:
        if value not in self.tracked:
            shape = self.shape(value)
            if shape is None or len(shape) > 1 or value.dtype not in _TRACKED_TYPES:
                return None
            length = shape[0] if shape else 1
            if not isinstance(length, int) or length > MAX_ENTRIES:
                return None
            self.tracked[value] = tuple(self.integers(value) or (None,) * length)
        return self.tracked[value]


_TRACKED_TYPES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)


def refined(inferred: Sizes | None, declared: ir.Shape | None) -> Sizes | None:
    """Adds the static dimensions that a rule declared."""
    if declared is None:
        return inferred
    if inferred is None or len(inferred) != len(declared):
        return tuple(n if isinstance(n, int) else fresh() for n in declared.dims)
    return tuple(n if isinstance(n, int) else size for n, size in zip(declared.dims, inferred, strict=True))
