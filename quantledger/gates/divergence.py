"""The figures of a `kld` stage, with what the steps ahead of it say about them."""

from quantledger.gates.audit import Audit, typed
from quantledger.gates.disjoint import OVERLAP_KIND
from quantledger.schemas.artifact import Relation
from quantledger.schemas.metrics import KldMetrics, OverlapMetrics, WindowsMetrics
from quantledger.schemas.protocol import Step

_CUTTING_KINDS = ("windows", "drop-overlap")
_DOMAINS_NAMED = 10


class Divergence(KldMetrics):
    dropped: int
    """How many windows were left out because they overlap calibration data."""
    empty_domains: list[str]
    """Those of the text that are left with no window."""
    overlapping: dict[str, set[str]]
    """By model, the windows whose scored span overlaps its own calibration data."""

    def no_windows_in(self) -> str:
        more = len(self.empty_domains) - _DOMAINS_NAMED
        names = ", ".join(self.empty_domains[:_DOMAINS_NAMED])
        return f"No window was scored in {names}" + (f" and {more} more" if more > 0 else "")


def model_of(candidate: str) -> str:
    """A candidate that was scored with other engine settings is called `model@label`."""
    return candidate.partition("@")[0]


def divergence(audit: Audit, stage: str) -> Divergence:
    """Only a model whose calibration is known keeps its `clean` figures."""
    found = typed(KldMetrics, audit.fresh_record(stage).metrics, stage)
    makers = _makers(audit, audit.steps[stage], Relation.DATA)
    scores = {model: step for step in makers for model in step.sources(Relation.CANDIDATE)}
    known = {model for model, step in scores.items() if _calibration_is_known(audit, step, model)}
    cuts = _cuts(audit, next(iter(scores.values()))) if scores else []
    domains = {domain for cut in cuts for domain in cut.domains}
    return Divergence(
        candidates=[
            each if model_of(each.name) in known else each.model_copy(update={"clean": None})
            for each in found.candidates
        ],
        pairs=[
            pair
            if {model_of(pair.candidate), model_of(pair.baseline)} <= known
            else pair.model_copy(update={"clean": {}})
            for pair in found.pairs
        ],
        measured_by=found.measured_by,
        dropped=sum(len(cut.dropped) for cut in cuts),
        empty_domains=sorted(domain for domain in domains if not cuts[0].domains.get(domain)),
        overlapping={model: overlapping(audit, step, model) for model, step in scores.items()},
    )


def overlapping(audit: Audit, score: Step, model: str) -> set[str]:
    """The step's windows whose scored span overlaps the model's calibration data."""
    calibration = audit.lineage.calibration(model)
    checks = [
        typed(OverlapMetrics, audit.fresh_record(check.name).metrics, check.name)
        for check in audit.protocol.steps
        if check.kind == OVERLAP_KIND
        and not audit.causes[check.name]
        and check.sources(Relation.WINDOWS) == score.sources(Relation.WINDOWS)
        and (link := check.inputs.get("calibration"))
        and link.source in calibration
    ]
    return {each.window for check in checks for each in check.overlapping if each.scored}


def _calibration_is_known(audit: Audit, score: Step, model: str) -> bool:
    _, reference = audit.lineage.reference_chain(score)
    return not (audit.lineage.unknown(model) or audit.lineage.undeclared(model, reference))


def _cuts(audit: Audit, step: Step) -> list[WindowsMetrics]:
    """Of the windows that the step read, then of those that they were picked from."""
    cuts = []
    while (makers := _makers(audit, step, Relation.WINDOWS)) and makers[0].kind in _CUTTING_KINDS:
        step = makers[0]
        cuts.append(typed(WindowsMetrics, audit.fresh_record(step.name).metrics, step.name))
    return cuts


def _makers(audit: Audit, step: Step, relation: Relation) -> list[Step]:
    producer = audit.lineage.producer
    return [producer[name] for name in step.sources(relation) if name in producer]
