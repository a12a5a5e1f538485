"""What solving one tensor yields, and the folder that keeps it for an attempt that resumes."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantledger.kernels.grids import Floats
from quantledger.kernels.packing import Bytes


@dataclass(frozen=True)
class Solution:
    """All that the rest of the pass needs, so that a resumed pass continues bit for bit."""

    packed: Bytes
    fading: Floats
    """How far each of the student's rows then moves toward the teacher's."""
    saving: float
    """The squared error with the old tensor, less that with this one."""


class Checkpoint:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def load(self, place: int) -> Solution | None:
        if self._folder is None:
            return None
        try:
            with (self._folder / f"{place}.npz").open("rb") as file, np.load(file) as saved:
                return Solution(saved["packed"], saved["fading"], float(saved["saving"]))
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return None  # Not reached, or cut short or damaged, which the zip's checksums show.

    def save(self, place: int, solution: Solution) -> None:
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
            np.savez(self._folder / f"{place}.npz", **vars(solution))
