"""The scores file: one candidate's figures for every scored token."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantledger.formats.array_file import ArrayFile, write_arrays
from quantledger.formats.windows import Window
from quantledger.schemas.base import Model, Sha256
from quantledger.schemas.metrics import WorstToken


class ScoresDescription(Model):
    windows: list[Window]
    windows_sha256: Sha256
    reference_sha256: Sha256
    worst: list[WorstToken]


@dataclass(frozen=True)
class TokenScores:
    """Each array has one entry per scored token, window after window, except the last two."""

    kld: NDArray[np.float64]
    reference_loss: NDArray[np.float64]
    candidate_loss: NDArray[np.float64]
    top1: NDArray[np.bool_]
    top5: NDArray[np.bool_]
    confidence: NDArray[np.float64]
    correct: NDArray[np.bool_]
    """The candidate's top token is the true one."""
    inverse_temperatures: NDArray[np.float64]
    tempered_loss: NDArray[np.float64]
    """The candidate's mean loss at each of the inverse temperatures."""

    @property
    def delta_p(self) -> NDArray[np.float64]:
        return np.exp(-self.candidate_loss) - np.exp(-self.reference_loss)


def write_scores(path: Path, description: ScoresDescription, scores: TokenScores) -> None:
    write_arrays(path, description, vars(scores))


def read_scores(path: Path) -> tuple[ScoresDescription, TokenScores]:
    file = ArrayFile(path, ScoresDescription, "scores")
    arrays: dict[str, Any] = {field.name: file.read(field.name) for field in fields(TokenScores)}
    return file.description, TokenScores(**arrays)
