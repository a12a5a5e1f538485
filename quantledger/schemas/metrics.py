"""The metrics that gates and reports read. Aggregates only: no text and no token ids."""

from typing import Literal

from quantledger.schemas.base import Model

LOWER_IS_BETTER = ("mean_kld", "perplexity", "perplexity_ratio", "rms_delta_p")
HIGHER_IS_BETTER = ("top1_agreement", "top5_agreement")
"""With `LOWER_IS_BETTER`, the metrics on which candidates are compared."""
POOLS = ("domain_mean", "clean")
"""The fields of a candidate and of a pair that hold the same figures, pooled another way."""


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
    why_no_intervals: str | None = None
    top5_agreement: float | None = None
    """How often the reference's top token is among the candidate's top five."""
    perplexity_ratio: float | None = None
    mean_delta_p: float | None = None
    """The true token's probability under the candidate, minus that under the reference."""
    rms_delta_p: float | None = None


class WindowFigures(Model):
    name: str
    domain: str
    tokens: int
    mean_kld: float
    perplexity: float | None
    reference_perplexity: float | None
    top1_agreement: float


class ReliabilityBin(Model):
    """The positions at which the top token's probability lay between `low` and `high`."""

    low: float
    high: float
    tokens: int
    confidence: float
    accuracy: float


class Confidence(Model):
    """How well a model's probability for its top token foretells that the token is right."""

    expected_calibration_error: float
    bins: list[ReliabilityBin]
    best_temperature: float | None
    """The one with the lowest perplexity. None if it lies outside the range that is searched."""


class CandidateFigures(Figures):
    name: str
    domains: dict[str, Figures]
    per_window: list[WindowFigures]
    domain_mean: Figures | None = None
    """Each figure averaged over the domains, whatever their sizes."""
    clean: Figures | None = None
    """Over the windows with no overlap, even in context. None if none is, or none was checked."""
    max_kld: float | None = None
    kld_percentiles: dict[str, float] = {}
    delta_p_percentiles: dict[str, float] = {}
    loss_correlation: float | None = None
    """Between the two models' log-probabilities of the true token."""
    confidence: Confidence | None = None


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
    domain_mean: dict[str, Comparison] = {}
    clean: dict[str, Comparison] = {}


class KldMetrics(Model):
    candidates: list[CandidateFigures]
    pairs: list[Pair]
    """Every ordered pair of candidates."""
    measured_by: str | None = None
    """The outside tool whose own figures these are. It gives no intervals and no pairs."""


class WorstToken(Model):
    window: str
    position: int
    kld: float
    context: str
    token: str
    reference_top: str
    candidate_top: str


class WorstTokens(Model):
    """The private output of `kld`. It holds text, so it is for the terminal and never a record."""

    candidates: dict[str, list[WorstToken]]


class WindowsMetrics(Model):
    windows: int
    tokens: int
    scored_tokens: int
    domains: dict[str, int]
    """How many windows each has: 0 if a limit on windows left it none."""
    short_documents: int = 0
    """Of those that were read, how many gave no window."""
    dropped: list[str] = []
    """Windows that were left out because they overlap calibration data."""
    chat_markers: Literal["special tokens"] | None = None
    """What markers in the text became. None if no tokenizer was used."""


class ShiftedLosses(Model):
    """By how many nats the loss would rise if each row were meant for a neighbouring token."""

    earlier: float
    later: float


class ReferenceMetrics(Model):
    tokens: int
    vocabulary: int
    storage: Literal["hidden states", "logits"]
    size: int
    reproduction_kld: float | None
    """The largest divergence that was found between a rebuilt row and the engine's own."""
    why_logits: str | None
    shifted_losses: ShiftedLosses | None = None
    """Of a command engine's dump."""


class ScoreMetrics(Model):
    windows: int
    tokens: int
    mean_kld: float
    shifted_losses: ShiftedLosses | None = None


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
