"""Matrix products and Einsum."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Sequence
from dataclasses import dataclass

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import FLOATS, INTEGERS, NUMBERS, dims, lowers, rank
from tftrt_py.lowering.rules.shape import transposed
from tftrt_py.lowering.rules.slice import Cut, sliced
from tftrt_py.lowering.rules.windows import refuse_empty

_MAX_INTEGER_DEPTH = 64
_EXACT_INT8_DEPTH = 2**24 // 128**2

# A letter, or the place of an axis that an ellipsis stands for, counted back from its end.
Label = str | int


@lowers("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", dtypes=None)
def matmul(b: Builder, node: Node) -> OnnxValue:
    """For integers, the summed axis must be static, and at most 64 long unless they are int8."""
    left, right = node.inputs
    dtype = node.outputs[0].dtype
    is_quantized = (left.dtype, right.dtype, dtype) == ("int8", "int8", "int32")
    if not is_quantized and (dtype not in NUMBERS or {left.dtype, right.dtype} != {dtype}):
        raise Unsupported(f"a {dtype} product of {left.dtype} and {right.dtype} is not supported")
    refuse_empty(node)
    flips = [
        node.attr(name) for name in (("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y"))
    ]
    if node.op == "BatchMatMul":  # The first version does not broadcast.
        for axis in range(rank(left) - 2):
            _require_equal(b, (left, axis), (right, axis))
    x, y = (b.cast(b.value(v), "float32") if is_quantized else b.value(v) for v in node.inputs)
    x, y = (
        transposed(b, z, [*range(rank(v) - 2), rank(v) - 1, rank(v) - 2]) if flip else z
        for z, v, flip in zip((x, y), node.inputs, flips, strict=True)
    )
    if dtype in INTEGERS:
        product = _int8_product if is_quantized else _integer_product
        return product(b, x, y, (left, -2 if flips[0] else -1), (right, -1 if flips[1] else -2))
    return b.confine(b.op("MatMul", x, y), dtype)


def _depth(b: Builder, summed: Sequence[tuple[Value, int]]) -> int:
    """The length of the summed axis, or 0 if it is dynamic."""
    _require_equal(b, *summed)
    return max(dims(value)[axis] or 0 for value, axis in summed)


def _int8_product(b: Builder, x: OnnxValue, y: OnnxValue, *summed: tuple[Value, int]) -> OnnxValue:
    """In float32, over runs that are short enough for it to be exact."""
    depth = _depth(b, summed)
    if not depth:
        raise Unsupported("an integer product must sum over a static axis")

    def run(z: OnnxValue, axis: int, start: int) -> OnnxValue:
        return sliced(b, z, [Cut(axis, start, start + _EXACT_INT8_DEPTH)] if depth > _EXACT_INT8_DEPTH else [])

    across, down = rank(summed[0][0]) - 1, rank(summed[1][0]) - 2
    terms = [
        b.cast(b.op("MatMul", run(x, across, start), run(y, down, start)), "int32")
        for start in range(0, depth, _EXACT_INT8_DEPTH)
    ]
    return functools.reduce(lambda total, term: b.op("Add", total, term), terms)


def _integer_product(b: Builder, x: OnnxValue, y: OnnxValue, *summed: tuple[Value, int]) -> OnnxValue:
    """TensorRT has no integer MatMul. A sum of outer products is exact, and wraps as TensorFlow does."""
    depth = _depth(b, summed)
    if not 0 < depth <= _MAX_INTEGER_DEPTH:
        raise Unsupported(f"an integer product must sum over a static axis of at most {_MAX_INTEGER_DEPTH}")
    terms = [
        b.op("Mul", b.op("Gather", x, b.int64s([k]), axis=-1), b.op("Gather", y, b.int64s([k]), axis=-2))
        for k in range(depth)
    ]
    return functools.reduce(lambda total, term: b.op("Add", total, term), terms)


def _require_equal(b: Builder, one: tuple[Value, int], other: tuple[Value, int]) -> None:
    if any(dims(value)[axis] is None for value, axis in (one, other)):
        b.require(b.op("Equal", b.dim(*one), b.dim(*other)))


@dataclass
class _Term:
    """An Einsum operand. `labels` name the axes that `tensor` has now, and `places` those of `source`."""

    source: Value
    places: list[Label]
    tensor: OnnxValue
    labels: list[Label]

    def axis(self, label: Label) -> tuple[Value, int]:
        return self.source, self.places.index(label)

    def size(self, b: Builder, labels: Sequence[Label]) -> int | OnnxValue:
        """The product of these dimensions."""
        axes = [self.places.index(label) for label in labels]
        static = math.prod(dims(self.source)[axis] or 1 for axis in axes)
        factors = [b.dim(self.source, axis) for axis in axes if dims(self.source)[axis] is None]
        if not factors:
            return static
        return functools.reduce(lambda p, q: b.op("Mul", p, q), factors, b.int64s([static]))

    def keep(self, b: Builder, wanted: Sequence[Label]) -> None:
        """Sums over the other axes."""
        if axes := [axis for axis, label in enumerate(self.labels) if label not in wanted]:
            self.tensor = b.op("ReduceSum", self.tensor, b.int64s(axes), keepdims=0)
            self.labels = [label for label in self.labels if label in wanted]

    def grouped(self, b: Builder, groups: Sequence[Sequence[Label]]) -> OnnxValue:
        """The tensor with one axis for each group of labels."""
        x = transposed(b, self.tensor, [self.labels.index(label) for group in groups for label in group])
        if all(len(group) == 1 for group in groups):
            return x
        return b.op("Reshape", x, b.vector([self.size(b, group) for group in groups]), allowzero=1)


@lowers("Einsum", dtypes=FLOATS)
def einsum(b: Builder, node: Node) -> OnnxValue:
    """No label may be repeated in the output."""
    refuse_empty(node)
    operands, _, produced = node.attr("equation").replace(" ", "").partition("->")
    wanted = _labels(produced, rank(node.outputs[0]))
    if len(set(wanted)) < len(wanted):
        raise Unsupported("a label is repeated in its output")
    terms = [_term(b, value, text) for value, text in zip(node.inputs, operands.split(","), strict=True)]
    if len(terms) == 1:
        terms[0].keep(b, wanted)
        y, labels = terms[0].tensor, terms[0].labels
    else:
        y, labels = _contract(b, terms, wanted)
    return transposed(b, y, [labels.index(label) for label in wanted])


def _labels(text: str, rank: int) -> list[Label]:
    head, _, tail = text.partition("...")
    return [*head, *range(len(head) + len(tail) - rank, 0), *tail]


def _term(b: Builder, value: Value, text: str) -> _Term:
    places = _labels(text, rank(value))
    labels, x = list(dict.fromkeys(places)), b.value(value)
    if labels != places:
        for axis, label in enumerate(places):
            _require_equal(b, (value, axis), (value, places.index(label)))
        letters = dict(zip(labels, string.ascii_lowercase, strict=False))
        x = b.op("Einsum", x, equation=f"{''.join(map(letters.__getitem__, places))}->{''.join(letters.values())}")
    return _Term(value, places, x, labels)


def _contract(b: Builder, terms: list[_Term], wanted: list[Label]) -> tuple[OnnxValue, list[Label]]:
    """One MatMul, and the labels of its result."""
    left, right = terms
    left.keep(b, wanted + right.labels)
    right.keep(b, wanted + left.labels)
    shared = [label for label in left.labels if label in right.labels]
    for label in shared:
        if isinstance(label, str):  # Only an ellipsis broadcasts.
            _require_equal(b, left.axis(label), right.axis(label))
    # The operand whose own axes come first in the output goes on the left, which spares a transpose.
    own = [label for label in wanted if label not in shared]
    if own and own[0] in right.labels and own[-1] in left.labels:
        left, right = right, left
    batch = [label for label in wanted if label in shared]
    summed = [label for label in shared if label not in wanted]
    rows, columns = ([label for label in own if label in term.labels] for term in (left, right))
    stacked = [[label] for label in batch]
    # Against a plain matrix, the rows need not be merged into one axis.
    row_groups = [rows] if batch or not rows else [[label] for label in rows]
    y = b.op(
        "MatMul",
        left.grouped(b, [*stacked, *row_groups, summed]),
        right.grouped(b, [*stacked, summed, columns]),
    )
    if any(len(group) != 1 for group in (*row_groups, columns)):
        sizes = [
            b.op("Shape", y, start=axis, end=axis + 1) if isinstance(label, int) else left.size(b, [label])
            for axis, label in enumerate(batch)
        ]
        sizes += [left.size(b, [label]) for label in rows] + [right.size(b, [label]) for label in columns]
        y = b.op("Reshape", y, b.vector(sizes), allowzero=1)
    return y, batch + rows + columns
