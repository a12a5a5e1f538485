"""Runs the reference model once over the windows, for every candidate to be scored against."""

from typing import Annotated

from quantledger.schemas.artifact import Relation
from quantledger.schemas.engine import EngineSettings
from quantledger.schemas.metrics import ReferenceMetrics
from quantledger.stages.base import Job, Stage


class ReferenceLogits(Stage):
    kind = "reference-logits"
    version = 1
    suffix = ".logits"
    private = True
    uses_engine = True

    reference: Annotated[str, Relation.REFERENCE]
    windows: Annotated[str, Relation.WINDOWS]
    engine: EngineSettings = EngineSettings()

    def run(self, job: Job) -> ReferenceMetrics:
        from quantledger.formats.windows import WindowSet
        from quantledger.runners.engine import Model
        from quantledger.stages.measuring.reference import write_reference

        window_set = WindowSet.read(job.paths[self.windows])
        window_set.require_vocabulary(job.paths[self.reference])
        with Model(job.paths[self.reference], self.engine, job.threads) as model:
            return write_reference(job, model, window_set, job.artifacts[self.windows].sha256)


KIND = ReferenceLogits
