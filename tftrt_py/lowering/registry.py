"""Op type to rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tftrt_py.errors import Unsupported
from tftrt_py.graph.ir import Node, Value
from tftrt_py.lowering.builder import Builder, Lowered

MAX_RANK = 8
FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("int32", "int64")
NUMBERS = FLOATS + INTEGERS
# The builder carries these as int32. A rule that only moves data need not know.
NARROW = ("uint8", "int8", "uint16", "int16")
TENSORS = (*NUMBERS, *NARROW, "bool")

# A rule returns one value for each output of the node. It may return None for an output that it
# cannot compute, and the node is then refused only if that output is used.
RuleFunction = Callable[[Builder, Node], Lowered | Sequence[Lowered | None]]
F = TypeVar("F", bound=RuleFunction)


@dataclass(frozen=True)
class Rule:
    function: RuleFunction
    dtypes: tuple[str, ...] | None
    takes_complex: bool = False

    @property
    def computes(self) -> bool:
        """Whether it may make values that its inputs do not hold. A rule that takes bool only moves them."""
        return self.dtypes is not None and "bool" not in self.dtypes


RULES: dict[str, Rule] = {}


def lowers(*ops: str, dtypes: tuple[str, ...] | None, takes_complex: bool = False) -> Callable[[F], F]:
    """Registers a rule. `dtypes` are those that it takes for the op's T; None leaves that to the rule."""

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(ops, Rule(function, dtypes, takes_complex)))
        return function

    return register


def require_constant(value: Value, what: str) -> np.ndarray:
    if value.constant is None:
        raise Unsupported(f"{what} must be constant")
    return value.constant


def dims(value: Value) -> tuple[int | None, ...]:
    """The static shape, in which None is a dynamic dimension."""
    if value.shape is None:
        raise Unsupported("an input's rank is unknown")
    return value.shape


def rank(value: Value) -> int:
    return len(dims(value))
