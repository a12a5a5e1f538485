"""New codes and scales for a quant's tensors, as a replacement file bound to its digest."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import read_tensors
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Strings
from quantledger.schemas.engine import EngineSettings
from quantledger.schemas.patterns import Patterns, matching
from quantledger.stages.base import Job, Stage
from quantledger.stages.healing.metrics import HealMetrics

MAX_WINDOWS = 128
"""Each window is two of the engine's 256 sequences."""


class HealOptions(Stage):
    """Shared with `heal`, which also transplants the result."""

    model: Annotated[str, Relation.WEIGHTS]
    """The quant."""
    reference: Annotated[str, Relation.WEIGHTS]
    tokens: int = Field(12_288, ge=2)
    """At most this many, sampled evenly from a longer text."""
    ctx: int = Field(256, ge=2)
    """Many short windows cover more kinds of text than a few long ones, and run faster."""
    method: Literal["full", "scales"] = "full"
    tensors: Patterns = [".*"]
    """Only tensors whose names match one of these regular expressions may change."""
    engine: EngineSettings = EngineSettings()

    @model_validator(mode="after")
    def _windows_fit_one_batch(self) -> Self:
        if not 1 <= self.tokens // self.ctx <= MAX_WINDOWS:
            raise ValueError(
                f"with ctx = {self.ctx}, tokens must be {self.ctx} to {MAX_WINDOWS * self.ctx} "
                f"(1 to {MAX_WINDOWS} windows), not {self.tokens}"
            )
        return self

    def scope(self, names: Collection[str], model: Path) -> set[str]:
        chosen = matching(self.tensors, names)
        if not chosen:
            raise BadInput(f"No tensor of {model} matches {', '.join(self.tensors)}")
        return chosen

    def check(self, paths: Mapping[str, Path]) -> None:
        for name in (self.model, self.reference):
            if name in paths:
                self.scope(read_tensors(paths[name]), paths[name])
        if self.model in paths and self.reference in paths:
            from quantledger.stages.healing.pairing import pair_tensors

            pair_tensors(paths[self.model], paths[self.reference])


class HealTensors(HealOptions):
    kind = kinds.HEAL_TENSORS
    version = 3
    suffix = ".gguf"
    private = True
    uses_engine = True

    calibration: Annotated[Strings, Relation.CALIBRATION, Field(min_length=1)]

    def run(self, job: Job) -> HealMetrics:
        from quantledger.stages.healing.run import heal

        return heal(self, job)


KIND = HealTensors
