"""Cuts evaluation data into the windows that are checked and scored."""

from typing import Annotated

from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.metrics import WindowsMetrics
from quantledger.stages.base import Job
from quantledger.stages.measuring.settings import CutsWindows, MayTokenize


class Windows(CutsWindows, MayTokenize):
    kind = kinds.WINDOWS
    version = 2
    suffix = ".windows"
    private = True

    text: Annotated[str, Relation.DATA]
    tokenizer: Annotated[str | None, Relation.DATA] = None

    def run(self, job: Job) -> WindowsMetrics:
        from quantledger.formats.vocabulary import vocabulary_digest
        from quantledger.formats.windows import WindowSet
        from quantledger.stages.measuring.cutting import cut_windows
        from quantledger.stages.measuring.tokenizers import LazyTokenizer

        tokenizer = vocabulary = None
        if self.tokenizer:
            vocabulary = vocabulary_digest(job.paths[self.tokenizer])
            tokenizer = LazyTokenizer(job.paths[self.tokenizer])
        cuts, tally = cut_windows(job.paths[self.text], tokenizer, self)
        window_set = WindowSet.of(cuts, vocabulary)
        window_set.write(job.output)
        return window_set.metrics().model_copy(update=vars(tally))


KIND = Windows
