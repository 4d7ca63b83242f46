"""Families of ONNX ops, and short ways to read a node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir


def _family(names: str) -> frozenset[str]:
    return frozenset(names.split())


PREDICATES = _family("Equal Greater GreaterOrEqual Less LessOrEqual IsNaN IsInf Not And Or Xor")
ACTIVATIONS = _family("Relu Clip LeakyRelu Elu Selu Sigmoid HardSigmoid HardSwish Tanh Softplus Softsign Gelu Mish")
ELEMENTWISE = (
    PREDICATES
    | ACTIVATIONS
    | _family("Add Sub Mul Div Mod Pow Min Max Sum PRelu Where Cast Identity Abs Neg Sign Ceil Floor Round")
    | _family("Reciprocal Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh")
)
REDUCTIONS = _family("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare")
# Ops that give the same entries, in the same order, another shape.
VIEWS = _family("Reshape Squeeze Unsqueeze")
CONVOLUTIONS = _family("Conv ConvTranspose")


def operands(node: ir.Node) -> Sequence[Any]:
    """The inputs. Only an optional one can be None."""
    return node.inputs


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def bodies(node: ir.Node) -> list[ir.Graph]:
    if node.op_type not in ("If", "Loop", "Scan"):
        return []
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
