"""Teacher-forced KL divergence of candidates from a reference, as a series of recorded steps."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from quantledger.formats.gguf_header import read_shards, require_same_vocabulary
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import JsonObject, Strings
from quantledger.schemas.engine import EngineSettings
from quantledger.stages.base import Ancestry, Stage
from quantledger.stages.drop_overlap import DropOverlap
from quantledger.stages.kld_summary import KldSummary
from quantledger.stages.measuring.settings import CutsWindows
from quantledger.stages.overlap import Overlap
from quantledger.stages.reference_logits import ReferenceLogits
from quantledger.stages.score import Score
from quantledger.stages.windows import Windows


class Kld(CutsWindows):
    kind = "kld"
    version = 1

    reference: Annotated[str, Relation.REFERENCE]
    candidates: Annotated[Strings, Relation.CANDIDATE, Field(min_length=1)]
    text: Annotated[str, Relation.DATA]
    engine: EngineSettings = EngineSettings()
    variants: dict[str, JsonObject] = {}
    """Changes to `engine`, by label. Each candidate is also scored with each, as `name@label`."""
    drop_overlapping: bool = False
    """Leave out the windows that overlap calibration data."""
    seed: int = Field(0, ge=0)
    """Of the bootstrap."""

    @model_validator(mode="after")
    def _scores_each_once(self) -> Self:
        ((name, count),) = Counter(self.candidates).most_common(1)
        if count > 1:
            raise ValueError(f"the candidate {name!r} is listed twice")
        for label, changes in self.variants.items():
            if unknown := changes.keys() - EngineSettings.model_fields.keys():
                raise ValueError(
                    f"the variant {label!r} sets {min(unknown)!r}, but the engine's settings are "
                    + ", ".join(EngineSettings.model_fields)
                )
            if self._engine_with(changes) == self.engine:
                raise ValueError(f"the variant {label!r} changes no setting")
        return self

    def _engine_with(self, changes: JsonObject) -> EngineSettings:
        return EngineSettings.model_validate(self.engine.model_dump() | changes)

    def steps(self, name: str, ancestry: Ancestry) -> dict[str, Stage]:
        windows, reference = f"{name}/windows", f"{name}/reference"
        steps: dict[str, Stage] = {
            windows: Windows(text=self.text, tokenizer=self.reference, **self.window_settings())
        }
        sources = sorted(
            {data for model in self.candidates for data in ancestry.calibration(model)}
        )
        if self.drop_overlapping and sources:
            drop = DropOverlap(windows=windows, calibration=sources, tokenizer=self.reference)
            windows = f"{name}/kept-windows"
            steps[windows] = drop
        overlaps = {
            f"{name}/disjoint/{source}": Overlap(
                windows=windows, calibration=source, tokenizer=self.reference
            )
            for source in sources
        }
        steps |= overlaps
        steps[reference] = ReferenceLogits(
            reference=self.reference, windows=windows, engine=self.engine
        )
        engines = {"": self.engine}
        engines |= {f"@{label}": self._engine_with(new) for label, new in self.variants.items()}
        scores = {}
        for candidate in self.candidates:
            for label, engine in engines.items():
                if self.variants and not label and candidate == self.reference:
                    continue  # that run is the reference itself
                scores[candidate + label] = step = f"{name}/score/{candidate}{label}"
                steps[step] = Score(
                    candidate=candidate,
                    reference_logits=reference,
                    windows=windows,
                    engine=engine,
                )
        steps[name] = KldSummary(
            names=list(scores),
            scores=list(scores.values()),
            overlaps=list(overlaps),
            seed=self.seed,
        )
        return steps

    def check(self, paths: Mapping[str, Path]) -> None:
        models = [paths[name] for name in (self.reference, *self.candidates) if name in paths]
        for model in models:
            read_shards(model)
            require_same_vocabulary(models[0], model)


KIND = Kld
