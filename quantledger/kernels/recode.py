"""Changes 16-bit floats to another type through a table of all 65,536 results."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray


@numba.njit(cache=True, nogil=True)
def look_up(table: NDArray[Any], codes: NDArray[np.uint16], out: NDArray[Any]) -> None:
    """out[i] = table[codes[i]], without the widened copy of `codes` that numpy's take makes."""
    for index in range(codes.size):
        out[index] = table[codes[index]]
