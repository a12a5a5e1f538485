"""Logits that another program saved with `numpy.save`, as rows by vocabulary."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantledger.errors import BadInput


class LogitArray:
    def __init__(self, path: Path) -> None:
        self.path = path
        array = self._mapped()
        if array.ndim != 2 or not array.size:
            raise BadInput(f"{path} has the shape {array.shape}, not (rows, vocabulary)")
        if array.dtype.kind != "f":
            raise BadInput(f"{path} holds {array.dtype}, not floating-point logits")
        self.rows, self.vocabulary = array.shape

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
        except ValueError as error:
            raise BadInput(f"{self.path} is not a whole .npy array: {error}") from error
