"""Applies a selection rule to the dev split's figures, and records what it chose."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from quantledger.errors import Refused
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Model, Sha256
from quantledger.schemas.plan import Size
from quantledger.stages.base import Job, Stage
from quantledger.stages.kld_summary import KldSummary


class Rule(Stage):
    """The lowest figure within the limits. A tie goes to the smaller file, then to the first."""

    lowest: Literal["mean_kld", "perplexity", "size"] = "mean_kld"
    max_size: Size | None = Field(None, gt=0)
    max_kld: float | None = Field(None, ge=0)


class Entrant(Model):
    name: str
    sha256: Sha256
    size: int
    mean_kld: float
    perplexity: float | None
    eligible: bool


class ChoiceMetrics(Model):
    chosen: str
    entrants: list[Entrant]


class Choice(Rule):
    kind = kinds.CHOICE
    version = 1
    suffix = ".json"
    private = True

    scores: Annotated[list[str], Relation.DATA]
    models: Annotated[list[str], Relation.SUBJECT]
    names: list[str]
    measured_by: Literal["llama-perplexity"] | None = None

    def run(self, job: Job) -> ChoiceMetrics:
        summary = KldSummary(names=self.names, scores=self.scores, measured_by=self.measured_by)
        found = summary.run(replace(job, output=job.scratch / "summary"))
        entrants = []
        for model, figures in zip(self.models, found.candidates, strict=True):
            artifact = job.artifacts[model]
            fits = self.max_size is None or artifact.size <= self.max_size
            close = self.max_kld is None or figures.mean_kld <= self.max_kld
            entrants.append(
                Entrant(
                    name=figures.name,
                    sha256=artifact.sha256,
                    size=artifact.size,
                    mean_kld=figures.mean_kld,
                    perplexity=figures.perplexity,
                    eligible=fits and close and getattr(figures, self.lowest, 0) is not None,
                )
            )
        eligible = [entrant for entrant in entrants if entrant.eligible]
        if not eligible:
            seen = "; ".join(
                f"{e.name} has {e.size:,} bytes and KLD {e.mean_kld:.4g}" for e in entrants
            )
            raise Refused(f"No candidate is within the limits: {seen}.")
        best = min(eligible, key=lambda entrant: (getattr(entrant, self.lowest), entrant.size))
        metrics = ChoiceMetrics(chosen=best.name, entrants=entrants)
        job.output.write_text(metrics.model_dump_json(), encoding="utf-8")
        return metrics


KIND = Choice
