"""Ops that raise on bad data. The engine only notices, and the native segment raises."""

from __future__ import annotations

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node
from tftrt_py.lowering.builder import Builder, OnnxValue
from tftrt_py.lowering.registry import FLOATS, dims, lowers
from tftrt_py.lowering.rules.arithmetic import as_float32
from tftrt_py.lowering.rules.unary import is_finite


@lowers("Assert", dtypes=None)
def assert_(b: Builder, node: Node) -> list[OnnxValue]:
    """When it fails, the call runs in TensorFlow, which raises."""
    condition = node.inputs[0]
    if dims(condition) not in ((), (1,)):
        raise Unsupported("its condition is not a scalar")
    if condition.constant is None or not condition.constant.all():
        b.require(b.value(condition))
    return []


@lowers("CheckNumerics", "CheckNumericsV2", dtypes=FLOATS)
def check_numerics(b: Builder, node: Node) -> OnnxValue:
    """When it fails, the call runs in TensorFlow, which raises."""
    [x] = node.inputs
    b.require(is_finite(b, as_float32(b, x)))
    return b.value(x)
