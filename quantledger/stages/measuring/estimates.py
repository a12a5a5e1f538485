"""Figures, intervals and paired comparisons for a group of windows.

Every metric is a function of a few sums over tokens, so a resample is a weighted sum of windows.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from quantledger.formats.scores import TokenScores
from quantledger.formats.windows import Window
from quantledger.kernels.bootstrap import MIN_WINDOWS, Floats, interval, resampled_sums
from quantledger.schemas.metrics import (
    HIGHER_IS_BETTER,
    LOWER_IS_BETTER,
    Comparison,
    Figures,
    Interval,
)

Metrics = dict[str, Floats]
"""By name. The last axis of each array is the candidate."""


def window_sums(candidates: Iterable[TokenScores], windows: list[Window]) -> Floats:
    """(windows, candidates, columns), with the columns that `_metrics` reads."""
    starts = np.cumsum([0, *(len(window.predicted) for window in windows[:-1])])
    sums = []
    for scores in candidates:
        columns: list[ArrayLike] = [np.ones_like(scores.kld), scores.kld, scores.reference_loss]
        columns += [scores.candidate_loss, scores.top1, scores.top5]
        columns += [scores.delta_p, scores.delta_p**2]
        sums.append(np.add.reduceat(np.stack(columns, axis=1), starts))
    return np.stack(sums, axis=1)


def _metrics(sums: Floats) -> Metrics:
    tokens, *totals = np.moveaxis(sums, -1, 0)
    kld, reference_loss, loss, top1, top5, delta_p, delta_p_squared = totals / tokens
    return {
        "mean_kld": kld,
        "perplexity": np.exp(loss),
        "reference_perplexity": np.exp(reference_loss),
        "perplexity_ratio": np.exp(loss - reference_loss),
        "top1_agreement": top1,
        "top5_agreement": top5,
        "mean_delta_p": delta_p,
        "rms_delta_p": np.sqrt(delta_p_squared),
    }


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


@dataclass(frozen=True)
class Estimate:
    windows: int
    tokens: int
    point: Metrics
    per_window: Metrics
    resampled: Metrics | None
    sample_size: int
    """The windows behind the interval: those of the smallest group, in a mean of groups."""

    @classmethod
    def pooled(cls, sums: Floats, seed: list[int]) -> "Estimate":
        windows, resampled = len(sums), None
        if windows >= MIN_WINDOWS:
            totals = resampled_sums(sums.reshape(windows, -1), seed)
            resampled = _metrics(totals.reshape(-1, *sums.shape[1:]))
        tokens = int(sums[:, 0, 0].sum())
        return cls(windows, tokens, _metrics(sums.sum(axis=0)), _metrics(sums), resampled, windows)

    @classmethod
    def mean(cls, groups: "list[Estimate]") -> "Estimate":
        """The groups must have been resampled independently."""

        def average(parts: list[Metrics]) -> Metrics:
            return {name: np.mean([part[name] for part in parts], axis=0) for name in parts[0]}

        resampled = [group.resampled for group in groups if group.resampled]
        return cls(
            windows=sum(group.windows for group in groups),
            tokens=sum(group.tokens for group in groups),
            point=average([group.point for group in groups]),
            per_window={
                name: np.concatenate([group.per_window[name] for group in groups])
                for name in groups[0].per_window
            },
            resampled=average(resampled) if len(resampled) == len(groups) else None,
            sample_size=min(group.sample_size for group in groups),
        )

    def figures(self, candidate: int) -> Figures:
        intervals = {
            name: bounds
            for name, values in (self.resampled or {}).items()
            if (bounds := self._interval(values[:, candidate]))
        }
        too_few = f"too few windows: an interval takes {MIN_WINDOWS}, not {self.sample_size}"
        return Figures.model_validate(
            {name: finite(values[candidate]) for name, values in self.point.items()}
            | {
                "windows": self.windows,
                "tokens": self.tokens,
                "intervals": intervals,
                "why_no_intervals": None if self.resampled else too_few,
            }
        )

    def compare(self, candidate: int, baseline: int) -> dict[str, Comparison]:
        comparisons = {}
        for name in (*LOWER_IS_BETTER, *HIGHER_IS_BETTER):
            ours, theirs = self.point[name][[candidate, baseline]]
            if not math.isfinite(ours - theirs):
                continue
            difference_interval = ratio_interval = None
            if self.resampled:
                our_draws, their_draws = self.resampled[name][:, [candidate, baseline]].T
                difference_interval = self._interval(our_draws - their_draws)
                ratio_interval = self._interval(our_draws / their_draws)
            gaps = self.per_window[name][:, candidate] - self.per_window[name][:, baseline]
            comparisons[name] = Comparison(
                difference=ours - theirs,
                ratio=finite(ours / theirs),
                difference_interval=difference_interval,
                ratio_interval=ratio_interval,
                windows_won=int(np.sum(gaps < 0 if name in LOWER_IS_BETTER else gaps > 0)),
                windows=self.windows,
            )
        return comparisons

    def _interval(self, draws: Floats) -> Interval | None:
        bounds = interval(draws, self.sample_size)
        return Interval(low=bounds[0], high=bounds[1]) if bounds else None
