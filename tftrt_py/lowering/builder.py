"""Emits the ONNX nodes of one graph."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from tftrt_py.graph.ir import Value
from tftrt_py.graph.types import Constant, Shape, numpy_dtype

OPSET = 20
# An ONNX node is named SOURCE|NUMBER, after the TensorFlow node that it came from.
NAME_SEPARATOR = "|"
_AS_FLOAT32 = "tftrt.as_float32"
VALIDITY_OUTPUT = "valid"
# Past either end of any axis. ONNX Runtime gives the largest int32 and int64 a meaning of their own.
FAR = 2**31 - 2

OnnxValue = ir.Value
# An OnnxValue, or whatever object the rules of a variant type agree on.
Lowered = Any
Flavour = Literal["rtx", "classic"]


# TensorRT cannot compute in narrow integers, nor ONNX Runtime in bfloat16. Inside an engine such a
# tensor is held in a wider type, and `Builder.confine` keeps its values to those of its own.
CARRIERS = {"uint8": "int32", "int8": "int32", "uint16": "int32", "int16": "int32", "bfloat16": "float32"}


def carrier(dtype: str) -> str:
    return CARRIERS.get(dtype, dtype)


def stored_dtype(dtype: str) -> ir.DataType:
    """The type of a weight, or of an engine's input or output."""
    return ir.DataType.from_numpy(numpy_dtype(dtype))


def onnx_dtype(dtype: str) -> ir.DataType:
    """The type that rules compute in."""
    return stored_dtype(carrier(dtype))


def source_of(onnx_node_name: str) -> str:
    return onnx_node_name.rpartition(NAME_SEPARATOR)[0]


def describe(value: OnnxValue, dtype: str, shape: Shape) -> OnnxValue:
    value.type = ir.TensorType(onnx_dtype(dtype))
    value.shape = None if shape is None else ir.Shape(shape)
    return value


@dataclass(frozen=True)
class Complex:
    """A complex64 tensor, which only the rules that say `takes_complex` can make or read."""

    real: OnnxValue
    imag: OnnxValue


class Mark(NamedTuple):
    """Tells the optimizer that several nodes add up to one op on this input."""

    op: str
    input: OnnxValue
    settings: tuple[Any, ...] = ()

    def on(self, result: OnnxValue) -> OnnxValue:
        result.meta[Mark.__name__] = self
        return result


class Builder:
    """A rule reads the source graph and writes only here. Weights are held by reference, unread."""

    def __init__(self, flavour: Flavour, parent: Builder | None = None) -> None:
        self.flavour = flavour
        self.nodes: list[ir.Node] = []
        self.checks: list[OnnxValue] = []
        self.source: str = parent.source if parent else ""
        # Shared with subgraphs, which read every initializer from the main graph's scope.
        self.initializers: dict[Any, OnnxValue] = parent.initializers if parent else {}
        self._numbers: itertools.count[int] = parent._numbers if parent else itertools.count()
        # Tensors none of whose dynamic dimensions can be 0.
        self.never_empty: set[Value] = parent.never_empty if parent else set()
        self.parent = parent
        # A subgraph sees the tensors of the graphs around it.
        self._lowered: ChainMap[Value, Lowered] = parent._lowered.new_child() if parent else ChainMap()

    def subgraph(self) -> Builder:
        """A builder for the body of an If or Loop. Its `checks` are the caller's to carry out."""
        return Builder(self.flavour, self)

    def bind(self, value: Value, lowered: Lowered) -> None:
        self._lowered[value] = lowered

    def value(self, value: Value) -> Lowered:
        """The ONNX form of a TensorFlow tensor."""
        constant = value.facts.constant
        if constant is None:
            return self._lowered[value]
        return self.cast(self._initializer(constant, constant), value.dtype)

    def has(self, value: Value) -> bool:
        """Whether a tensor that is not one of the node's own inputs can be read."""
        return value in self._lowered

    def may_become_empty(self, value: Value) -> bool:
        return (value.shape is None or None in value.shape) and value not in self.never_empty

    def values(self, values: Iterable[Value]) -> list[Lowered]:
        return [self.value(value) for value in values]

    def input(self, dtype: str, shape: Shape, name: str | None = None) -> OnnxValue:
        return describe(ir.Value(name=name or f"v{next(self._numbers)}"), dtype, shape)

    def constant(self, data: Any, dtype: str) -> OnnxValue:
        array = np.asarray(data, numpy_dtype(dtype)).astype(numpy_dtype(carrier(dtype)), copy=False)
        dtype = carrier(dtype)
        return self._initializer((dtype, array.shape, array.tobytes()), Constant.of(array, dtype))

    def int64s(self, data: Iterable[int] | np.ndarray) -> OnnxValue:
        return self.constant(list(data), "int64")

    def _initializer(self, key: Any, constant: Constant) -> OnnxValue:
        if key not in self.initializers:
            value = self.input(constant.dtype, constant.shape, f"c{next(self._numbers)}")
            value.dtype = dtype = stored_dtype(constant.dtype)
            value.const_value = ir.LazyTensor(
                lambda: ir.Tensor(constant.array, dtype), dtype, ir.Shape(constant.shape), name=value.name
            )
            self.initializers[key] = value
        return self.initializers[key]

    def ops(self, op_type: str, *inputs: OnnxValue | None, outputs: int, **attrs: Any) -> Sequence[OnnxValue]:
        """Emits a node with several outputs. An attribute that is None is left out."""
        node = ir.Node(
            "",
            op_type,
            inputs,
            ir.convenience.convert_attributes({k: v for k, v in attrs.items() if v is not None}),
            num_outputs=outputs,
            name=f"{self.source}{NAME_SEPARATOR}{next(self._numbers)}",
        )
        for output in node.outputs:
            output.name = f"v{next(self._numbers)}"
        self.nodes.append(node)
        return node.outputs

    def op(self, op_type: str, *inputs: OnnxValue | None, **attrs: Any) -> OnnxValue:
        return self.ops(op_type, *inputs, outputs=1, **attrs)[0]

    def cast(self, x: OnnxValue, dtype: str) -> OnnxValue:
        return self._cast(x, onnx_dtype(dtype))

    def load(self, x: OnnxValue, dtype: str) -> OnnxValue:
        """An engine's input, in its carrier."""
        if dtype != "uint8":
            return self.cast(x, dtype)
        floats = self.cast(x, "float32")  # TensorRT promises to convert uint8 only to and from floats.
        carried = self.cast(floats, dtype)
        carried.meta[_AS_FLOAT32] = floats
        return carried

    def store(self, x: OnnxValue, dtype: str) -> OnnxValue:
        """A new node that gives the tensor in its own type."""
        if dtype not in CARRIERS:
            return self.op("Identity", x)
        return self._cast(self.cast(x, "float32") if dtype == "uint8" else x, stored_dtype(dtype))

    def confine(self, x: OnnxValue, dtype: str) -> OnnxValue:
        """Rounds or wraps a result that was computed in the carrier of this type."""
        if dtype not in CARRIERS:
            return x
        if dtype == "bfloat16":
            return self.cast(self.store(x, dtype), dtype)
        limits = np.iinfo(dtype)
        count = self.constant(1 << limits.bits, "int32")
        if limits.min == 0:
            return self.op("Mod", x, count)
        lowest = self.constant(limits.min, "int32")
        return self.op("Add", self.op("Mod", self.op("Sub", x, lowest), count), lowest)

    def _cast(self, x: OnnxValue, target: ir.DataType) -> OnnxValue:
        if x.dtype == target:
            return x
        if target == ir.DataType.FLOAT and _AS_FLOAT32 in x.meta:
            return x.meta[_AS_FLOAT32]
        result = self.op("Cast", x, to=int(target))
        result.type, result.shape = ir.TensorType(target), x.shape
        return result

    def indices(self, value: Value) -> OnnxValue:
        """An integer tensor as int64, which is what ONNX takes for shapes, axes and most indices."""
        if value.constant is not None:
            return self.constant(value.constant, "int64")
        return self.cast(self.value(value), "int64")

    def dim(self, value: Value, axis: int) -> OnnxValue:
        """One dimension, as an int64 vector of length 1. It is a constant where it is static."""
        assert value.shape is not None
        axis %= len(value.shape)
        size = value.shape[axis]
        if size is not None:
            return self.int64s([size])
        return self.op("Shape", self.value(value), start=axis, end=axis + 1)

    def vector(self, parts: Sequence[int | OnnxValue]) -> OnnxValue:
        """Joins numbers and int64 vectors into one int64 vector."""
        pieces: list[OnnxValue] = []
        for is_number, run in itertools.groupby(parts, lambda part: not isinstance(part, ir.Value)):
            group: list[Any] = list(run)
            pieces += [self.int64s(group)] if is_number else group
        if len(pieces) > 1:
            return self.op("Concat", *pieces, axis=0)
        return pieces[0] if pieces else self.int64s([])

    def shape(self, value: Value) -> OnnxValue:
        """The whole shape, as an int64 vector whose static entries are constants."""
        assert value.shape is not None
        return self.vector([self.dim(value, i) if n is None else n for i, n in enumerate(value.shape)])

    def require(self, condition: OnnxValue) -> None:
        """Hands the call to the native segment unless every entry of this bool tensor is true.

        It is for data on which TensorFlow raises, or gives what ONNX does not. The engine still
        runs to its end, so clamp whatever could make it read out of bounds.
        """
        self.checks.append(condition)

    def all_checks(self) -> OnnxValue | None:
        """A bool scalar that is true if every requirement so far holds."""
        verdict = None
        for check in self.checks:
            if check.shape is None or len(check.shape):
                if check.shape is None:  # It may be a scalar, which TensorRT does not reduce.
                    check = self.op("Unsqueeze", check, self.int64s([0]))
                # Counting the failures gives the right answer for an empty tensor too.
                failures = self.op("ReduceSum", self.cast(self.op("Not", check), "int32"), keepdims=0)
                check = self.op("Equal", failures, self.constant(0, "int32"))
            verdict = check if verdict is None else self.op("And", verdict, check)
        return verdict
