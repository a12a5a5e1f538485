"""Runs the reference model once over the windows, for every candidate to be scored against."""

from typing import Annotated

from quantledger.schemas.artifact import Relation
from quantledger.schemas.engine import EngineSettings
from quantledger.schemas.metrics import ReferenceMetrics
from quantledger.schemas.outside import CommandEngine, LogitEngine
from quantledger.stages.base import Job
from quantledger.stages.outside.base import MayRunOutside


class ReferenceLogits(MayRunOutside):
    kind = "reference-logits"
    version = 2
    suffix = ".logits"
    private = True

    reference: Annotated[str, Relation.REFERENCE]
    windows: Annotated[str, Relation.WINDOWS]
    engine: LogitEngine = EngineSettings()

    def run(self, job: Job) -> ReferenceMetrics:
        from quantledger.formats.vocabulary import vocabulary_digest
        from quantledger.formats.windows import WindowSet
        from quantledger.stages.measuring import reference
        from quantledger.stages.outside.command_engine import EngineRunner

        path, windows_sha256 = job.paths[self.reference], job.artifacts[self.windows].sha256
        window_set = WindowSet.read(job.paths[self.windows])
        if isinstance(self.engine, CommandEngine):
            runner = EngineRunner(self.engine, job, self.reference, window_set)
            metrics = reference.write_logits(
                job.output,
                reference.Description(
                    windows_sha256=windows_sha256,
                    vocabulary=vocabulary_digest(path),
                    plain_weights=False,
                ),
                runner.logits(),
                (window_set.rows, runner.vocabulary_size),
                "a command engine shows no hidden states",
            )
            return metrics.model_copy(update={"shifted_losses": runner.alignment.losses()})

        from quantledger.runners.engine import Model

        window_set.require_vocabulary(path)
        with Model(path, self.engine, job.threads) as model:
            return reference.write_reference(job, model, window_set, windows_sha256)


KIND = ReferenceLogits
