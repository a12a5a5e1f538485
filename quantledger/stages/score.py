"""Scores one candidate, token by token, against stored reference logits."""

from typing import Annotated

from quantledger.schemas.artifact import Relation
from quantledger.schemas.engine import EngineSettings
from quantledger.schemas.metrics import ScoreMetrics
from quantledger.stages.base import Job, Stage


class Score(Stage):
    kind = "score"
    version = 1
    suffix = ".scores"
    private = True
    uses_engine = True

    candidate: Annotated[str, Relation.CANDIDATE]
    reference_logits: Annotated[str, Relation.REFERENCE]
    windows: Annotated[str, Relation.WINDOWS]
    engine: EngineSettings = EngineSettings()

    def run(self, job: Job) -> ScoreMetrics:
        from quantledger.formats.scores import ScoresDescription, write_scores
        from quantledger.formats.windows import WindowSet
        from quantledger.runners.engine import Model, Tokenizer
        from quantledger.stages.measuring.forward import StatesTap, engine_logits
        from quantledger.stages.measuring.reference import Reference
        from quantledger.stages.measuring.scoring import Scorer

        candidate = job.paths[self.candidate]
        windows_sha256 = job.artifacts[self.windows].sha256
        window_set = WindowSet.read(job.paths[self.windows])
        reference = Reference(job.paths[self.reference_logits], job.threads)
        reference.require_binding(windows_sha256, candidate)

        scorer = Scorer(reference, job.threads)
        tap = StatesTap() if reference.needs_plain_weights else None
        with Model(candidate, self.engine, job.threads) as model:
            for chunk in engine_logits(model, window_set, job.progress, tap):
                scorer.add(chunk)
        scores = scorer.scores()
        description = ScoresDescription(
            windows=window_set.windows,
            windows_sha256=windows_sha256,
            reference_sha256=job.artifacts[self.reference_logits].sha256,
            worst=scorer.worst_tokens(Tokenizer(candidate).piece),
        )
        write_scores(job.output, description, scores)
        return ScoreMetrics(
            windows=len(window_set.windows), tokens=window_set.rows, mean_kld=scores.kld.mean()
        )


KIND = Score
