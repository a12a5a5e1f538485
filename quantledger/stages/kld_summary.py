"""Turns the per-token scores of several candidates into figures, intervals and comparisons."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from quantledger.errors import Refused
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Strings
from quantledger.schemas.metrics import CandidateFigures, KldMetrics, OverlapMetrics, WorstTokens
from quantledger.stages.base import Job, Stage


class KldSummary(Stage):
    kind = kinds.KLD_SUMMARY
    version = 1
    suffix = ".json"
    private = True

    names: Strings
    scores: Annotated[Strings, Relation.DATA, Field(min_length=1)]
    overlaps: Annotated[Strings, Relation.DATA] = []
    """Overlap steps on the same windows, which tell which windows are clean."""
    unknown_calibration: Strings = []
    """The models for which those steps cannot tell, and which get no `clean` figures."""
    seed: int = Field(0, ge=0)
    measured_by: Literal["llama-perplexity"] | None = None
    """If given, `scores` hold that tool's figures and nothing per token."""

    @model_validator(mode="after")
    def _names_each_score(self) -> Self:
        if not len(set(self.names)) == len(self.names) == len(self.scores):
            raise ValueError("names must give a different name to each of scores")
        return self

    def run(self, job: Job) -> KldMetrics:
        if self.measured_by:
            return self._collected(job)

        from quantledger.formats.scores import read_scores
        from quantledger.gates.divergence import without_clean
        from quantledger.stages.measuring.summary import summarize

        descriptions, scores = {}, {}
        for name, step in zip(self.names, self.scores, strict=True):
            descriptions[name], scores[name] = read_scores(job.paths[step])
        first = descriptions[self.names[0]]
        for name, description in descriptions.items():
            if description.windows_sha256 != first.windows_sha256:
                raise Refused(f"{self.names[0]} and {name} were scored on different windows")
            if description.reference_sha256 != first.reference_sha256:
                raise Refused(
                    f"{self.names[0]} and {name} were scored against different references"
                )

        overlapping = {
            found.window
            for step in self.overlaps
            for found in OverlapMetrics.model_validate_json(
                job.paths[step].read_bytes()
            ).overlapping
        }
        worst = {name: description.worst for name, description in descriptions.items()}
        job.output.write_text(WorstTokens(candidates=worst).model_dump_json(), encoding="utf-8")
        found = summarize(scores, first.windows, overlapping if self.overlaps else None, self.seed)
        return without_clean(found, self.unknown_calibration)

    def _collected(self, job: Job) -> KldMetrics:
        candidates = [
            CandidateFigures.model_validate_json(job.paths[step].read_bytes()).model_copy(
                update={"name": name}
            )
            for name, step in zip(self.names, self.scores, strict=True)
        ]
        job.output.write_text(WorstTokens(candidates={}).model_dump_json(), encoding="utf-8")
        return KldMetrics(candidates=candidates, pairs=[], measured_by=self.measured_by)


KIND = KldSummary
