"""What a sweep measured. docs/sweeps.md defines each figure."""

from typing import Literal

from quantledger.schemas.base import Model, Sha256

Api = Literal["embedded", "llama-server", "ollama", "openai"]
Flag = Literal[
    "early-stop", "overrun", "cache-hit", "unconfirmed-count", "client-bound", "buffered"
]
"""A reason to distrust a level that is not void. It keeps the level from headline and gates."""

QUEUED_BELOW = 0.6
"""With less overlap than this, the sum of the streams' rates is a rate that never happened."""


class Speeds(Model):
    """None is a figure that is void, or that this engine cannot give."""

    ttft_ms_p50: float | None = None
    ttft_ms_p95: float | None = None
    decode_tok_s_p50: float | None = None
    decode_tok_s_sum: float | None = None
    total_tok_s: float | None = None
    itl_ms_p50: float | None = None
    itl_ms_p95: float | None = None
    server_tok_s: float | None = None
    overlap: float | None = None
    client_cpu_s: float | None = None
    engine_cpu_s: float | None = None


class SpeedRun(Model):
    warm_up: bool
    void: bool
    why_void: list[str]
    wall_s: float
    prompt_tokens: int
    """Like the next two: over all the streams that ended well, as the engine counted them."""
    cached_tokens: int
    tokens: int
    readings: Speeds
    """What the clock showed. Only a level's own figures are scored."""


class Level(Speeds):
    """Each figure is the median over the scored runs, and None if the level is void."""

    subject: str
    repeat: bool
    """It belongs to the pass that measures the first subject again, after the others."""
    prompt_tokens: int
    level: int
    void: bool
    why_void: list[str]
    thin: bool
    flags: list[Flag]
    prompts_checked: bool
    spread: dict[str, float]
    runs: list[SpeedRun]

    @property
    def queued(self) -> bool:
        return self.overlap is not None and self.overlap < QUEUED_BELOW


class Subject(Model):
    """One model on one engine."""

    name: str
    engine: str
    api: Api
    version: str | None
    model: str | None
    model_sha256: Sha256 | None
    bound: bool
    """False for a server that was given by its URL: it could be serving anything."""
    load_s: float | None


class Drift(Model):
    subject: str
    prompt_tokens: int
    level: int
    change: dict[str, float]
    """By figure, (again - first) / first. Empty if either pass is void."""


class Headline(Model):
    subject: str
    prompt_tokens: int
    level: int
    total_tok_s: float


class Conditions(Model):
    threads: int
    client_core: int | None
    """The core that the client had to itself, if it was pinned."""
    page_cache: Literal["warm", "cold"]
    peak_celsius: float | None
    peak_watts: float | None


class SweepMetrics(Model):
    sweep_id: str
    chat: bool
    max_tokens: int
    shared_prefix: int
    conditions: Conditions
    subjects: list[Subject]
    levels: list[Level]
    drift: list[Drift]
    headlines: list[Headline]
