"""What a plan may demand, and the verdicts on it."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, StringConstraints, model_validator

from quantledger.schemas.base import Many, Model, Strings

Reason = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Overridable(Model):
    override: Reason | None = None
    """Why a failure is accepted. It shows in the verdict, the receipt and the report."""


class DisjointGate(Overridable):
    kind: Literal["disjoint"] = "disjoint"
    allow_context: Strings = []
    """Windows whose context, but not their scored span, may overlap calibration data."""


class ThresholdGate(Overridable):
    kind: Literal["threshold"]
    metric: str
    candidate: str | None = None
    """By default, every candidate of the stage."""
    domain: str | None = None
    level: int | None = None
    """Of a sweep, like `prompt_tokens`. By default, every one."""
    prompt_tokens: int | None = None
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _has_a_bound(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give `min`, `max` or both")
        return self


class PairedGate(Overridable):
    metric: str
    candidate: str
    baseline: str


class ImprovesGate(PairedGate):
    kind: Literal["improves"]
    max_ratio: float | None = Field(None, gt=0, le=1)
    """For a metric where lower is better: the candidate is at most this share of the baseline."""


class NoRegressionGate(PairedGate):
    kind: Literal["no-regression"]
    margin: float = Field(ge=0)


class CompleteGate(Overridable):
    kind: Literal["complete"]
    evidence: Strings = Field(min_length=1)


class ReleaseGate(Overridable):
    kind: Literal["release"]
    evidence: Strings = Field(min_length=1)


Gate = Annotated[
    DisjointGate | ThresholdGate | ImprovesGate | NoRegressionGate | CompleteGate | ReleaseGate,
    Field(discriminator="kind"),
]

CauseKind = Literal[
    "attempt", "kind", "version", "config", "input", "output",
    "engine", "variable", "program", "hardware", "upstream",
]  # fmt: skip


class Cause(Model):
    """One reason why a stage is stale."""

    stage: str
    kind: CauseKind
    name: str
    message: str
    recorded: JsonValue = None
    now: JsonValue = None
    path: str | None = None


class Label(Model):
    """A caveat that travels with the figures about `subject`."""

    subject: str
    text: str


class Verdict(Model):
    gate: str
    outcome: Literal["passed", "failed", "overridden"]
    reasons: list[str]
    override: str | None = None
    labels: Many[Label] = []
    causes: Many[Cause] = []


class Check(Model):
    """One line of what `gate` or `verify` found."""

    name: str
    outcome: Literal["passed", "failed", "overridden", "unchecked"]
    details: list[str]

    @classmethod
    def of(cls, verdict: Verdict) -> "Check":
        override = [f"Overridden: {verdict.override}"] if verdict.override else []
        labels = [f"{label.subject}: {label.text}" for label in verdict.labels]
        details = [*verdict.reasons, *override, *labels]
        return cls(name=verdict.gate, outcome=verdict.outcome, details=details)


def all_accepted(results: Iterable[Verdict | Check]) -> bool:
    return all(result.outcome != "failed" for result in results)
