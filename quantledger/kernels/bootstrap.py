"""Intervals from resampling whole windows, because the tokens in one window are correlated."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

CONFIDENCE = 0.95
RESAMPLES = 10_000
MIN_WINDOWS = 6
"""With fewer, even winning every window happens by chance more than once in twenty."""
_DRAWS_AT_ONCE = 1 << 21


def resampled_sums(sums: Floats, seed: list[int]) -> Floats:
    """(windows, columns) -> (RESAMPLES, columns): totals over windows drawn with replacement.

    All columns share the draws, which is what pairs one candidate with another.
    """
    windows = len(sums)
    generator = np.random.default_rng(seed)
    totals = np.empty((RESAMPLES, sums.shape[1]))
    at_once = max(_DRAWS_AT_ONCE // windows, 1)
    for start in range(0, RESAMPLES, at_once):
        block = totals[start : start + at_once]
        draws = generator.integers(windows, size=(len(block), windows))
        draws += windows * np.arange(len(block))[:, None]
        counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
        # Not BLAS: equal columns must give equal totals, on any number of threads.
        block[:] = np.einsum("rw,wc->rc", counts.astype(np.float64), sums)
    return totals


def interval(estimates: Floats, windows: int) -> tuple[float, float] | None:
    """The percentile interval of resampled `estimates`; None if any is not finite.

    Plain percentiles are too narrow on few windows, so they are moved outwards to where Student's
    t would put them on normal data.
    """
    from scipy.special import stdtrit

    if not np.isfinite(estimates).all():
        return None
    reach = math.sqrt(windows / (windows - 1)) * stdtrit(windows - 1, (1 + CONFIDENCE) / 2)
    tail = math.erfc(reach / math.sqrt(2)) / 2
    low, high = np.quantile(estimates, [tail, 1 - tail])
    return float(low), float(high)
