"""Gates on results that came from the user's own tools."""

from collections.abc import Collection

from quantledger.gates.audit import Audit, Finding, NoEvidence, typed
from quantledger.schemas import kinds
from quantledger.schemas.evidence import FINDINGS_KEY, FIT_FOR_RELEASE, Findings
from quantledger.schemas.gates import CompleteGate, Label, ReleaseGate

IMPORTED = "imported, not measured here"

_UNFIT = {
    "synthetic": "is synthetic",
    "complete": "is incomplete",
    "verified": "is unverified",
    "skipped": "skipped items",
    "overridden": "passed by override",
}


def complete(audit: Audit, gate: CompleteGate) -> Finding:
    finding = Finding(labels=imported_labels(audit, gate.evidence))
    for stage in gate.evidence:
        findings = _findings(audit, stage)
        if findings.coverage is None:
            raise NoEvidence(f'"{stage}" names no `items` and no `expected` ones.')
        finding.faults += _discrepancies(stage, findings)
        finding.seen.append(f'"{stage}" covers all {findings.coverage.expected} items, once each.')
    return finding


def release(audit: Audit, gate: ReleaseGate, overridden: Collection[str]) -> Finding:
    """`overridden` names the stages on which another gate passed only by override."""
    finding = Finding(labels=imported_labels(audit, gate.evidence))
    for stage in gate.evidence:
        findings = _findings(audit, stage)
        for flag, fit in FIT_FOR_RELEASE.items():
            if findings.flags.get(flag) is None:
                finding.faults.append(
                    f'"{stage}" does not say whether it {_UNFIT[flag]}.'
                    f" Point `flags.{flag}` at the value that does."
                )
            elif findings.flags[flag] != fit:
                finding.faults.append(f'"{stage}" {_UNFIT[flag]}.')
        bound_to = audit.steps[stage].examined()
        if bound_to and not set(bound_to) & set(audit.protocol.release):
            finding.faults.append(f'"{stage}" is not bound to any release file.')
        if stage in overridden:
            finding.faults.append(f'A gate on "{stage}" passed by override.')
        finding.faults += _discrepancies(stage, findings)
        finding.seen.append(f'"{stage}" is stated to be real, complete and verified.')
    return finding


def imported_labels(audit: Audit, stages: list[str]) -> list[Label]:
    imported = [stage for stage in stages if audit.fresh_record(stage).kind == kinds.EVIDENCE]
    return [Label(subject=stage, text=IMPORTED) for stage in imported]


def _findings(audit: Audit, stage: str) -> Findings:
    record = audit.fresh_record(stage)
    if FINDINGS_KEY not in record.metrics:
        raise NoEvidence(f'"{stage}" is not an evidence stage.')
    return typed(Findings, record.metrics.get(FINDINGS_KEY), stage)


def _discrepancies(stage: str, findings: Findings) -> list[str]:
    if findings.coverage is None:
        return []
    coverage = findings.coverage
    faults = {"missing": coverage.missing, "extra": coverage.extra, "repeated": coverage.repeated}
    return [
        f'"{stage}" has {found.count} {fault} of {coverage.expected} expected items'
        + (f": {', '.join(found.examples)}." if found.examples else ".")
        for fault, found in faults.items()
        if found.count
    ]
