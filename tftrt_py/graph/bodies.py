"""How the operands of an If, Case or While map to the arguments of its bodies."""

from __future__ import annotations

from tftrt_py.graph import ops
from tftrt_py.graph.ir import Node, Value


def first_operand(node: Node) -> int:
    """The input slot that becomes each body's first argument. An If's or Case's selector comes before."""
    return 1 if node.op in ops.IFS or node.op in ops.CASES else 0


def operands(node: Node) -> list[Value]:
    return node.inputs[first_operand(node) :]


def behind_identities(value: Value) -> Value:
    while value.producer.op == "Identity":
        value = value.producer.inputs[0]
    return value


def is_invariant(node: Node, index: int) -> bool:
    """Whether the bodies see this operand itself each time that they run."""
    if node.op not in ops.WHILES:
        return True
    body = node.bodies["body"]
    return behind_identities(body.outputs[index]) is body.inputs[index]
