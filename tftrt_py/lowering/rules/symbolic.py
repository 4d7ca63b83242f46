"""Arithmetic on sizes and indices, written once for static and dynamic shapes.

An operand is a number or array if it is known now, and an `Expr` if the engine must work it out.
Operators and the functions here take either, and emit nodes only for the second kind.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Value
from tftrt_py.graph.types import element_count
from tftrt_py.lowering.builder import Builder, OnnxValue, onnx_dtype
from tftrt_py.lowering.registry import INTEGERS, dims, require_constant

# A number, a NumPy array or an Expr. One size is an int, or an int64 Expr of shape [1].
Operand = Any

_ENTRIES = "tftrt.entries"
_READS_NON_INTEGERS = "tftrt.reads_non_integers"
_MAX_TRACKED_ENTRIES = 16
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
_UNARY = {"Abs": np.abs, "Ceil": np.ceil, "Exp": np.exp, "Floor": np.floor, "Round": np.rint, "Sin": np.sin}
_KEEP_SIGN = ("Add", "Mul", "Div", "Min")


def _operator(op: str, reflected: bool = False) -> Callable[[Expr, Operand], Operand]:
    return lambda self, other: self.combine(op, other, reflected)


class Expr:
    """An int64, float32 or bool tensor. `//` is for operands that are not negative."""

    __array_ufunc__ = None  # NumPy then leaves `array + expr` to us.

    def __init__(
        self,
        b: Builder,
        value: OnnxValue,
        dtype: str = "int64",
        *,
        natural: bool = False,
        dim_of: tuple[OnnxValue, int] | None = None,
    ) -> None:
        self.b = b
        self.value = value
        self.dtype = dtype
        self.natural = natural  # Never negative.
        self.dim_of = dim_of  # The tensor and axis whose size this is.

    def combine(self, op: str, other: Operand, reflected: bool = False) -> Operand:
        if isinstance(other, int) and other == _NEUTRAL.get(op) and (not reflected or op in ("Add", "Mul")):
            return self
        operands = [self.value, tensor(self.b, other, self.dtype)]
        result = self.b.op(op, *(operands[::-1] if reflected else operands))
        natural = op in _KEEP_SIGN and self.natural and is_natural(other)
        natural |= op == "Max" and (self.natural or is_natural(other))
        return Expr(self.b, result, "bool" if op in _COMPARISONS else self.dtype, natural=natural)

    def apply(self, op: str, *inputs: OnnxValue, **attrs: Any) -> Expr:
        return Expr(self.b, self.b.op(op, self.value, *inputs, **attrs), self.dtype)

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__
    __mod__, __rmod__ = _operator("Mod"), _operator("Mod", True)
    __lt__, __le__, __gt__ = _operator("Less"), _operator("LessOrEqual"), _operator("Greater")

    def __ge__(self, other: Operand) -> Operand:
        if self.natural and isinstance(other, int) and other <= 0:
            return True
        return self.combine("GreaterOrEqual", other)

    def __and__(self, other: Operand) -> Operand:
        return (self if other else False) if isinstance(other, bool) else self.combine("And", other)

    def __or__(self, other: Operand) -> Operand:
        return (True if other else self) if isinstance(other, bool) else self.combine("Or", other)

    __rand__, __ror__ = __and__, __or__

    def __neg__(self) -> Operand:
        return 0 - self

    def __bool__(self) -> bool:
        raise TypeError("An Expr has no value until the engine runs.")


def is_known(*operands: Operand) -> bool:
    return not any(isinstance(x, Expr) for x in operands)


def is_exactly(x: Operand, number: int) -> bool:
    return is_known(x) and bool(x == number)


def is_natural(x: Operand) -> bool:
    return x.natural if isinstance(x, Expr) else bool(np.all(x >= 0))


def tensor(b: Builder, x: Operand, dtype: str = "int64") -> OnnxValue:
    return x.value if isinstance(x, Expr) else b.constant(x, dtype)


def vector(b: Builder, sizes: Sequence[Operand]) -> OnnxValue:
    return b.vector([n.value if isinstance(n, Expr) else int(n) for n in sizes])


def scalar(b: Builder, size: Operand) -> OnnxValue:
    return b.op("Squeeze", size.value, b.int64s([0])) if isinstance(size, Expr) else tensor(b, size)


def _commutative(op: str, function: Callable[..., Any], x: Operand, y: Operand) -> Operand:
    if is_known(x, y):
        result = function(x, y)
        return result.item() if isinstance(result, np.integer | np.bool_) else result
    return x.combine(op, y) if isinstance(x, Expr) else y.combine(op, x)


def minimum(x: Operand, y: Operand) -> Operand:
    return _commutative("Min", np.minimum, x, y)


def maximum(x: Operand, y: Operand) -> Operand:
    if isinstance(x, Expr) and x.natural and isinstance(y, int) and y <= 0:
        return x
    return _commutative("Max", np.maximum, x, y)


def clamp(x: Operand, low: Operand, high: Operand) -> Operand:
    return maximum(minimum(x, high), low)


def equal(x: Operand, y: Operand) -> Operand:
    if isinstance(x, Expr) and isinstance(y, Expr) and (x.value is y.value or (x.dim_of or 0) == y.dim_of):
        return True
    if isinstance(x, Expr) and x.natural and isinstance(y, int) and y < 0:
        return False
    return _commutative("Equal", np.equal, x, y)


def where(condition: Operand, x: Operand, y: Operand) -> Operand:
    if isinstance(condition, bool | np.bool_):
        return x if condition else y
    is_float = any(isinstance(v, float) or getattr(v, "dtype", None) == "float32" for v in (x, y))
    dtype = "float32" if is_float else "int64"
    if is_known(condition, x, y):
        return np.asarray(np.where(condition, x, y), dtype)
    b = next(operand.b for operand in (condition, x, y) if isinstance(operand, Expr))
    result = b.op("Where", tensor(b, condition, "bool"), tensor(b, x, dtype), tensor(b, y, dtype))
    return Expr(b, result, dtype)


def product(sizes: Sequence[Operand]) -> Operand:
    return functools.reduce(operator.mul, sorted(sizes, key=lambda n: not is_known(n)), 1)


def astype(x: Operand, dtype: str) -> Operand:
    if isinstance(x, Expr):
        return Expr(x.b, x.b.cast(x.value, dtype), dtype)
    return np.asarray(x).astype(dtype)


def as_size(x: Operand) -> Operand:
    """One number, of shape [1], as a size.

    TensorRT traces a size back to the inputs, and refuses those that are not integers. It stops at a CumSum.
    """
    if is_known(x):
        return int(x.item())
    x = astype(x, "int64")
    return x.apply("CumSum", x.b.constant(0, "int32")) if _reads_non_integers(x.value) else x


def _reads_non_integers(x: OnnxValue) -> bool:
    """The answer is noted on every value on the way, so that no part of the graph is walked twice."""
    pending = [x]
    while pending:
        value = pending.pop()
        if _READS_NON_INTEGERS in value.meta:
            continue
        if (producer := value.producer()) is None:
            is_integer = value.dtype in list(map(onnx_dtype, INTEGERS))
            value.meta[_READS_NON_INTEGERS] = value.const_value is None and not is_integer
            continue
        sources = [] if producer.op_type in ("Shape", "CumSum") else list(filter(None, producer.inputs))
        if unsettled := [source for source in sources if _READS_NON_INTEGERS not in source.meta]:
            pending += [value, *unsettled]
        else:
            value.meta[_READS_NON_INTEGERS] = any(source.meta[_READS_NON_INTEGERS] for source in sources)
    return x.meta[_READS_NON_INTEGERS]


def unary(op: str, x: Operand) -> Operand:
    return x.apply(op) if isinstance(x, Expr) else _UNARY[op](x)


def trailing(x: Operand, count: int = 1) -> Operand:
    """With `count` more axes of size 1 at the end."""
    if isinstance(x, Expr):
        return x.apply("Unsqueeze", x.b.int64s(range(-count, 0))) if count else x
    return np.reshape(x, np.shape(x) + (1,) * count)


def arange(b: Builder, count: Operand, largest_constant: int = 4096) -> Operand:
    if is_known(count) and count <= largest_constant:
        return np.arange(count, dtype=np.int64)
    return Expr(b, b.op("Range", scalar(b, 0), scalar(b, count), scalar(b, 1)), natural=True)


def grid(b: Builder, rows: Operand, columns: Operand) -> tuple[Operand, Operand]:
    """Row and column numbers that broadcast to a matrix. A large matrix is not stored."""
    return trailing(arange(b, rows, 64)), arange(b, columns, 64)


def require(b: Builder, condition: Operand, reason: str) -> None:
    """Refuses now if the condition is known to fail, and has the engine check it if it is not known."""
    if isinstance(condition, Expr):
        b.require(condition.value)
    elif not np.all(condition):
        raise Unsupported(reason)


def natural(b: Builder, x: Operand, what: str) -> Operand:
    """Requires that it is not negative, and returns a form that never is."""
    require(b, x >= 0, f"{what} is negative")
    return maximum(x, 0)


def in_bounds(b: Builder, indices: Operand, size: Operand) -> Operand:
    """Requires 0 <= index < size, and returns indices that are safe to read with in any case."""
    reason = "an index is out of range"
    if is_known(indices):
        require(b, bool(np.all(indices >= 0)), reason)
        require(b, size > int(np.max(indices, initial=-1)), reason)
        # TensorRT reads zeros past the end of an axis whose size is dynamic.
        return indices
    require(b, size > 0, reason)
    if isinstance(size, Expr):
        size = Expr(b, scalar(b, size))  # A scalar index must stay one.
    safe = clamp(indices, 0, size - 1)
    b.require(equal(safe, indices).value)
    return safe


def size_of(b: Builder, value: Value, axis: int) -> Operand:
    axis %= len(dims(value))
    size = dims(value)[axis]
    return Expr(b, b.dim(value, axis), natural=True, dim_of=(b.value(value), axis)) if size is None else size


def sizes_of(b: Builder, value: Value) -> list[Operand]:
    return [size_of(b, value, axis) for axis in range(len(dims(value)))]


def require_same_sizes(b: Builder, first: Sequence[Operand], second: Sequence[Operand]) -> None:
    require(b, len(first) == len(second), "the ranks of its inputs do not match")
    for m, n in zip(first, second, strict=True):
        require(b, equal(m, n), "the shapes of its inputs do not match")


def integers(b: Builder, value: Value) -> Operand:
    """A whole integer tensor as an operand."""
    return Expr(b, b.indices(value)) if value.constant is None else value.constant.astype(np.int64)


def floats(b: Builder, value: Value) -> Expr:
    return Expr(b, b.cast(b.value(value), "float32"), "float32")


def is_tracked(b: Builder, value: Value) -> bool:
    """Whether it is a short integer vector or scalar whose entries can be had without reading it."""
    count = element_count(value.shape)
    if value.dtype not in INTEGERS or count is None or count > _MAX_TRACKED_ENTRIES or len(dims(value)) > 1:
        return False
    return value.is_constant or _tracked_entries(b.value(value)) is not None


def _tracked_entries(x: OnnxValue) -> list[Operand] | None:
    producer = x.producer()
    if _ENTRIES not in x.meta and producer and producer.op_type == "Cast" and x.dtype and x.dtype.itemsize == 8:
        x = producer.inputs[0] or x
    return x.meta.get(_ENTRIES)


def entries(b: Builder, value: Value) -> list[Operand]:
    """The flattened entries of a small integer tensor, such as a shape, as sizes."""
    if value.constant is not None:
        return value.constant.ravel().tolist()
    count = element_count(value.shape)
    if count is None:
        raise Unsupported("the length of a shape or index list is unknown")
    found = _tracked_entries(b.value(value))
    if found is None:
        flat = b.indices(value)
        if len(dims(value)) != 1:
            flat = b.op("Reshape", flat, b.int64s([-1]))
        parts = [flat] if count == 1 else [b.op("Gather", flat, b.int64s([i])) for i in range(count)]
        found = [as_size(Expr(b, part)) for part in parts]
    known = value.facts.partial or (None,) * count
    return [_rebound(b, entry) if n is None else n for entry, n in zip(found, known, strict=True)]


def _rebound(b: Builder, entry: Operand) -> Operand:
    # The entry may come from outside the loop body that is being built.
    return entry if is_known(entry) else Expr(b, entry.value, natural=entry.natural, dim_of=entry.dim_of)


def from_entries(b: Builder, sizes: Sequence[Operand], result: Value) -> OnnxValue:
    """The scalar or vector `result`. Later rules take its entries directly, and leave these nodes unused."""
    x = vector(b, sizes) if dims(result) else scalar(b, sizes[0])
    # Always a new node, since the entries are noted on it.
    x = b.op("Identity", x) if result.dtype == "int64" else b.cast(x, result.dtype)
    x.meta[_ENTRIES] = list(sizes)
    return x


def constant_axis(value: Value, rank: int) -> int:
    """A constant axis, counted from the front."""
    axis = require_constant(value, "the axis")
    if axis.size != 1 or not -rank <= axis.item() < rank:
        raise Unsupported("the axis is out of range")
    return int(axis.item()) % rank
