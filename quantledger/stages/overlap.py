"""Lists the windows that share a token n-gram with one calibration source. Gates judge the list."""

from typing import TYPE_CHECKING, Annotated

from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.metrics import OverlapMetrics
from quantledger.stages.base import Job
from quantledger.stages.measuring.settings import NGRAM, MayTokenize, NgramLength

if TYPE_CHECKING:
    from quantledger.formats.windows import WindowSet


class ScansCalibration(MayTokenize):
    private = True

    windows: Annotated[str, Relation.WINDOWS]
    tokenizer: Annotated[str | None, Relation.DATA] = None
    n: NgramLength = NGRAM

    def scan(self, job: Job, sources: list[str]) -> "tuple[WindowSet, OverlapMetrics]":
        from quantledger.formats.windows import WindowSet
        from quantledger.stages.measuring.corpus import token_documents
        from quantledger.stages.measuring.sharing import find_overlap
        from quantledger.stages.measuring.tokenizers import LazyTokenizer

        window_set = WindowSet.read(job.paths[self.windows])
        tokenizer = None
        if self.tokenizer:
            window_set.require_vocabulary(job.paths[self.tokenizer])
            tokenizer = LazyTokenizer(job.paths[self.tokenizer])
        documents = (
            document
            for source in sources
            for document in token_documents(job.paths[source], tokenizer)
        )
        return window_set, find_overlap(window_set, documents, self.n)


class Overlap(ScansCalibration):
    kind = kinds.OVERLAP
    version = 2
    suffix = ".json"

    calibration: Annotated[str, Relation.DATA]

    def run(self, job: Job) -> OverlapMetrics:
        _, overlap = self.scan(job, [self.calibration])
        # The summary reads this to find the windows that are clean.
        job.output.write_text(overlap.model_dump_json(), encoding="utf-8")
        return overlap


KIND = Overlap
