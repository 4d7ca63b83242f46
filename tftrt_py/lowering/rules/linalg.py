"""Solvers for small matrices, such as those of camera geometry. Each column's elimination is written out."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import FAR, Builder, OnnxValue
from tftrt_py.lowering.registry import dims, lowers, rank
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.fill import expanded
from tftrt_py.lowering.rules.join import joined
from tftrt_py.lowering.rules.shape import squeezed, transposed
from tftrt_py.lowering.rules.slice import Cut, sliced
from tftrt_py.lowering.rules.symbolic import Expr
from tftrt_py.lowering.rules.unary import is_finite

_MAX_ORDER = 10
# Below this share of the largest entry, a pivot is mostly rounding error, and TensorFlow's may be 0.
_LEAST_PIVOT = 1e-4


class _Matrices:
    """The square matrices that are a node's first input. Every tensor here keeps both matrix axes."""

    def __init__(self, b: Builder, node: Node) -> None:
        self.b, value = b, node.inputs[0]
        self.rank = rank(value)
        sym.require(b, self.rank >= 2 and 0 not in dims(value), "its input is empty or not a matrix")
        self.order = dims(value)[-1] or dims(value)[-2] or 0
        sym.require(b, 0 < self.order <= _MAX_ORDER, f"the matrix must be static, with at most {_MAX_ORDER} rows")
        self.sizes = sym.sizes_of(b, value)
        sym.require_same_sizes(b, self.sizes[-2:], [self.order] * 2)
        self.down, self.across = self.rank - 2, self.rank - 1
        self.rows = np.arange(self.order)[:, None]
        self.entries = sym.floats(b, value)

    def flipped(self, x: Expr) -> Expr:
        return Expr(self.b, transposed(self.b, x.value, [*range(self.down), self.across, self.down]), "float32")

    def line(self, x: Expr, axis: int, index: int) -> Expr:
        return x.apply("Gather", self.b.int64s([index]), axis=axis)

    def keep_triangle(self, lower: bool) -> None:
        mask = np.tri(self.order, dtype=bool)
        self.entries = sym.where(mask if lower else mask.T, self.entries, 0.0)

    def least_pivot(self) -> Expr:
        self.b.require(is_finite(self.b, self.entries.value))
        largest = self.entries.apply("Abs").apply("ReduceMax", self.b.int64s([self.down, self.across]))
        return largest * _LEAST_PIVOT

    def eliminate(self, sides: Sequence[OnnxValue], swaps: bool = True) -> tuple[OnnxValue, list[Expr]]:
        """Gauss-Jordan. Gives the solution for the right-hand sides, and the factors of the determinant."""
        b, least, factors = self.b, self.least_pivot(), []
        x = Expr(b, joined(b, [self.entries.value, *sides], self.across), "float32")
        for k in range(self.order):
            row, sign = self.line(x, self.down, k), 1
            if swaps and k < self.order - 1:
                heights = sym.where(self.rows >= k, self.line(x, self.across, k).apply("Abs"), -1.0)
                best = Expr(b, b.op("ArgMax", heights.value, axis=self.down))
                is_best = sym.equal(best, self.rows)
                best_row = sym.where(is_best, x, 0.0).apply("ReduceSum", b.int64s([self.down]))
                x, row, sign = sym.where(is_best, row, x), best_row, sym.where(sym.equal(best, k), 1.0, -1.0)
            pivot = self.line(row, self.across, k)
            b.require((pivot.apply("Abs") > least).value)
            factors.append(pivot * sign)
            row /= pivot
            x = sym.where(self.rows == k, row, x - self.line(x, self.across, k) * row)
        return sliced(b, x.value, [Cut(self.across, self.order, FAR)]), factors

    def product(self, factors: Sequence[Expr]) -> OnnxValue:
        return squeezed(self.b, functools.reduce(operator.mul, factors).value, [self.down, self.across])


@lowers("MatrixInverse", "MatrixSolve", "MatrixTriangularSolve", dtypes=("float32",))
def solve(b: Builder, node: Node) -> OnnxValue:
    """At most 10 rows, and no broadcasting. A nearly singular matrix runs in TensorFlow."""
    matrices = _Matrices(b, node)
    if node.op == "MatrixInverse":
        sides = expanded(b, b.constant(np.eye(matrices.order), "float32"), matrices.sizes)
    else:
        sym.require_same_sizes(b, sym.sizes_of(b, node.inputs[1])[:-1], matrices.sizes[:-1])
        sym.require(b, 0 not in dims(node.inputs[1]), "its right-hand side is empty")
        sides = b.value(node.inputs[1])
        b.require(is_finite(b, sides))
    is_triangular = node.op == "MatrixTriangularSolve"
    if is_triangular:
        matrices.keep_triangle(node.attr("lower"))
    if node.attr("adjoint"):
        matrices.entries = matrices.flipped(matrices.entries)
    return matrices.eliminate([sides], swaps=not is_triangular)[0]


@lowers("MatrixDeterminant", "LogMatrixDeterminant", dtypes=("float32",))
def determinant(b: Builder, node: Node) -> list[OnnxValue]:
    """At most 10 rows. A nearly singular matrix runs in TensorFlow."""
    matrices = _Matrices(b, node)
    _, factors = matrices.eliminate([])
    if node.op == "MatrixDeterminant":
        return [matrices.product(factors)]
    logarithm = functools.reduce(operator.add, (x.apply("Abs").apply("Log") for x in factors))
    return [matrices.product([x.apply("Sign") for x in factors]), matrices.product([logarithm])]


@lowers("Cholesky", dtypes=("float32",))
def cholesky(b: Builder, node: Node) -> OnnxValue:
    """At most 10 rows. A matrix that is not clearly positive definite runs in TensorFlow."""
    matrices = _Matrices(b, node)
    matrices.keep_triangle(lower=True)
    x, least, columns = matrices.entries, matrices.least_pivot(), []
    for k in range(matrices.order):
        column = matrices.line(x, matrices.across, k)
        pivot = matrices.line(column, matrices.down, k)
        b.require((pivot > least).value)
        column = sym.where(matrices.rows >= k, column / pivot.apply("Sqrt"), 0.0)
        columns.append(column.value)
        x -= column * matrices.flipped(column)
    return joined(b, columns, matrices.across)
