"""Decimal token ids from bytes."""

import numpy as np
from numba import njit
from numpy.typing import NDArray


@njit(cache=True, nogil=True)
def parse_ids(text: NDArray[np.uint8], ids: NDArray[np.int32]) -> int:
    """Write the ids in `text`, which ends in a separator, and return their count.

    `ids` needs room for one more than half of the bytes. The count is -1 if a byte is neither a
    digit nor a separator (whitespace, a comma or a square bracket), or a number exceeds 31 bits.
    """
    strange = False
    for index in range(text.size):
        byte = text[index]
        digit = (byte >= 48) & (byte <= 57)
        space = (byte == 32) | ((byte >= 9) & (byte <= 13))
        strange |= not (digit | space | (byte == 44) | (byte == 91) | (byte == 93))

    # Without branches: where a number ends is not predictable.
    count = value = bits_seen = in_number = 0
    for index in range(text.size):
        figure = text[index] - 48
        is_digit = int((figure >= 0) & (figure <= 9))
        ids[np.uint64(count)] = value
        count += in_number & ~is_digit
        value = (value * 10 + figure) & -is_digit
        bits_seen |= value
        in_number = is_digit
    return -1 if strange or bits_seen >> 31 else count
