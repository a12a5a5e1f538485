"""Has the user's llama-perplexity score one candidate against what it stored of the reference."""

from typing import Annotated

from quantledger.schemas.artifact import Relation
from quantledger.schemas.metrics import ScoreMetrics
from quantledger.schemas.outside import PerplexityTool
from quantledger.stages.base import Job
from quantledger.stages.outside.base import MayRunOutside


class PerplexityScore(MayRunOutside):
    kind = "perplexity-score"
    version = 1
    suffix = ".json"
    private = True

    candidate: Annotated[str, Relation.CANDIDATE]
    reference_logits: Annotated[str, Relation.REFERENCE]
    windows: Annotated[str, Relation.WINDOWS]
    engine: PerplexityTool

    def run(self, job: Job) -> ScoreMetrics:
        from quantledger.formats.windows import WindowSet
        from quantledger.stages.outside import perplexity

        model, base = job.paths[self.candidate], job.paths[self.reference_logits]
        window_set = WindowSet.read(job.paths[self.windows])
        window_set.require_vocabulary(model)
        perplexity.require_base_of(window_set, base, model)
        more = ["--kl-divergence", "--kl-divergence-base", base]
        ran = perplexity.run_perplexity(self.engine, job, model, window_set, more)
        figures = perplexity.printed_figures(ran, window_set)
        job.output.write_text(figures.model_dump_json(), encoding="utf-8")
        return ScoreMetrics(
            windows=figures.windows, tokens=figures.tokens, mean_kld=figures.mean_kld
        )


KIND = PerplexityScore
