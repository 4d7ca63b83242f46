"""Ops that put entries in order. Ties go to the lowest index, and NaN hands the call back."""

from __future__ import annotations

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import lowers, rank
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import ALL_NUMBERS, apply, require_same_size, unsqueeze
from tftrt_py.lowering.rules.reduce import require_entries, require_no_nan
from tftrt_py.lowering.rules.symbolic import Operand
from tftrt_py.lowering.rules.unary import is_finite

_MAX_K = 3840


def _as_matrix(b: Builder, x: OnnxValue, value: Value) -> OnnxValue:
    """TensorRT cannot rank the entries of a vector."""
    return unsqueeze(b, x, [0]) if rank(value) == 1 else x


def _from_matrix(b: Builder, x: OnnxValue, value: Value) -> OnnxValue:
    return b.op("Squeeze", x, b.int64s([0])) if rank(value) == 1 else x


@lowers("ArgMax", "ArgMin", dtypes=(*ALL_NUMBERS, "bool"))
def arg_extreme(b: Builder, node: Node) -> OnnxValue:
    """The axis must be constant."""
    value = node.inputs[0]
    axis = sym.constant_axis(node.inputs[1], rank(value))
    require_entries(b, value, [axis])
    x = b.cast(b.value(value), "int32") if value.dtype == "bool" else b.value(value)
    require_no_nan(b, x, [axis], value.dtype)
    found = b.op(node.op, _as_matrix(b, x, value), axis=axis + (rank(value) == 1), keepdims=0)
    return b.cast(_from_matrix(b, found, value), node.outputs[0].dtype)


def _top(b: Builder, value: Value, k: Operand, largest: bool) -> list[OnnxValue]:
    """The values and int64 indices of the first k entries of the last axis."""
    sym.require(b, rank(value) > 0, "its input is a scalar")
    size = sym.size_of(b, value, -1)
    sym.require(b, (k >= 1) & (k <= _MAX_K), f"TensorRT finds between 1 and {_MAX_K} top entries")
    sym.require(b, k <= size, "it asks for more entries than there are")
    if not sym.is_known(k):
        k = sym.clamp(k, 1, sym.minimum(size, _MAX_K))
    require_no_nan(b, b.value(value), [rank(value) - 1], value.dtype)
    x = _as_matrix(b, b.value(value), value)
    results = b.ops("TopK", x, sym.vector(b, [k]), outputs=2, axis=-1, largest=int(largest))
    return [_from_matrix(b, result, value) for result in results]


@lowers("TopK", "TopKV2", dtypes=ALL_NUMBERS)
def top_k(b: Builder, node: Node) -> list[OnnxValue]:
    """Sorted results only, and k from 1 to 3840."""
    [k] = sym.entries(b, node.inputs[1]) if node.op == "TopKV2" else [node.attr("k")]
    if not node.attr("sorted") and not sym.is_exactly(k, 1):
        raise Unsupported("the order of unsorted results is TensorFlow's own")
    values, indices = _top(b, node.inputs[0], k, largest=True)
    return [values, b.cast(indices, node.outputs[1].dtype)]


@lowers("NthElement", dtypes=ALL_NUMBERS)
def nth_element(b: Builder, node: Node) -> OnnxValue:
    """n must be below 3840."""
    [n] = sym.entries(b, node.inputs[1])
    values, _ = _top(b, node.inputs[0], n + 1, largest=node.attr("reverse"))
    return b.op("ReduceMin" if node.attr("reverse") else "ReduceMax", values, b.int64s([-1]), keepdims=0)


@lowers("InTopK", "InTopKV2", dtypes=None)
def in_top_k(b: Builder, node: Node) -> OnnxValue:
    """A target that is out of range, or a score that is not finite, runs in TensorFlow."""
    predictions, targets = node.inputs[:2]
    require_same_size(b, predictions, 0, targets, 0)
    scores = b.value(predictions)
    b.require(is_finite(b, scores))
    column = sym.trailing(sym.in_bounds(b, sym.integers(b, targets), sym.size_of(b, predictions, 1)))
    own = b.op("GatherElements", scores, sym.tensor(b, column), axis=1)
    better = b.op("ReduceSum", b.cast(b.op("Greater", scores, own), "int64"), b.int64s([1]), keepdims=0)
    k = b.indices(node.inputs[2]) if node.op == "InTopKV2" else node.attr("k")
    return apply(b, "Less", better, k, dtype="int64")
