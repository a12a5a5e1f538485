"""What the plan commands do: look, judge, run, and leave a receipt and a report."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from quantledger.errors import BadInput
from quantledger.formats import files
from quantledger.formats.strict_json import digest_json
from quantledger.gates.audit import Audit
from quantledger.gates.judge import judge
from quantledger.pipeline.envelopes import SigningKey, is_envelope, seal, unseal
from quantledger.pipeline.freezing import freeze, refuse_drift, require_recorded_lock
from quantledger.pipeline.generated import require_ours, write_generated
from quantledger.pipeline.journal import recover
from quantledger.pipeline.loading import load_plan
from quantledger.pipeline.machine import Machine
from quantledger.pipeline.plan import Plan
from quantledger.pipeline.receipts import audit_statement
from quantledger.pipeline.runner import Run
from quantledger.pipeline.survey import Standing, Survey
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.gates import Verdict, all_accepted
from quantledger.schemas.lock import Lock
from quantledger.schemas.receipt import Receipt


@dataclass(frozen=True)
class Judged:
    audit: Audit
    verdicts: list[Verdict]

    @property
    def passed(self) -> bool:
        return all_accepted(self.verdicts)


@dataclass(frozen=True)
class Finished(Judged):
    receipt: Path
    report: Path


def _in_force(plan: Plan, workspace: Workspace, machine: Machine | None) -> Plan:
    """The plan as it holds here: under its lock and, for an arm, with or without a baseline."""
    recover(workspace)
    require_recorded_lock(plan, workspace)
    if plan.original is None or plan.protocol.arm is None or plan.path is None:
        return plan
    require_recorded_lock(plan.original, workspace)
    path, baseline = plan.path, plan.protocol.arm.reused

    def has_baseline(candidate: Plan) -> bool:
        standings = Survey(candidate, workspace, machine).assess_all()
        return not any(standings[name].causes for name in baseline)

    def standalone() -> Plan:
        return replace(load_plan(path, standalone=True), limits=plan.limits)

    if not has_baseline(plan.original):
        return standalone()
    # An arm that has run a baseline of its own keeps it when the original catches up.
    with suppress(BadInput):
        if has_baseline(alone := standalone()):
            return alone
    return plan


def survey_here(plan: Plan, workspace: Workspace) -> Survey:
    """Refuses drift, as a run would."""
    machine = Machine(plan.root, workspace.cache)
    survey = Survey(_in_force(plan, workspace, machine), workspace, machine)
    if survey.artifacts.keys() >= survey.plan.downloads.keys():
        refuse_drift(survey)
    return survey


def status(plan: Plan, workspace: Workspace) -> dict[str, Standing]:
    return survey_here(plan, workspace).assess_all()


def freeze_plan(plan: Plan, workspace: Workspace, reason: str | None) -> tuple[Lock, bool]:
    recover(workspace)
    survey = Survey(plan, workspace, Machine(plan.root, workspace.cache))
    survey.gather_inputs()
    return freeze(survey, reason)


def gate(plan: Plan, workspace: Workspace) -> Judged:
    """By the recorded environment, so that every machine gives the same verdicts."""
    survey = Survey(_in_force(plan, workspace, None), workspace, None)
    survey.assess_all()
    audit = survey.audit()
    return Judged(audit, judge(audit))


def write_receipt(
    judged: Judged, workspace: Workspace, path: Path, key: SigningKey | None = None
) -> bytes:
    """Return its payload. An override enters the ledger before any receipt shows it."""
    _record_overrides(judged, workspace)
    payload = audit_statement(judged.audit, judged.verdicts, workspace.ledger.head())
    # An equal one may carry a signature, which is worth more than a fresh copy.
    if key or not (path.is_file() and is_envelope(path) and unseal(path).payload == payload):
        require_ours(path, is_envelope)
        with _keeping_earlier(path, workspace):
            write_generated(path, seal(payload, key), is_envelope)
    return payload


def run_audit(run: Run, name: str) -> Finished:
    """`name` is the plan's, and starts the names of the receipt and the report."""
    from quantledger.pipeline.reporting import is_report, write_report

    receipt, report = (run.plan.out / f"{name}.{end}" for end in ("receipt.json", "report.md"))
    require_ours(report, is_report)
    with closing(run.machine()) as machine:
        run.plan = _in_force(run.plan, run.workspace, machine)
    audit = run.go().audit()
    judged = Judged(audit, judge(audit))
    # From the stored bytes, exactly as `report` will read them.
    opened = Receipt.model_validate_json(write_receipt(judged, run.workspace, receipt))
    with _keeping_earlier(report, run.workspace):
        write_report(opened, report)
    return Finished(audit, judged.verdicts, receipt, report)


@contextmanager
def _keeping_earlier(path: Path, workspace: Workspace) -> Iterator[None]:
    """A receipt or a report that is replaced may have been signed or annotated."""
    earlier = path.read_bytes() if workspace.exists and path.is_file() else None
    yield
    if earlier and earlier != path.read_bytes():
        files.write(workspace.superseded / hashlib.sha256(earlier).hexdigest(), earlier)


def _record_overrides(judged: Judged, workspace: Workspace) -> None:
    for verdict in judged.verdicts:
        if verdict.override is not None and workspace.exists:
            from quantledger.pipeline.notes import note

            faults = digest_json(verdict.reasons)
            config = {"gate": verdict.gate, "reason": verdict.override, "faults": faults}
            attempt = note("override", dict(config), workspace.path.parent)
            if not any(e.record.key == attempt.key for e in workspace.ledger.history("override")):
                workspace.ledger.append(attempt)
