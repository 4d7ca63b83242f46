"""Ops on the diagonals of a batch of matrices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import TENSORS, lowers, rank, require_constant
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.fill import chosen
from tftrt_py.lowering.rules.shape import reshaped
from tftrt_py.lowering.rules.slice import taken
from tftrt_py.lowering.rules.symbolic import Operand


def _versions(op: str) -> tuple[str, ...]:
    return op, f"{op}V2", f"{op}V3"


@dataclass(frozen=True)
class _Band:
    """Diagonals `low` to `high` of a matrix, packed highest first as rows of one length."""

    low: int
    high: int
    align: str
    rows: Operand
    columns: Operand

    @property
    def length(self) -> Operand:
        return sym.minimum(self.rows + min(self.high, 0), self.columns - max(self.low, 0))

    @property
    def packed_sizes(self) -> list[Operand]:
        return [self.length] if self.low == self.high else [self.high - self.low + 1, self.length]

    def length_of(self, diagonal: Operand) -> Operand:
        return sym.minimum(self.rows + sym.minimum(diagonal, 0), self.columns - sym.maximum(diagonal, 0))

    def indent_of(self, diagonal: Operand) -> Operand:
        """How much padding comes before the diagonal in its packed row."""
        if self.low == self.high or self.align == "LEFT_LEFT":
            return 0
        upper, lower = (side == "RIGHT" for side in self.align.split("_"))
        slack = self.length - self.length_of(diagonal)
        return sym.where(diagonal > 0, slack if upper else 0, slack if lower else 0)


def _diagonals(b: Builder, node: Node, slot: int) -> tuple[int, int]:
    k = require_constant(node.inputs[slot], "k").ravel().tolist() if len(node.inputs) > slot else [0]
    sym.require(b, len(k) in (1, 2) and k[0] <= k[-1], "k is not a range of diagonals")
    return k[0], k[-1]


def _band(b: Builder, node: Node, diagonals: tuple[int, int], rows: Operand, columns: Operand) -> _Band:
    for k in filter(None, diagonals):
        sym.require(b, columns > k if k > 0 else rows > -k, "k is outside the matrix")
    return _Band(*diagonals, node.attr("align", "LEFT_LEFT"), rows, columns)


def _padding(b: Builder, node: Node) -> OnnxValue:
    return b.value(node.inputs[-1]) if len(node.inputs) > 1 else b.constant(0, node.inputs[0].dtype)


def _read_flat(b: Builder, x: Value, batch: Sequence[Operand], positions: Operand) -> OnnxValue:
    """Reads from what follows the batch axes, as one axis. A position outside it reads some entry."""
    count = sym.product(sym.sizes_of(b, x)[len(batch) :])
    return taken(b, reshaped(b, b.value(x), [*batch, count]), sym.clamp(positions, 0, count - 1), len(batch))


def _unpacked(b: Builder, band: _Band, packed: Value, batch: Sequence[Operand], rest: OnnxValue) -> OnnxValue:
    sym.require_same_sizes(b, sym.sizes_of(b, packed), [*batch, *band.packed_sizes])
    row, column = sym.grid(b, band.rows, band.columns)
    diagonal = column - row
    positions = (band.high - diagonal) * band.length + sym.minimum(row, column) + band.indent_of(diagonal)
    inside = (diagonal >= band.low) & (diagonal <= band.high)
    return chosen(b, inside, _read_flat(b, packed, batch, positions), rest, packed.dtype)


@lowers(*_versions("MatrixDiag"), dtypes=TENSORS)
def matrix_diag(b: Builder, node: Node) -> OnnxValue:
    """k, num_rows and num_cols must be constant."""
    packed, (low, high) = node.inputs[0], _diagonals(b, node, 1)
    sizes = sym.sizes_of(b, packed)
    rows, columns = [require_constant(v, "the size").item() for v in node.inputs[2:4]] or (-1, -1)
    least_rows, least_columns = sizes[-1] - min(high, 0), sizes[-1] + max(low, 0)
    if rows == columns == -1:
        rows = columns = sizes[-1] + max(-high, low, 0)
    else:
        rows, columns = least_rows if rows == -1 else rows, least_columns if columns == -1 else columns
    band = _band(b, node, (low, high), rows, columns)
    return _unpacked(b, band, packed, sizes[: -1 if low == high else -2], _padding(b, node))


@lowers(*_versions("MatrixSetDiag"), dtypes=TENSORS)
def matrix_set_diag(b: Builder, node: Node) -> OnnxValue:
    """k must be constant."""
    x, packed = node.inputs[:2]
    *batch, rows, columns = sym.sizes_of(b, x)
    return _unpacked(b, _band(b, node, _diagonals(b, node, 2), rows, columns), packed, batch, b.value(x))


@lowers(*_versions("MatrixDiagPart"), dtypes=TENSORS)
def matrix_diag_part(b: Builder, node: Node) -> OnnxValue:
    """k must be constant."""
    x = node.inputs[0]
    *batch, rows, columns = sym.sizes_of(b, x)
    band = _band(b, node, _diagonals(b, node, 1), rows, columns)
    is_single = band.low == band.high
    diagonal = band.high if is_single else band.high - sym.trailing(sym.arange(b, band.high - band.low + 1))
    step = sym.arange(b, band.length) - band.indent_of(diagonal)
    positions = (step + sym.maximum(-diagonal, 0)) * columns + step + sym.maximum(diagonal, 0)
    found = _read_flat(b, x, batch, positions)
    if is_single:
        return found
    return chosen(b, (step >= 0) & (step < band.length_of(diagonal)), found, _padding(b, node), x.dtype)


@lowers("Diag", dtypes=TENSORS)
def diag(b: Builder, node: Node) -> OnnxValue:
    [x] = node.inputs
    sizes = sym.sizes_of(b, x)
    count = sym.product(sizes)
    eye = sym.equal(*sym.grid(b, count, count))
    matrix = chosen(b, eye, reshaped(b, b.value(x), [count]), b.constant(0, x.dtype), x.dtype)
    return reshaped(b, matrix, sizes + sizes)


@lowers("DiagPart", dtypes=TENSORS)
def diag_part(b: Builder, node: Node) -> OnnxValue:
    [x] = node.inputs
    sizes, half = sym.sizes_of(b, x), rank(x) // 2
    sym.require_same_sizes(b, sizes[:half], sizes[half:])
    count = sym.product(sizes[:half])
    return reshaped(b, _read_flat(b, x, [], sym.arange(b, count) * (count + 1)), sizes[:half])


@lowers("MatrixBandPart", dtypes=TENSORS)
def matrix_band_part(b: Builder, node: Node) -> OnnxValue:
    x = node.inputs[0]
    sym.require(b, rank(x) >= 2, "its input is not a matrix")
    sizes = sym.size_of(b, x, -2), sym.size_of(b, x, -1)
    row, column = sym.grid(b, *sizes)
    inside: Operand = True
    for limit, size, (far, near) in zip(node.inputs[1:], sizes, ((row, column), (column, row)), strict=True):
        [width] = sym.entries(b, limit)
        if (width < 0) is not True:
            sym.require(b, size >= width, "the band is wider than the matrix")
            inside &= (width < 0) | (far <= near + width)
    return b.value(x) if inside is True else chosen(b, inside, b.value(x), b.constant(0, x.dtype), x.dtype)
