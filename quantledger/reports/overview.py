"""The verdict of an audit, its caveats, and the files, stages and machines behind it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from quantledger.gates.audit import Audit
from quantledger.gates.evidence import imported_labels
from quantledger.reports.results import OVERLAPS, divergences, fresh_entries, left_out
from quantledger.reports.text import Table, duration, size
from quantledger.schemas import kinds
from quantledger.schemas.gates import Check, Label, Verdict, all_accepted
from quantledger.schemas.receipt import AuditPredicate


@dataclass(frozen=True)
class Caveat:
    kind: str
    text: str


def outcome(verdicts: Sequence[Verdict]) -> str:
    if not all_accepted(verdicts):
        return "failed"
    overridden = any(verdict.outcome == "overridden" for verdict in verdicts)
    return "passed, with overrides" if overridden else "passed"


def caveats(audit: Audit, verdicts: Sequence[Verdict]) -> list[Caveat]:
    """What every format must show before any figure."""
    found = [
        Caveat("Failed", f"the audit did not pass the gate {verdict.gate}.")
        for verdict in verdicts
        if verdict.outcome == "failed"
    ]
    found += [
        Caveat("Overridden", f"the gate {verdict.gate} failed. {verdict.override}")
        for verdict in verdicts
        if verdict.override
    ]
    labels = [label for verdict in verdicts for label in verdict.labels]
    # Evidence that no gate judges has no label from a verdict.
    labels += imported_labels(audit, [step.name for step in audit.fresh_steps_of(kinds.EVIDENCE)])
    for stage, measured in divergences(audit):
        labels += [Label(subject=stage, text=text) for text in left_out(measured)]
        overlapping = [model for model, windows in measured.overlapping.items() if windows]
        labels += [Label(subject=f"{model} in {stage}", text=OVERLAPS) for model in overlapping]
    found += [Caveat("Note", f"{each.subject}: {each.text.rstrip('.')}.") for each in labels]
    if stale := [name for name, causes in audit.causes.items() if causes]:
        found.append(Caveat("Stale", f"no figure is shown for {', '.join(stale)}."))
    return list(dict.fromkeys(found))


def colophon(predicate: AuditPredicate) -> str:
    return f"Receipt {predicate.digest}, written by {predicate.tool}."


def checks_table(checks: Iterable[Check], heading: str) -> Table:
    rows = [[check.name, check.outcome, " ".join(check.details)] for check in checks]
    return Table([heading, "Verdict", "Why"], rows)


def release_names(audit: Audit) -> list[str]:
    """Of the files themselves, as a download would show them."""
    return [artifact.path.rpartition("/")[2] for artifact in audit.released.values()]


def input_names(audit: Audit) -> list[str]:
    return sorted(audit.artifacts.keys() - audit.lineage.producer.keys())


def files_table(audit: Audit, names: list[str], heading: str) -> Table:
    rows = []
    for name in names:
        if artifact := audit.artifacts.get(name):
            revision = artifact.revision or ""
            pinned = f" at {revision}" if revision not in (artifact.source or "") else ""
            where = f"{artifact.source}{pinned}" if artifact.source else artifact.path
            rows.append([name, where, f"{artifact.size:,}", artifact.sha256])
        else:
            rows.append([name, "missing", "-", "-"])
    return Table([heading, "Where", "Bytes", "sha256"], rows)


def stages_table(audit: Audit) -> Table:
    rows = []
    for step in audit.protocol.steps:
        if audit.causes[step.name]:
            rows.append([step.name, step.kind, "stale", "-", "-", "-"])
            continue
        entry = audit.entries[step.name]
        usage, outputs = entry.record.usage, entry.record.outputs
        used = [duration(usage.wall_seconds), size(usage.peak_memory)] if usage else ["-", "-"]
        digests = ", ".join(outputs[role].sha256[:12] for role in sorted(outputs))
        rows.append([step.name, step.kind, entry.label, *used, digests or "-"])
    return Table(["Stage", "Kind", "Record", "Time", "Peak memory", "Output sha256"], rows)


def environment_table(audit: Audit) -> Table:
    rows: dict[tuple[str, str], None] = {}
    for entry in fresh_entries(audit).values():
        found = entry.record.environment
        machine = f"{found.cpu}, {found.cores} cores, {size(found.memory)}, {found.os}"
        packages = ", ".join(
            f"{name} {version}" for name, version in sorted(found.packages.items())
        )
        rows["Machine", machine] = rows["Software", f"Python {found.python}, {packages}"] = None
        if engine := found.identity.engine:
            described = (
                f"{engine.name} {engine.version} on {engine.backend}, {found.threads} threads"
            )
            rows["Engine", described] = None
        for name, value in sorted(found.identity.variables.items()):
            rows["Engine variable", f"{name}={value}"] = None
        if found.git:
            rows["Commit", found.git.commit + (", with changes" if found.git.dirty else "")] = None
    return Table(["What", "Recorded"], [list(row) for row in sorted(rows)])
