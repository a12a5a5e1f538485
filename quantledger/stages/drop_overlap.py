"""Writes the windows that share no n-gram with calibration data, in context or scored span."""

from typing import Annotated

from quantledger.errors import Refused
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Strings
from quantledger.schemas.metrics import WindowsMetrics
from quantledger.stages.base import Job
from quantledger.stages.overlap import ScansCalibration


class DropOverlap(ScansCalibration):
    kind = kinds.DROP_OVERLAP
    version = 2
    suffix = ".windows"

    calibration: Annotated[Strings, Relation.DATA]

    def run(self, job: Job) -> WindowsMetrics:
        from quantledger.formats.windows import WindowSet

        window_set, overlap = self.scan(job, self.calibration)
        dropped = dict.fromkeys(found.window for found in overlap.overlapping)
        cuts = [(window, tokens) for window, tokens in window_set if window.name not in dropped]
        if not cuts:
            raise Refused(
                f"All {len(dropped)} windows overlap {', '.join(self.calibration)}, "
                "so none is left to score"
            )
        kept = WindowSet.of(cuts, window_set.vocabulary)
        kept.write(job.output)
        return kept.metrics().model_copy(update={"dropped": list(dropped)})


KIND = DropOverlap
