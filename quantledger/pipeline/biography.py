"""What a ledger or a receipt tells of one model: how it was made, and what was measured on it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from quantledger.errors import Refused
from quantledger.gates.audit import Audit
from quantledger.gates.metric_paths import dig
from quantledger.ledger.rows import mentioned
from quantledger.pipeline.history import Descent, Records, descent, makers
from quantledger.pipeline.locations import Location, describe
from quantledger.pipeline.opening import open_existing
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Artifact, Relation
from quantledger.schemas.metrics import OverlapMetrics
from quantledger.schemas.record import Entry, Input, Record

ASPECTS = DIVERGENCE, SPEED, REPETITION = "divergence", "speed", "repetition"


@dataclass(frozen=True)
class Measurement:
    aspect: str
    figures: dict[str, float]
    against: str | None
    overlaps: list[str]
    """The model's calibration texts that its scored windows share n-grams with."""
    possible_overlaps: list[str]
    """Other such texts, where nothing says whether the model was calibrated on them."""
    entry: Entry
    taken_on: str | None
    """The path of the equivalent file that it was taken on, if not on this one."""


@dataclass(frozen=True)
class Biography:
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


def look_up(model: Path, receipt: Path | None, workspace: Path | None) -> Biography | None:
    """None if there is no ledger to ask. A receipt must be about the file."""
    with open_existing(workspace) if workspace else Workspace.open(None, Path.cwd()) as opened:
        if not (receipt or opened.exists):
            return None
        file = describe({"": Location(model, model.name)}, opened.cache)[""]
        if receipt is None:
            return _Reader(opened.ledger, None).biography(file, "the ledger")
    from quantledger.pipeline.verify import sound_receipt

    predicate = sound_receipt(receipt).predicate
    entries = [Entry(record=r, origin=predicate.origins.get(r.hash)) for r in predicate.records]
    found = _Reader(_Listed(entries), Audit.of_receipt(predicate)).biography(file, str(receipt))
    if not found.lineage:
        raise Refused(f"No record in {receipt} mentions {model}, sha256:{file.sha256}.")
    return found


@dataclass(frozen=True)
class _Listed:
    oldest_first: list[Entry]

    def mentioning(self, sha256: str, *, produced: bool) -> Iterator[Entry]:
        entries = reversed(self.oldest_first)
        return (entry for entry in entries if (sha256, produced) in mentioned(entry.record))


@dataclass(frozen=True)
class _Reader:
    records: Records
    audit: Audit | None
    """A receipt's. A ledger does not hold what plans declare about models made elsewhere."""

    def biography(self, file: Artifact, source: str) -> Biography:
        lineage = list(descent(file, self.records))
        if not (lineage[0].made_by or any(self.records.mentioning(file.sha256, produced=False))):
            return Biography(source, [], [])
        audit = self.audit
        unknown = audit is not None and any(map(audit.lineage.unknown, self._names(file)))
        return Biography(source, lineage, list(self._measured(file)), unknown)

    def _names(self, file: Artifact) -> list[str]:
        artifacts = self.audit.artifacts if self.audit else {}
        return [name for name, each in artifacts.items() if each.sha256 == file.sha256]

    def _calibration(self, file: Artifact) -> tuple[set[str], bool]:
        """The digests of all that is known to have gone into it, and whether that is all."""
        recorded = {line.artifact.sha256 for line in descent(file, self.records)}
        if self.audit is None or not (names := self._names(file)):
            return recorded, False
        lineage, artifacts = self.audit.lineage, self.audit.artifacts
        texts = {text for name in names for text in lineage.calibration(name)}
        declared = {artifacts[text].sha256 for text in texts if text in artifacts}
        references = {lineage.reference_chain(step)[1] for step, _ in self.audit.measurements}
        accounted_for = all(
            not lineage.unknown(name) and any(not lineage.undeclared(name, r) for r in references)
            for name in names
        )
        return recorded | declared, accounted_for

    def _measured(self, file: Artifact) -> Iterator[Measurement]:
        """The newest record of each piece of work on these bytes, or on an equivalent file."""
        twins, keys = [file], set()
        for twin in twins:
            calibration, complete = self._calibration(twin)
            for entry in self.records.mentioning(twin.sha256, produced=False):
                record = entry.record
                role = _role_as_subject(record, twin.sha256)
                if role is None or record.outcome != "succeeded" or record.key in keys:
                    continue
                keys.add(record.key)
                if record.kind == kinds.EQUIVALENT:
                    other = record.inputs.get("measured")
                    if other and all(other.sha256 != known.sha256 for known in twins):
                        twins.append(other)
                    continue
                texts = list(self._overlapped(record))
                own = {text.path for text in texts if text.sha256 in calibration}
                yield Measurement(
                    *_figures(record, role),
                    against=self._reference(record),
                    overlaps=sorted(own),
                    possible_overlaps=[] if complete else sorted({t.path for t in texts} - own),
                    entry=entry,
                    taken_on=None if twin is file else twin.path,
                )

    def _reference(self, record: Record) -> str | None:
        """The model that it was measured against, through any stored logits."""
        read = _reference_input(record)
        maker = read and next(makers(read.sha256, self.records), None)
        model = (maker and _reference_input(maker.record)) or read
        return model.path if model else None

    def _overlapped(self, record: Record) -> Iterator[Input]:
        for windows in (r for r in record.inputs.values() if r.relation == Relation.WINDOWS):
            for entry in self.records.mentioning(windows.sha256, produced=False):
                check = entry.record
                if check.kind == kinds.OVERLAP and check.outcome == "succeeded":
                    found = OverlapMetrics.model_validate(check.metrics)
                    if any(window.scored for window in found.overlapping):
                        yield check.inputs["calibration"]


def _role_as_subject(record: Record, sha256: str) -> str | None:
    about = (Relation.CANDIDATE, Relation.SUBJECT)
    reads = record.inputs.items()
    return next((role for role, r in reads if r.sha256 == sha256 and r.relation in about), None)


def _reference_input(record: Record) -> Input | None:
    return next((r for r in record.inputs.values() if r.relation == Relation.REFERENCE), None)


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
