"""The real Fourier transforms as matrix products, and the ops between floats and complex numbers."""

from __future__ import annotations

import numpy as np

from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, Complex, OnnxValue
from tftrt_py.lowering.registry import dims, lowers, rank, require_constant
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.arithmetic import require_same_shape
from tftrt_py.lowering.rules.slice import Cut, sliced

_MAX_LENGTH = 1024  # Its two matrices take 4 MB.


def _basis(b: Builder, node: Node) -> np.ndarray:
    """The forward transform, as [samples, frequencies]."""
    sym.require(b, node.attr("Treal") == "float32", "TensorRT has no float64 tensors")
    sym.require(b, 0 not in dims(node.inputs[0]), "its input is empty")
    length = require_constant(node.inputs[1], "the length").item()
    sym.require(b, 0 < length <= _MAX_LENGTH, f"the length must be 1 to {_MAX_LENGTH}")
    # Rounding makes the zeros exact.
    roots = np.exp(-2j * np.pi * np.arange(length) / length).round(12)
    return roots[np.outer(np.arange(length), np.arange(length // 2 + 1)) % length]


def _times(b: Builder, source: Value, x: OnnxValue, matrix: np.ndarray) -> OnnxValue:
    """`x` has the shape of `source`. Entries past the rows of the matrix are ignored."""
    size, rows = sym.size_of(b, source, -1), len(matrix)
    sym.require(b, size >= rows, "its input is shorter than the transform")
    cuts = [] if sym.is_exactly(size, rows) else [Cut(rank(source) - 1, 0, rows)]
    return b.op("MatMul", sliced(b, x, cuts), b.constant(matrix, "float32"))


def _parts(b: Builder, value: Value) -> Complex:
    sym.require(b, not value.is_constant, "TensorRT has no complex64 constants")
    return b.value(value)


@lowers("RFFT", dtypes=None, takes_complex=True)
def real_transform(b: Builder, node: Node) -> Complex:
    """Of a constant length up to 1024, in float32."""
    signal, basis = node.inputs[0], _basis(b, node)
    return Complex(*(_times(b, signal, b.value(signal), part) for part in (basis.real, basis.imag)))


@lowers("IRFFT", dtypes=None, takes_complex=True)
def inverse_transform(b: Builder, node: Node) -> OnnxValue:
    """Of a constant length up to 1024, in float32, with a static number of frequencies."""
    spectrum, basis = node.inputs[0], _basis(b, node)
    sym.require(b, dims(spectrum)[-1] is not None, "the number of frequencies must be static")
    length, frequencies = basis.shape
    # A frequency also stands for its mirror image, unless that is itself.
    counts = np.where(2 * np.arange(frequencies) % length, 2, 1)
    z, matrix = _parts(b, spectrum), (basis * counts / length).T
    return b.op("Add", _times(b, spectrum, z.real, matrix.real), _times(b, spectrum, z.imag, matrix.imag))


@lowers("Complex", dtypes=("float32",), takes_complex=True)
def from_floats(b: Builder, node: Node) -> Complex:
    """Without broadcasting."""
    require_same_shape(b, *node.inputs)
    return Complex(*b.values(node.inputs))


@lowers("Real", "Imag", "ComplexAbs", dtypes=("complex64",), takes_complex=True)
def to_floats(b: Builder, node: Node) -> OnnxValue:
    z = _parts(b, node.inputs[0])
    if node.op != "ComplexAbs":
        return z.real if node.op == "Real" else z.imag
    # Scaled, since the squares could overflow or vanish.
    real, imag = (sym.Expr(b, b.op("Abs", part), "float32") for part in (z.real, z.imag))
    larger = sym.maximum(real, imag)
    ratio = sym.where(sym.equal(real, imag), 1.0, sym.minimum(real, imag) / larger)
    return (larger * (ratio * ratio + 1.0).apply("Sqrt")).value
