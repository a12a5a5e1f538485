"""Teacher-forced KL divergence of candidates from a reference, as a series of recorded steps."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from quantledger.formats.gguf_header import read_shards
from quantledger.formats.vocabulary import require_same_vocabulary
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import JsonObject, Strings
from quantledger.schemas.engine import EngineSettings
from quantledger.schemas.outside import CommandEngine, Engine, Outside, PerplexityTool
from quantledger.stages.base import Ancestry, Stage
from quantledger.stages.drop_overlap import DropOverlap
from quantledger.stages.kld_summary import KldSummary
from quantledger.stages.measuring.settings import CutsWindows
from quantledger.stages.outside.base import MayRunOutside
from quantledger.stages.overlap import Overlap
from quantledger.stages.perplexity_reference import PerplexityReference
from quantledger.stages.perplexity_score import PerplexityScore
from quantledger.stages.reference_logits import ReferenceLogits
from quantledger.stages.score import Score
from quantledger.stages.windows import Windows

_VARIED_OUTSIDE = ("env", "args")


class Kld(CutsWindows, MayRunOutside):
    kind = "kld"
    version = 1

    reference: Annotated[str, Relation.REFERENCE]
    candidates: Annotated[Strings, Relation.CANDIDATE, Field(min_length=1)]
    text: Annotated[str, Relation.DATA]
    token_ids: bool = False
    """`text` and all calibration data hold token ids. A folder with a manifest always does."""
    engine: Engine = EngineSettings()
    reference_engine: Engine | None = None
    """By default, `engine`."""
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
        outside = isinstance(self.engine, Outside)
        settings = _VARIED_OUTSIDE if outside else tuple(EngineSettings.model_fields)
        for label, changes in self.variants.items():
            if unknown := changes.keys() - settings:
                raise ValueError(
                    f"the variant {label!r} sets {min(unknown)!r}, but the engine's settings are "
                    + ", ".join(settings)
                )
        base, *varied = self._engines().values()
        for label, engine in zip(self.variants, varied, strict=True):
            if engine == base:
                raise ValueError(f"the variant {label!r} changes no setting")
        return self

    @model_validator(mode="after")
    def _engines_can_do_it(self) -> Self:
        engines = self.engine, self.reference_engine or self.engine
        for engine in engines:
            if isinstance(engine, CommandEngine) and "logits" not in engine.placeholders:
                raise ValueError("the engine's argv must hold {logits}, the file for its dump")
        by_tool = [isinstance(engine, PerplexityTool) for engine in engines]
        if not any(by_tool):
            return self
        if not all(by_tool):
            raise ValueError("llama-perplexity must run both the reference and the candidates")
        for key in ("spacing", "tail", "token_ids", "drop_overlapping"):
            if getattr(self, key) != Kld.model_fields[key].default:
                raise ValueError(f"llama-perplexity cuts its own windows, so it takes no {key}")
        prompt = self.window_settings()["prompt"]
        if self.ctx is None or ("prompt" in self.model_fields_set and self.prompt != prompt):
            raise ValueError(f"llama-perplexity needs a ctx, and always has prompt = {prompt}")
        return self

    def window_settings(self) -> dict[str, Any]:
        settings = super().window_settings()
        if isinstance(self.engine, PerplexityTool):
            settings["prompt"] = (self.ctx or 0) // 2 + 1
        return settings

    def _engines(self) -> dict[str, Engine]:
        """By what follows a candidate's name. The first is `engine`."""
        engines: dict[str, Engine] = {"": self.engine}
        for label, changes in self.variants.items():
            table = self.engine.model_dump()
            if isinstance(env := changes.get("env"), dict):
                changes = changes | {"env": table["env"] | env}
            engines[f"@{label}"] = type(self.engine).model_validate(table | changes)
        # Or a variable that the shell exports would reach the runs that are meant to lack it.
        unset = {name: "" for engine in engines.values() for name in getattr(engine, "env", ())}
        return {
            label: engine.model_copy(update={"env": unset | engine.env})
            if isinstance(engine, Outside)
            else engine
            for label, engine in engines.items()
        }

    def steps(self, name: str, ancestry: Ancestry) -> dict[str, Stage]:
        windows, reference = f"{name}/windows", f"{name}/reference"
        tokenizer = None if self.token_ids else self.reference
        steps: dict[str, Stage] = {
            windows: Windows(text=self.text, tokenizer=tokenizer, **self.window_settings())
        }
        sources = sorted(
            {data for model in self.candidates for data in ancestry.calibration(model)}
        )
        if self.drop_overlapping and sources:
            drop = DropOverlap(windows=windows, calibration=sources, tokenizer=tokenizer)
            windows = f"{name}/kept-windows"
            steps[windows] = drop
        overlaps = {
            f"{name}/disjoint/{source}": Overlap(
                windows=windows, calibration=source, tokenizer=tokenizer
            )
            for source in sources
        }
        steps |= overlaps

        engines = self._engines()
        first = self.reference_engine or self.engine
        first = engines[""] if first == self.engine else first
        steps[reference] = (
            PerplexityReference(
                reference=self.reference, windows=windows, text=self.text, engine=first
            )
            if isinstance(first, PerplexityTool)
            else ReferenceLogits(reference=self.reference, windows=windows, engine=first)
        )
        by_tool = isinstance(first, PerplexityTool)
        scores = {}
        for candidate in self.candidates:
            for label, engine in engines.items():
                if self.variants and (candidate, engine) == (self.reference, first):
                    continue  # that run is the reference itself
                scores[candidate + label] = step = f"{name}/score/{candidate}{label}"
                reads = {"candidate": candidate, "reference_logits": reference, "windows": windows}
                kind = PerplexityScore if by_tool else Score
                steps[step] = kind.model_validate(reads | {"engine": engine})
        steps[name] = KldSummary(
            names=list(scores),
            scores=list(scores.values()),
            overlaps=list(overlaps),
            unknown_calibration=[
                model
                for model in self.candidates
                if overlaps and not ancestry.calibration_is_known(model, self.reference)
            ],
            seed=self.seed,
            measured_by="llama-perplexity" if by_tool else None,
        )
        return steps

    def check(self, paths: Mapping[str, Path]) -> None:
        models = [paths[name] for name in (self.reference, *self.candidates) if name in paths]
        for model in models:
            read_shards(model)
            require_same_vocabulary(models[0], model)


KIND = Kld
