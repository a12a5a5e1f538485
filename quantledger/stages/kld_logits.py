"""KL divergence between two arrays of logits that another program wrote."""

from typing import Annotated

from quantledger.errors import BadInput
from quantledger.schemas.artifact import Relation
from quantledger.schemas.metrics import CandidateFigures, KldMetrics
from quantledger.stages.base import Job, Stage

_VALUES_AT_ONCE = 1 << 23


class KldLogits(Stage):
    kind = "kld-logits"
    version = 1

    candidate_logits: Annotated[str, Relation.DATA]
    reference_logits: Annotated[str, Relation.DATA]

    def run(self, job: Job) -> KldMetrics:
        import numpy as np

        from quantledger.formats.logit_array import LogitArray
        from quantledger.kernels.divergence import compare_rows
        from quantledger.stages.measuring.faults import require_finite, require_usable
        from quantledger.stages.measuring.summary import percentiles

        reference = LogitArray(job.paths[self.reference_logits])
        candidate = LogitArray(job.paths[self.candidate_logits])
        if (candidate.rows, candidate.vocabulary) != (reference.rows, reference.vocabulary):
            raise BadInput(
                f"{candidate.path} has {candidate.rows} rows of {candidate.vocabulary} logits, "
                f"but {reference.path} has {reference.rows} rows of {reference.vocabulary}"
            )
        parts = []
        at_once = max(_VALUES_AT_ONCE // reference.vocabulary, 1)
        for start in range(0, reference.rows, at_once):
            rows = slice(start, start + at_once)
            expected, actual = reference.read(rows), candidate.read(rows)
            part = compare_rows(expected, actual, np.zeros(len(actual), np.int32), job.threads)
            if not np.isfinite(part["kld"]).all():
                require_usable(expected, f"{reference.path}, row", start, BadInput)
                require_usable(actual, f"{candidate.path}, row", start, BadInput)
                require_finite(part["kld"], expected, actual, f"{candidate.path}, row", start)
            parts.append(part)
            job.progress(start + len(part), reference.rows)

        figures = np.concatenate(parts)
        result = CandidateFigures(
            name="candidate",
            windows=1,
            tokens=reference.rows,
            mean_kld=figures["kld"].mean(),
            max_kld=figures["kld"].max(),
            kld_percentiles=percentiles(figures["kld"]),
            perplexity=None,
            reference_perplexity=None,
            top1_agreement=np.mean(figures["reference_top"] == figures["candidate_top"]),
            top5_agreement=np.mean(figures["rank"] < 5),
            intervals={},
            why_no_intervals="bare logits do not say which rows belong to one window",
            domains={},
            per_window=[],
        )
        return KldMetrics(candidates=[result], pairs=[])


KIND = KldLogits
