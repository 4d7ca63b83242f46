"""How far one result is from another."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

# A result whose entries are all smaller than this is judged as if they were not: it is rounding noise.
_SMALLEST_SCALE = 1e-2
# For each type, the error allowed beside the largest entry, and beside each entry itself.
_ROUNDING = {"float16": (1e-2, 1e-2), "bfloat16": (5e-2, 5e-2)}
_FLOAT32_ROUNDING = (1e-4, 1e-3)


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc" or array.dtype.name == "bfloat16"


def _gaps(got: np.ndarray, want: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The differences, the expected magnitudes and the scale. A NaN or infinity must be matched exactly."""
    wide: Any = np.complex128 if want.dtype.kind == "c" else np.float64 if want.dtype == np.float64 else np.float32
    a, b = got.astype(wide, copy=False), want.astype(wide, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.where(
            (a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
        )
    sizes = np.where(np.isfinite(b), np.abs(b), 0)
    return gaps, sizes, float(sizes.max(initial=_SMALLEST_SCALE))


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    """The largest difference over the largest expected magnitude. For other than floats, the share that differs."""
    if got.shape != want.shape or got.dtype != want.dtype:
        return math.inf
    if not is_float(want):
        return float(np.mean(got != want)) if want.size else 0.0
    gaps, _, scale = _gaps(got, want)
    return float(gaps.max(initial=0)) / scale


def agrees(got: np.ndarray, want: np.ndarray) -> bool:
    """Whether the two differ by no more than rounding in their own type."""
    if got.shape != want.shape or got.dtype != want.dtype or not is_float(want):
        return relative_error(got, want) == 0
    gaps, sizes, scale = _gaps(got, want)
    of_scale, of_entry = _ROUNDING.get(want.dtype.name, _FLOAT32_ROUNDING)
    return bool(np.all(gaps <= of_scale * scale + of_entry * sizes))


def worst(errors: Iterable[float | None]) -> float | None:
    return max((error for error in errors if error is not None), default=None)
