"""The gap between the teacher's rows and the student's."""

import numpy as np

from quantledger.kernels.grids import Floats

_CACHED = 1 << 16
"""Values in a run of rows, few enough that the gaps never leave the cache."""


def measure_and_fade(
    teacher: Floats, student: Floats, shares: Floats, fading: Floats
) -> tuple[float, float]:
    """Return Σ share² · ‖teacher - student‖² and Σ share² · ‖teacher‖², over the rows.

    Then move each of the student's rows, so that its gap is divided by 1 + fading.
    """
    gaps, squares = np.empty((2, len(teacher)))
    step = max(1, _CACHED // teacher.shape[1])
    for start in range(0, len(teacher), step):
        rows = slice(start, start + step)
        gap = teacher[rows] - student[rows]
        gaps[rows], squares[rows] = np.vecdot(gap, gap), np.vecdot(teacher[rows], teacher[rows])
        gap *= (fading[rows] / (1 + fading[rows]))[:, None]
        student[rows] += gap
    return float((gaps * shares**2).sum()), float((squares * shares**2).sum())
