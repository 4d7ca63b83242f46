"""The real Fourier transform as a matrix product, and the ops that turn its result back into floats."""

from __future__ import annotations

import numpy as np

from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import Builder, Complex, OnnxValue
from tftrt_py.lowering.registry import dims, lowers, require_constant
from tftrt_py.lowering.rules import symbolic as sym
from tftrt_py.lowering.rules.slice import Cut, sliced

_MAX_LENGTH = 1024  # Its two matrices take 4 MB.


@lowers("RFFT", dtypes=None, takes_complex=True)
def real_transform(b: Builder, node: Node) -> Complex:
    """float32, of a constant length up to 1024. Only Real, Imag and ComplexAbs may read the result."""
    signal = node.inputs[0]
    sym.require(b, signal.dtype == "float32", f"{signal.dtype} is not supported for this op")
    length = require_constant(node.inputs[1], "the length").item()
    sym.require(b, 0 < length <= _MAX_LENGTH, f"the length must be 1 to {_MAX_LENGTH}")
    sym.require(b, 0 not in dims(signal), "its input is empty")
    size = sym.size_of(b, signal, -1)
    sym.require(b, size >= length, "its input is shorter than the transform")
    x = sliced(
        b, b.value(signal), [] if sym.is_exactly(size, length) else [Cut(len(dims(signal)) - 1, 0, length)]
    )
    # Rounding makes the zeros exact.
    roots = np.exp(-2j * np.pi * np.arange(length) / length).round(12)
    matrix = roots[np.outer(np.arange(length), np.arange(length // 2 + 1)) % length]
    return Complex(*(b.op("MatMul", x, b.constant(part, "float32")) for part in (matrix.real, matrix.imag)))


@lowers("Real", "Imag", "ComplexAbs", dtypes=("complex64",), takes_complex=True)
def to_floats(b: Builder, node: Node) -> OnnxValue:
    """Only of the result of an RFFT."""
    sym.require(b, not node.inputs[0].is_constant, "TensorRT has no complex64 tensors")
    z = b.value(node.inputs[0])
    if node.op != "ComplexAbs":
        return z.real if node.op == "Real" else z.imag
    # Scaled, since the squares could overflow or vanish.
    real, imag = (sym.Expr(b, b.op("Abs", part), "float32") for part in (z.real, z.imag))
    larger = sym.maximum(real, imag)
    ratio = sym.where(sym.equal(real, imag), 1.0, sym.minimum(real, imag) / larger)
    return (larger * (ratio * ratio + 1.0).apply("Sqrt")).value
