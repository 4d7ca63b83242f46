"""Where to clip a tensor. Each method takes a histogram of its magnitudes, and says how many bins to keep."""

from __future__ import annotations

import numpy as np

_LEVELS = 128
# On the finer grid less is clipped, which also leaves room for values that the samples did not reach.
_UNSIGNED_LEVELS = 256
_PERCENTILE = 99.999


def percentile_cut(counts: np.ndarray) -> int:
    return int(np.searchsorted(np.cumsum(counts), counts.sum() * _PERCENTILE / 100)) + 1


def entropy_cut(counts: np.ndarray) -> int:
    """Quantizing loses the least information (Kullback-Leibler divergence)."""

    def divergence(kept: int) -> float:
        clipped = counts[:kept].astype(np.float64)
        clipped[-1] += counts[kept:].sum()
        used, level = clipped > 0, np.arange(kept) * _LEVELS // kept
        # Each level's count is shared among its bins. What is clipped away counts against it.
        share = np.bincount(level, counts[:kept]) / np.maximum(np.bincount(level, used), 1)
        return float(np.sum(clipped[used] * np.log(clipped[used] / np.maximum(share[level][used], 1e-4))))

    return min(_candidates(counts), key=divergence)


def mse_cut(counts: np.ndarray) -> int:
    """The squared errors of rounding and of clipping have their least sum."""

    def error(kept: int) -> float:
        beyond = np.arange(len(counts) - kept) + 0.5
        return float(counts[:kept].sum() * (kept / _UNSIGNED_LEVELS) ** 2 / 12 + counts[kept:] @ beyond**2)

    return min(_candidates(counts), key=error)


def _candidates(counts: np.ndarray) -> range:
    return range(len(counts), _LEVELS - 1, -16)


CUTS = {"mse": mse_cut, "percentile": percentile_cut, "entropy": entropy_cut}
