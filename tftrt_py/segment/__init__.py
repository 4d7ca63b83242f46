"""Graph algorithms on plain ids and edges. Uses the standard library only."""

from .independent import merge_independent
from .order import (
    CycleError,
    MissingInputError,
    OrderError,
    execution_order,
    last_uses,
    peak_bytes,
    validate_order,
)
from .problem import Problem
from .strategies import STRATEGIES, find_groups

__all__ = [
    "STRATEGIES",
    "CycleError",
    "MissingInputError",
    "OrderError",
    "Problem",
    "execution_order",
    "find_groups",
    "last_uses",
    "merge_independent",
    "peak_bytes",
    "validate_order",
]
