"""The gate `disjoint`: no model is scored on text that it was calibrated on."""

from collections.abc import Iterator

from quantledger.gates.audit import Audit, Finding, NoEvidence
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.gates import DisjointGate, Label
from quantledger.schemas.metrics import OverlapMetrics, WindowOverlap
from quantledger.schemas.protocol import Step

LONGEST_SHARED_RUN = 16
UNKNOWN_CALIBRATION = "calibration unknown"
_WINDOWS_NAMED = 10


def disjoint(audit: Audit, gate: DisjointGate) -> Finding:
    finding = Finding()
    checks = audit.steps_of(kinds.OVERLAP)
    for step, candidate in audit.measurements:
        if step.sources(Relation.WINDOWS):
            finding.faults += _unchecked(audit, step, candidate, checks)
            if audit.lineage.unknown(candidate):
                finding.labels.append(Label(subject=candidate, text=UNKNOWN_CALIBRATION))
    for check in checks:
        try:
            _judge_overlap(audit, check, gate, finding)
        except NoEvidence as lack:
            finding.faults.append(str(lack))
    if finding.labels:
        names = ", ".join(dict.fromkeys(f'"{label.subject}"' for label in finding.labels))
        finding.seen.append(f"Overlap cannot be ruled out for {names}: {UNKNOWN_CALIBRATION}.")
    elif not checks:
        finding.seen.append("No scored model has calibration data in its lineage.")
    return finding


def overlapping(audit: Audit, score: Step, model: str) -> set[str]:
    """The step's windows whose scored span overlaps the model's calibration data."""
    calibration = audit.lineage.calibration(model)
    return {
        window.window
        for check in audit.fresh_steps_of(kinds.OVERLAP)
        if _same_windows(check, score) and _calibration_of(check) in calibration
        for window in audit.fresh_metrics(check.name, OverlapMetrics).overlapping
        if window.scored
    }


def _unchecked(audit: Audit, step: Step, candidate: str, checks: list[Step]) -> Iterator[str]:
    _, reference = audit.lineage.reference_chain(step)
    for name in audit.lineage.undeclared(candidate, reference):
        yield (
            f'The plan does not say what "{name}" was calibrated on. Give it'
            ' `calibration`: a list of inputs, [] for none, or "unknown".'
        )
    covered = {
        _calibration_of(check)
        for check in checks
        if _same_windows(check, step) and check.config.get("n") in range(1, LONGEST_SHARED_RUN + 1)
    }
    for name in audit.lineage.calibration(candidate):
        if name not in covered:
            yield f'The windows of "{step.name}" were not checked against "{name}".'


def _same_windows(check: Step, score: Step) -> bool:
    return check.sources(Relation.WINDOWS) == score.sources(Relation.WINDOWS)


def _calibration_of(check: Step) -> str:
    link = check.inputs.get("calibration")
    return link.source if link else ""


def _judge_overlap(audit: Audit, check: Step, gate: DisjointGate, finding: Finding) -> None:
    found = audit.fresh_metrics(check.name, OverlapMetrics)
    source = _calibration_of(check)
    refused = [
        window
        for window in found.overlapping
        if window.scored or window.window not in gate.allow_context
    ]
    finding.faults += [f"{check.name}: {describe(w, source)}" for w in refused[:_WINDOWS_NAMED]]
    if len(refused) > _WINDOWS_NAMED:
        finding.faults.append(
            f"{check.name}: {len(refused) - _WINDOWS_NAMED} more windows overlap."
        )
    allowed = ", ".join(window.window for window in found.overlapping)
    finding.seen.append(
        f'No scored span of {found.windows} windows shares a {found.n}-gram with "{source}".'
        + (f" Context overlaps, as allowed, in: {allowed}." if allowed else "")
    )


def describe(window: WindowOverlap, source: str) -> str:
    spans = [span for span in window.spans if span.scored] or window.spans
    where = "".join(
        f", tokens {span.start}-{span.end} (token {span.offset} of {span.document})"
        for span in spans[:1]
    )
    if window.scored:
        return f'the scored span of window "{window.window}" overlaps "{source}"{where}.'
    return (
        f'the context of window "{window.window}" overlaps "{source}"{where}.'
        " A plan can accept that with `allow_context` under [gates.disjoint]."
    )
