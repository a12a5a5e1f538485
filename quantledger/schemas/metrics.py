"""The metrics that gates and reports read. Aggregates only: no text and no token ids."""

from quantledger.schemas.base import Model


class Interval(Model):
    low: float
    high: float


class Figures(Model):
    """Divergence over a set of windows, pooled by token. KLD is KL(reference ‖ candidate), nats."""

    windows: int
    tokens: int
    mean_kld: float
    perplexity: float | None
    reference_perplexity: float | None
    top1_agreement: float
    intervals: dict[str, Interval]
    """By metric name. Empty when there are too few windows."""


class WindowFigures(Model):
    name: str
    domain: str
    tokens: int
    mean_kld: float
    perplexity: float | None
    reference_perplexity: float | None
    top1_agreement: float


class CandidateFigures(Figures):
    name: str
    domains: dict[str, Figures]
    per_window: list[WindowFigures]


class Comparison(Model):
    """One metric of a candidate against a baseline, on the same windows."""

    difference: float
    """Candidate minus baseline."""
    ratio: float | None
    """Candidate over baseline."""
    difference_interval: Interval | None
    ratio_interval: Interval | None
    windows_won: int
    windows: int


class Pair(Model):
    candidate: str
    baseline: str
    metrics: dict[str, Comparison]
    domains: dict[str, dict[str, Comparison]]


class KldMetrics(Model):
    candidates: list[CandidateFigures]
    pairs: list[Pair]
    """Every ordered pair of candidates."""


class OverlapSpan(Model):
    """Tokens `start` to `end` of a window also stand in a calibration document."""

    start: int
    end: int
    scored: bool
    document: str
    offset: int


class WindowOverlap(Model):
    window: str
    scored: int
    """How many shared n-grams reach into the scored span."""
    context: int
    """How many lie wholly in the context."""
    spans: list[OverlapSpan]


class OverlapMetrics(Model):
    n: int
    windows: int
    calibration_tokens: int
    overlapping: list[WindowOverlap]
