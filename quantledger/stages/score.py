"""Scores one candidate, token by token, against stored reference logits."""

from typing import Annotated

from quantledger.schemas.artifact import Relation
from quantledger.schemas.engine import EngineSettings
from quantledger.schemas.metrics import ScoreMetrics
from quantledger.schemas.outside import CommandEngine, LogitEngine
from quantledger.stages.base import Job
from quantledger.stages.outside.base import MayRunOutside


class Score(MayRunOutside):
    kind = "score"
    version = 2
    suffix = ".scores"
    private = True

    candidate: Annotated[str, Relation.CANDIDATE]
    reference_logits: Annotated[str, Relation.REFERENCE]
    windows: Annotated[str, Relation.WINDOWS]
    engine: LogitEngine = EngineSettings()

    def run(self, job: Job) -> ScoreMetrics:
        from quantledger.formats.scores import ScoresDescription, write_scores
        from quantledger.formats.windows import WindowSet
        from quantledger.stages.measuring.forward import StatesTap, engine_logits
        from quantledger.stages.measuring.reference import Reference
        from quantledger.stages.measuring.scoring import Scorer
        from quantledger.stages.measuring.tokenizers import stored_spelling
        from quantledger.stages.outside.command_engine import EngineRunner

        candidate = job.paths[self.candidate]
        windows_sha256 = job.artifacts[self.windows].sha256
        window_set = WindowSet.read(job.paths[self.windows])
        reference = Reference(job.paths[self.reference_logits], job.threads)
        reference.require_binding(windows_sha256, candidate)

        scorer = Scorer(reference, job.threads)
        if isinstance(self.engine, CommandEngine):
            runner = EngineRunner(self.engine, job, self.candidate, window_set)
            for chunk in runner.logits():
                scorer.add(chunk)
            piece, shifted_losses = stored_spelling(candidate), runner.alignment.losses()
        else:
            from quantledger.runners.engine import Model, Tokenizer

            tap = StatesTap() if reference.needs_plain_weights else None
            with Model(candidate, self.engine, job.threads) as model:
                for chunk in engine_logits(model, window_set, job.progress, tap):
                    scorer.add(chunk)
            piece, shifted_losses = Tokenizer(candidate).piece, None
        scores = scorer.scores()
        description = ScoresDescription(
            windows=window_set.windows,
            windows_sha256=windows_sha256,
            reference_sha256=job.artifacts[self.reference_logits].sha256,
            worst=scorer.worst_tokens(piece),
        )
        write_scores(job.output, description, scores)
        return ScoreMetrics(
            windows=len(window_set.windows),
            tokens=window_set.rows,
            mean_kld=scores.kld.mean(),
            shifted_losses=shifted_losses,
        )


KIND = Score
