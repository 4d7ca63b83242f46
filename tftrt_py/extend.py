"""What a user's own lowering rule or pass needs. See docs/extending.md."""

import tftrt_py.lowering.rules  # noqa: F401 - first, so that a user's rule replaces ours and not the reverse
from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder
from tftrt_py.lowering.registry import FLOATS, INTEGERS, NUMBERS, TENSORS, lowers, require_constant
from tftrt_py.optimizer import register_pass

__all__ = [
    "FLOATS",
    "INTEGERS",
    "NUMBERS",
    "TENSORS",
    "Builder",
    "Node",
    "Unsupported",
    "Value",
    "lowers",
    "register_pass",
    "require_constant",
]
