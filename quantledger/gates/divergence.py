"""The figures of a `kld` stage, with what the steps ahead of it say about them."""

from collections.abc import Collection

from quantledger.gates.audit import Audit
from quantledger.gates.disjoint import overlapping
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.listing import listed
from quantledger.schemas.metrics import KldMetrics, WindowsMetrics
from quantledger.schemas.protocol import Step

_DOMAINS_NAMED = 10


class Divergence(KldMetrics):
    dropped: int
    """How many windows were left out because they overlap calibration data."""
    empty_domains: list[str]
    """Those of the text that are left with no window."""
    overlapping: dict[str, set[str]]
    """By model, the windows whose scored span overlaps its own calibration data."""

    def no_windows_in(self) -> str:
        return f"No window was scored in {listed(self.empty_domains, _DOMAINS_NAMED)}"


def model_of(candidate: str) -> str:
    """A candidate that was scored with other engine settings is called `model@label`."""
    return candidate.partition("@")[0]


def divergence(audit: Audit, stage: str) -> Divergence:
    found = audit.fresh_metrics(stage, KldMetrics)
    makers = audit.lineage.makers(audit.steps[stage])
    scores = {model: step for step in makers for model in step.sources(Relation.CANDIDATE)}
    known = {
        model
        for model, step in scores.items()
        if audit.lineage.calibration_is_known(model, audit.lineage.reference_chain(step)[1])
    }
    # `kld` records none for the others, but a summary that a plan spells out itself may.
    found = without_clean(found, {model_of(each.name) for each in found.candidates} - known)
    cuts = _cuts(audit, next(iter(scores.values()))) if scores else []
    domains = {domain for cut in cuts for domain in cut.domains}
    return Divergence(
        **dict(found),
        dropped=sum(len(cut.dropped) for cut in cuts),
        empty_domains=sorted(domain for domain in domains if not cuts[0].domains.get(domain)),
        overlapping={model: overlapping(audit, step, model) for model, step in scores.items()},
    )


def without_clean(found: KldMetrics, models: Collection[str]) -> KldMetrics:
    """No window can be called clean for these models, whose calibration is not known."""
    candidates = [
        each.model_copy(update={"clean": None}) if model_of(each.name) in models else each
        for each in found.candidates
    ]
    pairs = [
        pair.model_copy(update={"clean": {}})
        if model_of(pair.candidate) in models or model_of(pair.baseline) in models
        else pair
        for pair in found.pairs
    ]
    return found.model_copy(update={"candidates": candidates, "pairs": pairs})


def _cuts(audit: Audit, step: Step) -> list[WindowsMetrics]:
    """Of the windows that the step read, then of those that they were picked from."""
    cuts = []
    while makers := audit.lineage.makers(step, Relation.WINDOWS):
        step = makers[0]
        if step.kind not in kinds.MAKE_WINDOWS:
            break
        cuts.append(audit.fresh_metrics(step.name, WindowsMetrics))
    return cuts
