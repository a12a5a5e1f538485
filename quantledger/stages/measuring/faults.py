"""Logits that give no finite divergence. Each error names the row, as `place` and a number."""

import numpy as np
from numpy.typing import NDArray

from quantledger.errors import QuantledgerError, Refused

Logits = NDArray[np.floating]


def require_usable(logits: Logits, place: str, first: int, error: type[QuantledgerError]) -> None:
    highest = logits.max(axis=1)
    for row in np.flatnonzero(~np.isfinite(highest))[:1]:
        fault = "every token is masked" if highest[row] < 0 else "the logits hold NaN or +inf"
        raise error(f"{place} {first + row}: {fault}")


def require_finite(
    kld: NDArray[np.float64], reference: Logits, candidate: Logits, place: str, first: int
) -> None:
    """Any finite figure would understate an infinite divergence, so none is given."""
    for row in np.flatnonzero(~np.isfinite(kld))[:1]:
        token = np.where(candidate[row] == -np.inf, reference[row], -np.inf).argmax()
        raise Refused(
            f"{place} {first + row}: the divergence is infinite, because the candidate masks "
            f"token {token}, which the reference does not"
        )
