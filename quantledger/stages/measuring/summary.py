"""From per-token scores to the public figures of `kld`."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import permutations

import numpy as np

from quantledger.formats.scores import TokenScores
from quantledger.formats.windows import Window
from quantledger.kernels.bootstrap import Floats
from quantledger.schemas.metrics import (
    CandidateFigures,
    Confidence,
    KldMetrics,
    Pair,
    ReliabilityBin,
    WindowFigures,
)
from quantledger.stages.measuring.estimates import Estimate, finite, window_sums

PERCENTILES = (0, 0.1, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9, 100)
RELIABILITY_BINS = 10


# A masked true token or a baseline of zero gives a figure that is not finite, which becomes None.
@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def summarize(
    candidates: Mapping[str, TokenScores],
    windows: list[Window],
    overlapping: set[str] | None,
    seed: int,
) -> KldMetrics:
    """`overlapping` names the windows that are not clean, or is None if none was checked."""
    sums = window_sums(candidates.values(), windows)
    members = defaultdict(list)
    for index, window in enumerate(windows):
        members[window.domain].append(index)
    pooled = Estimate.pooled(sums, [seed, 0])
    domains = {
        domain: Estimate.pooled(sums[indices], [seed, number])
        for number, (domain, indices) in enumerate(members.items())
    }
    domain_mean = Estimate.mean(list(domains.values()))
    clean = None
    if overlapping is not None:
        is_clean = np.array([window.name not in overlapping for window in windows])
        clean = Estimate.pooled(sums[is_clean], [seed, 0]) if is_clean.any() else None

    figures = [
        CandidateFigures(
            **dict(pooled.figures(index)),
            name=name,
            domains={domain: estimate.figures(index) for domain, estimate in domains.items()},
            per_window=_per_window(pooled, windows, index),
            domain_mean=domain_mean.figures(index),
            clean=clean.figures(index) if clean else None,
            max_kld=scores.kld.max(),
            kld_percentiles=percentiles(scores.kld),
            delta_p_percentiles=percentiles(scores.delta_p),
            loss_correlation=_correlation(scores.reference_loss, scores.candidate_loss),
            confidence=_confidence(scores),
        )
        for index, (name, scores) in enumerate(candidates.items())
    ]
    pairs = [
        Pair(
            candidate=figures[ours].name,
            baseline=figures[theirs].name,
            metrics=pooled.compare(ours, theirs),
            domains={domain: group.compare(ours, theirs) for domain, group in domains.items()},
            domain_mean=domain_mean.compare(ours, theirs),
            clean=clean.compare(ours, theirs) if clean else {},
        )
        for ours, theirs in permutations(range(len(figures)), 2)
    ]
    return KldMetrics(candidates=figures, pairs=pairs)


def percentiles(values: Floats) -> dict[str, float]:
    found = np.percentile(values, PERCENTILES).tolist()
    return {f"{level:g}": value for level, value in zip(PERCENTILES, found, strict=True)}


def _per_window(pooled: Estimate, windows: list[Window], candidate: int) -> list[WindowFigures]:
    metrics = {name: values[:, candidate] for name, values in pooled.per_window.items()}
    return [
        WindowFigures(
            name=window.name,
            domain=window.domain,
            tokens=len(window.predicted),
            mean_kld=metrics["mean_kld"][index],
            perplexity=finite(metrics["perplexity"][index]),
            reference_perplexity=finite(metrics["reference_perplexity"][index]),
            top1_agreement=metrics["top1_agreement"][index],
        )
        for index, window in enumerate(windows)
    ]


def _correlation(one: Floats, other: Floats) -> float | None:
    return finite(np.corrcoef(one, other)[0, 1]) if len(one) > 1 else None


def _confidence(scores: TokenScores) -> Confidence:
    places = np.minimum(scores.confidence * RELIABILITY_BINS, RELIABILITY_BINS - 1).astype(int)
    bins = [
        ReliabilityBin(
            low=place / RELIABILITY_BINS,
            high=(place + 1) / RELIABILITY_BINS,
            tokens=int(np.sum(places == place)),
            confidence=scores.confidence[places == place].mean(),
            accuracy=scores.correct[places == place].mean(),
        )
        for place in np.unique(places).tolist()
    ]
    error = sum(part.tokens * abs(part.accuracy - part.confidence) for part in bins) / len(places)
    return Confidence(
        expected_calibration_error=error, bins=bins, best_temperature=_best_temperature(scores)
    )


def _best_temperature(scores: TokenScores) -> float | None:
    """The loss is smooth and convex in 1/T, so a quartic through the five lowest points fits it."""
    grid, losses = scores.inverse_temperatures, scores.tempered_loss
    lowest = int(losses.argmin())
    if not np.isfinite(losses).all() or lowest in (0, len(grid) - 1):
        return None
    start = min(max(lowest - 2, 0), len(grid) - 5)
    curve = np.polyfit(grid[start : start + 5], losses[start : start + 5], 4)
    fine = np.linspace(grid[lowest - 1], grid[lowest + 1], 2501)
    return float(1 / fine[np.polyval(curve, fine).argmin()])
