"""What the plan commands do: look, judge, run, and leave a receipt and a report."""

from dataclasses import dataclass
from pathlib import Path

from quantledger.formats.strict_json import digest_json
from quantledger.gates.audit import Audit
from quantledger.gates.judge import judge
from quantledger.pipeline import receipts
from quantledger.pipeline.journal import recover
from quantledger.pipeline.plan import Plan
from quantledger.pipeline.reporting import is_report, write_report
from quantledger.pipeline.runner import Run
from quantledger.pipeline.survey import Standing, Survey
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.gates import Verdict
from quantledger.schemas.receipt import Receipt


@dataclass(frozen=True)
class Judged:
    audit: Audit
    verdicts: list[Verdict]


@dataclass(frozen=True)
class Finished(Judged):
    receipt: Path
    report: Path


def status(plan: Plan, workspace: Workspace) -> dict[str, Standing]:
    recover(workspace)
    return Survey(plan, workspace, on_this_machine=True).assess_all()


def gate(plan: Plan, workspace: Workspace) -> Judged:
    """By the recorded environment, so that every machine gives the same verdicts."""
    recover(workspace)
    survey = Survey(plan, workspace, on_this_machine=False)
    survey.assess_all()
    audit = survey.audit()
    return Judged(audit, judge(audit))


def write_receipt(
    judged: Judged, workspace: Workspace, path: Path, key: receipts.SigningKey | None = None
) -> bytes:
    """Return its payload. An override enters the ledger before any receipt shows it."""
    _record_overrides(judged, workspace)
    payload = receipts.audit_statement(judged.audit, judged.verdicts, workspace.ledger.head())
    receipts.write_generated(path, receipts.envelope(payload, key), receipts.is_envelope)
    return payload


def run_audit(run: Run, name: str) -> Finished:
    """`name` is the plan's, and starts the names of the receipt and the report."""
    receipt, report = (run.plan.out / f"{name}.{end}" for end in ("receipt.json", "report.md"))
    receipts.require_ours(report, is_report)
    audit = run.go().audit()
    judged = Judged(audit, judge(audit))
    # From the stored bytes, exactly as `report` will read them.
    opened = Receipt.model_validate_json(write_receipt(judged, run.workspace, receipt))
    write_report(opened, report)
    return Finished(audit, judged.verdicts, receipt, report)


def _record_overrides(judged: Judged, workspace: Workspace) -> None:
    for verdict in judged.verdicts:
        if verdict.override is not None and workspace.exists:
            from quantledger.pipeline.notes import note

            faults = digest_json(verdict.reasons)
            config = {"gate": verdict.gate, "reason": verdict.override, "faults": faults}
            attempt = note("override", dict(config), workspace.path.parent)
            if not any(e.record.key == attempt.key for e in workspace.ledger.history("override")):
                workspace.ledger.append(attempt)
