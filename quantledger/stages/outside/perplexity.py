"""Runs the user's llama-perplexity. It exits with 0 on most errors, so its output is checked."""

import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantledger.errors import Refused, StageFailed
from quantledger.formats.vocabulary import vocabulary
from quantledger.formats.windows import WindowSet
from quantledger.schemas.metrics import CandidateFigures
from quantledger.schemas.outside import PerplexityTool
from quantledger.stages.base import Job
from quantledger.stages.outside.printed import read_figures
from quantledger.stages.outside.running import Ran, run_program

NO_INTERVALS = "these are llama-perplexity's own figures, and its ± takes tokens to be independent"

_HEADER = struct.Struct("<8siii")
_LEVELS = {"0": "Minimum", "50": "Median", "100": "Maximum"} | {
    f"{level:g}": rf"{level:.1f}%" for level in (0.1, 1, 5, 10, 25, 75, 90, 95, 99, 99.9)
}
_REQUIRED = {
    "mean_kld": "Mean +KLD",
    "perplexity": r"Mean PPL\(Q\)",
    "reference_perplexity": r"Mean PPL\(base\)",
    "perplexity_ratio": r"Mean PPL\(Q\)/PPL\(base\)",
    "top1_agreement": "Same top p",
    "mean_delta_p": "Mean +Δp",
    "rms_delta_p": "RMS Δp",
}
_PERCENTAGES = ("top1_agreement", "mean_delta_p", "rms_delta_p")
_CHUNK_LINE = re.compile(r"^ *(\d+) +\S+ ± .*%\s*$", re.MULTILINE)


def run_perplexity(
    tool: PerplexityTool, job: Job, model: Path, window_set: WindowSet, more: Sequence[object]
) -> Ran:
    ctx = window_set.windows[0].length
    settings = ["-m", model, "-c", ctx, "--chunks", len(window_set.windows), "-t", job.threads]
    return run_program(tool.declared(), [*settings, *more])


def base_size(model: Path, window_set: WindowSet) -> int:
    """The tokens, then for each scored one two floats and 16 bits a logit, padded to 32."""
    width = len(vocabulary(model))
    row = 8 + 2 * (width + width % 2)
    return _HEADER.size + 4 * len(window_set.tokens) + window_set.rows * row


def require_base_of(window_set: WindowSet, base: Path, model: Path) -> None:
    """The tool tokenizes for itself, and then scores whatever tokens its base file holds.

    So those must be our windows, which are what is checked for overlap.
    """
    if not base.is_file():
        raise StageFailed("llama-perplexity stored no log-probabilities.")
    size, expected = base.stat().st_size, base_size(model, window_set)
    ours = window_set.tokens.reshape(len(window_set.windows), -1)
    with base.open("rb") as file:
        header, stored = file.read(_HEADER.size), file.read(ours.nbytes)
    layout = _HEADER.pack(b"_logits_", ours.shape[1], len(vocabulary(model)), len(ours))
    if (size, header) != (expected, layout):
        raise StageFailed(
            f"llama-perplexity did not store {len(ours)} windows of {ours.shape[1]} tokens: "
            f"its file has {size:,} bytes, where they take {expected:,}. "
            "It needs a text of at least two windows."
        )
    theirs = np.frombuffer(stored, "<i4").reshape(ours.shape).copy()
    if (ours[:, 0] == theirs[0, 0]).all():
        theirs[:, 0] = theirs[0, 0]  # BOS, which it puts there as it reads each window
    for window, position in np.argwhere(ours != theirs)[:1]:
        raise Refused(
            "llama-perplexity read the text as other tokens than those that are checked for "
            f"overlap, from token {position} of the window {window_set.windows[window].name} on. "
            "Unlike quantledger, it spells out chat markers; remove any from the text."
        )


def printed_figures(ran: Ran, window_set: WindowSet) -> CandidateFigures:
    def read(labels: dict[str, str]) -> dict[str, float | None]:
        patterns = {key: rf"^ *{label} *: *([^\s%]+)" for key, label in labels.items()}
        return read_figures(patterns, ran.printed, ran.logged)

    def percentiles(quantity: str, unit: float) -> dict[str, float]:
        found = read({level: f"{label} +{quantity}" for level, label in _LEVELS.items()})
        levels = sorted(found, key=float)
        return {level: value * unit for level in levels if (value := found[level]) is not None}

    scored, windows = len(_CHUNK_LINE.findall(ran.printed)), len(window_set.windows)
    if scored != windows:
        raise StageFailed(f"llama-perplexity reported on {scored} of the {windows} windows.")
    figures = {}
    for key, value in read(_REQUIRED).items():
        if value is None:
            raise StageFailed(f"llama-perplexity printed no finite figure for {key}.")
        figures[key] = value / 100 if key in _PERCENTAGES else value
    kld_percentiles = percentiles("KLD", 1)
    return CandidateFigures.model_validate(
        figures
        | {
            "name": "candidate",
            "windows": windows,
            "tokens": window_set.rows,
            "intervals": {},
            "why_no_intervals": NO_INTERVALS,
            "domains": {},
            "per_window": [],
            "max_kld": kld_percentiles.get("100"),
            "kld_percentiles": kld_percentiles,
            "delta_p_percentiles": percentiles("Δp", 0.01),
        }
    )
