"""Logits that another program saved with `numpy.save`, as rows by vocabulary."""

from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.typing import NDArray

from quantledger.errors import BadInput
from quantledger.formats.vocabulary import MAX_VOCABULARY


class LogitArray:
    def __init__(self, path: Path) -> None:
        self.path = path
        array = self._mapped()
        if array.ndim != 2 or not array.size:
            raise BadInput(f"{path} has the shape {array.shape}, not (rows, vocabulary)")
        if array.dtype.kind != "f":
            raise BadInput(f"{path} holds {array.dtype}, not floating-point logits")
        self.rows, self.vocabulary = array.shape
        if self.vocabulary > MAX_VOCABULARY:
            raise BadInput(
                f"{path} has rows of {self.vocabulary:,} logits, over the limit of "
                f"{MAX_VOCABULARY:,}"
            )

    def read(self, rows: slice) -> NDArray[np.floating]:
        """As float32, or float64 if that is needed to hold them."""
        # Mapped anew each time, so that pages which have been read do not stay resident.
        array = self._mapped()[rows]
        return np.ascontiguousarray(array, np.float32 if array.itemsize <= 4 else np.float64)

    def _mapped(self) -> NDArray[np.floating]:
        try:
            return np.lib.format.open_memmap(self.path, "r")
        except OSError as error:
            raise BadInput(f"{self.path} cannot be read: {error.strerror}") from error
        except (ValueError, OverflowError, MemoryError, SyntaxError, TokenError) as error:
            # numpy evaluates the header as Python, and allocates what it declares.
            raise BadInput(f"{self.path} is not a whole .npy array: {error}") from error
