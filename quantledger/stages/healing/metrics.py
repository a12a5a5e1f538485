"""What a healing run reports."""

from typing import Literal

from quantledger.schemas.base import Model

Reason = Literal["type", "scope", "embedding", "shared", "unused"]


class Coverage(Model):
    """How many of the student's calibration tokens reached the experts of one tensor."""

    experts: int
    never_routed: int
    mostly_prior: int
    """Those, the never routed included, that saw fewer tokens than their prior is worth."""
    fewest_tokens: int
    median_tokens: float


class SolvedTensor(Model):
    """Errors are the student's squared distance from the teacher, over the teacher's square."""

    name: str
    type: str
    measured_at: Literal["output", "residual"]
    error_before: float
    """With the model's own tensor, everything ahead of it healed, and older drift faded."""
    error_after: float
    """With the new one, which is dropped unless this is lower."""
    replaced: bool
    coverage: Coverage | None


class UntouchedTensor(Model):
    name: str
    type: str
    reason: Reason


class HealMetrics(Model):
    calibration_tokens: int
    windows: int
    reference_quantized: bool
    estimated_memory: int
    replaced: int
    tensors: list[SolvedTensor]
    untouched: list[UntouchedTensor]
