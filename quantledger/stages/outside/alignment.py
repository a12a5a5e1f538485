"""Catches a dump whose rows are off by one: they predict a neighbour better than their own token.

KLD cannot show this fault, because the reference's rows are off in the same way.
"""

import numpy as np

from quantledger.errors import StageFailed
from quantledger.schemas.metrics import ShiftedLosses
from quantledger.schemas.outside import DumpLayout
from quantledger.stages.measuring.forward import LogitChunk

_OFFSETS = np.array([-1, 1])
# A working model's loss differs by several nats. These keep noise from being taken for a shift.
_LEAST_ROWS, _LEAST_NATS, _STANDARD_ERRORS = 16, 0.5, 5


class Alignment:
    def __init__(self) -> None:
        self._rows = 0
        self._sums, self._squares = np.zeros(2), np.zeros(2)

    def add(self, chunk: LogitChunk) -> None:
        """Within one row, a difference of losses is a difference of logits."""
        rows = np.arange(min(len(chunk.logits), len(chunk.tokens) - 1 - chunk.position))[:, None]
        own = chunk.logits[rows, chunk.tokens[chunk.position + rows]].astype(np.float64)
        with np.errstate(invalid="ignore"):
            rises = own - chunk.logits[rows, chunk.tokens[chunk.position + rows + _OFFSETS]]
        rises = rises[np.isfinite(rises).all(axis=1)]
        self._rows += len(rises)
        self._sums += rises.sum(axis=0)
        self._squares += np.square(rises).sum(axis=0)

    def losses(self) -> ShiftedLosses | None:
        if not self._rows:
            return None
        earlier, later = (self._sums / self._rows).tolist()
        return ShiftedLosses(earlier=earlier, later=later)

    def require_aligned(self, engine: str, layout: DumpLayout) -> None:
        if self._rows < _LEAST_ROWS:
            return
        rises = self._sums / self._rows
        errors = np.sqrt(np.maximum(self._squares / self._rows - rises**2, 0) / (self._rows - 1))
        best = int(rises.argmin())
        if -rises[best] > max(_LEAST_NATS, _STANDARD_ERRORS * errors[best]):
            meant = {("last-prompt", 1): "first-generated", ("first-generated", -1): "last-prompt"}
            other = meant.get((layout.first_row, int(_OFFSETS[best])))
            raise StageFailed(
                f"The rows that {engine} dumps are off by one: over {self._rows:,} rows, the loss "
                f"is {-rises[best]:.2f} nats lower at the offset {_OFFSETS[best]:+} than at 0. "
                + (f'Set dump.first_row = "{other}".' if other else "Check dump.first_row.")
            )
