"""Graph algorithms on plain ids and edges. Uses the standard library only."""

from .order import (
    CycleError,
    MissingInputError,
    OrderError,
    execution_order,
    last_uses,
    peak_bytes,
    validate_order,
)

__all__ = [
    "CycleError",
    "MissingInputError",
    "OrderError",
    "execution_order",
    "last_uses",
    "peak_bytes",
    "validate_order",
]
