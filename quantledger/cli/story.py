"""A model's story for `inspect`: how it was made, what was measured on it, and what was not."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantledger.cli import records, terminal
from quantledger.gates.audit import Audit
from quantledger.gates.disjoint import OVERLAP_KIND, UNKNOWN_CALIBRATION
from quantledger.gates.equivalence import EQUIVALENT_KIND
from quantledger.gates.figures import dig
from quantledger.ledger.rows import mentioned
from quantledger.ledger.store import Ledger
from quantledger.pipeline.history import Descent, makers, story
from quantledger.pipeline.locations import Location, describe
from quantledger.pipeline.workspace import Workspace
from quantledger.reports.text import Table
from quantledger.schemas.artifact import Relation
from quantledger.schemas.metrics import OverlapMetrics
from quantledger.schemas.receipt import AuditPredicate
from quantledger.schemas.record import Entry, Input, Record

ASPECTS = DIVERGENCE, SPEED, REPETITION = "divergence", "speed", "repetition"


@dataclass(frozen=True)
class Measurement:
    aspect: str
    figures: dict[str, float]
    against: str | None
    overlaps: list[str]
    """Calibration text that its scored windows were found to share n-grams with."""
    entry: Entry
    taken_on: str | None
    """The path of the equivalent file that it was taken on, if not on this one."""


@dataclass(frozen=True)
class Story:
    source: str
    lineage: list[Descent]
    """Empty if no record mentions the file."""
    measured: list[Measurement]
    calibration_unknown: bool = False
    """As a receipt's plan declares it."""

    @property
    def not_measured(self) -> list[str]:
        done = {each.aspect for each in self.measured}
        return [aspect for aspect in ASPECTS if aspect not in done]

    def document(self) -> dict[str, Any]:
        lineage = [
            {"depth": line.depth, "role": line.role}
            | line.artifact.model_dump(include={"path", "sha256", "source"})
            | {"made_by": line.made_by and _cited(line.made_by)}
            for line in self.lineage
        ]
        measured = [
            {key: value for key, value in vars(each).items() if key != "entry"} | _cited(each.entry)
            for each in self.measured
        ]
        return {
            "lineage": lineage,
            "measured": measured,
            "not_measured": self.not_measured,
            "calibration_unknown": self.calibration_unknown,
        }

    def show(self) -> None:
        if not self.lineage:
            return terminal.say(f"No record in {self.source} mentions these bytes.")
        records.draw(self.lineage, [])
        if self.lineage[0].made_by is None:
            terminal.say(f"No record in {self.source} shows how it was made.")
        terminal.say()
        rows = [
            [
                each.aspect,
                ", ".join(f"{name} {value:.6g}" for name, value in each.figures.items()),
                each.against or "-",
                f"{each.entry.label} ({each.entry.record.stage})",
                f"on the equivalent {each.taken_on}" if each.taken_on else "",
            ]
            for each in self.measured
        ]
        terminal.table(Table(["Measured", "Figures", "Against", "Record", ""], rows))
        for each in self.measured:
            if each.overlaps:
                terminal.mark(
                    "failed",
                    f"Record {each.entry.label} was scored on text that overlaps the calibration"
                    f" text {', '.join(each.overlaps)}.",
                )
        if self.calibration_unknown:
            terminal.mark("unchecked", f"Overlap cannot be ruled out: {UNKNOWN_CALIBRATION}.")
        if self.not_measured:
            terminal.say(f"Not measured: {', '.join(self.not_measured)}.")
        return None


def _cited(entry: Entry) -> dict[str, Any]:
    record = entry.record
    return {"record": entry.label, "stage": record.stage, "kind": record.kind}


class _ReceiptLedger(Ledger):
    """A receipt's records, which can be looked up by digest as a ledger's can."""

    def __init__(self, predicate: AuditPredicate) -> None:
        super().__init__(None)
        self._entries = [
            Entry(record=record, origin=predicate.origins.get(record.hash))
            for record in reversed(predicate.records)
        ]

    def mentioning(self, sha256: str, *, produced: bool) -> Iterator[Entry]:
        return (entry for entry in self._entries if (sha256, produced) in mentioned(entry.record))


def find_story(model: Path, receipt: Path | None, workspace: Path | None) -> Story | None:
    """None if there is no ledger to ask. A receipt must be about the file."""
    with records.existing(workspace) if workspace else Workspace.open(None, Path.cwd()) as opened:
        source, audit = str(receipt or "the ledger"), None
        if receipt:
            from quantledger.pipeline.verify import sound_receipt

            opened.ledger.close()
            predicate = sound_receipt(receipt).predicate
            opened.ledger, audit = _ReceiptLedger(predicate), Audit.of_receipt(predicate)
        elif not opened.exists:
            return None
        elif not _is_mentioned(model, opened):
            return Story(source, [], [])
        lineage, _ = story(model, opened)
        calibration, unknown = _calibration(lineage, audit)
        return Story(source, lineage, list(_measured(lineage, calibration, opened.ledger)), unknown)


def _calibration(lineage: list[Descent], audit: Audit | None) -> tuple[set[str] | None, bool]:
    """The digests of all that it may be calibrated on, or None; and if some is declared unknown."""
    digests = {line.artifact.sha256 for line in lineage}
    if audit is None:
        return digests if lineage[0].made_by else None, False
    files = audit.artifacts
    names = [name for name in files if files[name].sha256 == lineage[0].artifact.sha256]
    texts = {text for name in names for text in audit.lineage.calibration(name)}
    unknown = any(map(audit.lineage.unknown, names))
    silent = not names or any(audit.lineage.undeclared(name, None) for name in names)
    if unknown or (silent and lineage[0].made_by is None):
        return None, unknown
    return digests | {files[text].sha256 for text in texts if text in files}, False


def _is_mentioned(model: Path, workspace: Workspace) -> bool:
    found = describe({"": Location(model, model.name)}, workspace.cache)[""].sha256
    return workspace.ledger.produced(found) or any(
        workspace.ledger.mentioning(found, produced=False)
    )


def _reference(record: Record, ledger: Ledger) -> str | None:
    """The model that it was measured against, through any stored logits."""
    read = _reference_input(record)
    maker = read and next(makers(read.sha256, ledger), None)
    model = (maker and _reference_input(maker.record)) or read
    return model.path if model else None


def _reference_input(record: Record) -> Input | None:
    return next((r for r in record.inputs.values() if r.relation == Relation.REFERENCE), None)


def _overlapped(record: Record, ledger: Ledger) -> Iterator[Input]:
    for windows in (read for read in record.inputs.values() if read.relation == Relation.WINDOWS):
        for check in (entry.record for entry in ledger.mentioning(windows.sha256, produced=False)):
            if check.kind == OVERLAP_KIND and check.outcome == "succeeded":
                found = OverlapMetrics.model_validate(check.metrics)
                if any(window.scored for window in found.overlapping):
                    yield check.inputs["calibration"]


def _measured(
    lineage: list[Descent], calibration: set[str] | None, ledger: Ledger
) -> Iterator[Measurement]:
    """The newest record of each piece of work on these bytes, or on an equivalent file."""
    files: list[tuple[str, str | None]] = [(lineage[0].artifact.sha256, None)]
    keys = set()
    for sha256, taken_on in files:
        for entry in ledger.mentioning(sha256, produced=False):
            record = entry.record
            roles = [
                role
                for role, read in record.inputs.items()
                if read.sha256 == sha256 and read.relation in (Relation.CANDIDATE, Relation.SUBJECT)
            ]
            if not roles or record.outcome != "succeeded" or record.key in keys:
                continue
            keys.add(record.key)
            if record.kind != EQUIVALENT_KIND:
                against = _reference(record, ledger)
                # With no lineage at hand, as for an equivalent file, any overlap is shown.
                texts = _overlapped(record, ledger)
                overlaps = sorted(
                    {
                        t.path
                        for t in texts
                        if taken_on or calibration is None or t.sha256 in calibration
                    }
                )
                yield Measurement(*_figures(record, roles[0]), against, overlaps, entry, taken_on)
            elif (twin := record.inputs.get("measured")) and twin.sha256 not in dict(files):
                files.append((twin.sha256, twin.path))


def _figures(record: Record, role: str) -> tuple[str, dict[str, float]]:
    metrics, aspect = record.metrics, record.kind
    if record.kind == "explain":
        aspect, metrics = REPETITION, dig(metrics, role.replace("[", ".").rstrip("]")) or {}
    elif record.environment.identity.hardware:
        aspect = SPEED
    elif "mean_kld" in metrics:
        aspect = DIVERGENCE
    figures = {
        name: value.get("median") if isinstance(value, dict) else value
        for name, value in metrics.items()
    }
    return aspect, {
        name: value
        for name, value in figures.items()
        if isinstance(value, int | float) and not isinstance(value, bool)
    }
