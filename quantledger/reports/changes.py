"""What differs between two receipts, and which differences lie behind each figure."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from quantledger.gates.audit import Audit
from quantledger.gates.freshness import flatten
from quantledger.reports import exports, overview, results
from quantledger.reports.readings import Reading, readings
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.receipt import AuditPredicate

_OTHER_YARDSTICK = "other text or reference, so not comparable"


@dataclass(frozen=True)
class Change:
    topic: str
    subject: str
    """A file, a stage or a gate."""
    key: str
    before: Any
    after: Any

    @property
    def name(self) -> str:
        return f"{self.subject}.{self.key}" if self.key else self.subject


@dataclass(frozen=True)
class Moved:
    name: str
    before: Reading | None
    after: Reading | None
    behind: list[str]
    """The changes in and ahead of the stages that measured it."""
    labels: list[str]

    @property
    def relative(self) -> float | None:
        before, after = (side.value if side else None for side in (self.before, self.after))
        if not before or after is None or _OTHER_YARDSTICK in self.labels:
            return None
        return (after - before) / abs(before)

    @property
    def is_headline(self) -> bool:
        each = self.after or self.before
        return each is not None and each.headline


@dataclass(frozen=True)
class Changes:
    sides: dict[str, AuditPredicate]
    caveats: list[overview.Caveat]
    changes: list[Change]
    moved: list[Moved]
    unchanged: int


def compare(a: AuditPredicate, b: AuditPredicate) -> Changes:
    audits = first, second = Audit.of_receipt(a), Audit.of_receipt(b)
    both = [name for name in second.steps if name in first.steps]
    before, after = _facts(first, a, both), _facts(second, b, both)
    changes = [
        Change(*key, before.get(key), after.get(key))
        for key in after | before
        if before.get(key) != after.get(key)
    ]
    old, new = ({each.name: each for each in readings(audit)} for audit in audits)
    explained = cache(partial(_explained, audits=audits, changes=changes))
    moved = []
    for name, each in (new | old).items():
        was, now = old.get(name), new.get(name)
        if numbers_of(was) != numbers_of(now):
            subject = each.stage, each.model, each.baseline
            behind, comparable = explained(subject) if was and now else ([], True)
            labels = [label for side in (was, now) if side for label in side.labels]
            labels += [] if comparable else [_OTHER_YARDSTICK]
            moved.append(Moved(name, was, now, behind, list(dict.fromkeys(labels))))
    caveats = [
        overview.Caveat(f"{caveat.kind} in {side}", caveat.text)
        for side, audit, predicate in (("A", first, a), ("B", second, b))
        for caveat in overview.caveats(audit, predicate.verdicts)
    ]
    return Changes({"A": a, "B": b}, caveats, changes, moved, len(new | old) - len(moved))


def numbers_of(reading: Reading | None) -> dict[str, float | None] | None:
    return exports.numbers(reading) if reading else None


def _facts(
    audit: Audit, predicate: AuditPredicate, shared: list[str]
) -> dict[tuple[str, str, str], Any]:
    """A stage that only one side has is one change, and not one for each of its keys."""
    facts: dict[tuple[str, str, str], Any] = {}

    def add(topic: str, subject: str, values: Mapping[str, Any]) -> None:
        facts.update({(topic, subject, key): v for key, v in sorted(flatten(values).items())})

    for name, artifact in sorted(audit.artifacts.items()):
        step = audit.lineage.producer.get(name)
        if step is None or not step.private:
            add("output" if step else "input", name, {"": f"sha256:{artifact.sha256}"})
    for name, told in sorted(audit.protocol.declared.items()):
        add("config", name, told.model_dump(exclude_defaults=True))
    add("config", "release", {"": audit.protocol.release})
    for name, step in audit.steps.items():
        add("config", name, {"kind": step.kind})
        if name in shared:
            reads = {role: link.source for role, link in step.inputs.items()}
            add("config", name, step.config | {"reads": reads, "code version": step.version})
            if entry := audit.entries.get(name):
                add("environment", name, entry.record.environment.model_dump(mode="json"))
    for verdict in predicate.verdicts:
        gate = audit.protocol.gates.get(verdict.gate)
        add("gate", verdict.gate, (gate.model_dump() if gate else {}) | {"": verdict.outcome})
    return facts


def _explained(
    subject: tuple[str, str, str], audits: tuple[Audit, Audit], changes: list[Change]
) -> tuple[list[str], bool]:
    """The changes ahead of a stage's figures about some models, and whether they still compare."""
    stage, *names = subject
    models = {results.model_of(name) for name in names if name}
    sides = [(audit, _ahead(audit, stage, models)) for audit in audits]
    behind = [
        "environment" if change.topic == "environment" else change.name
        for change in changes
        if change.topic in ("input", "config", "environment")
        and any(change.subject in ahead for _, ahead in sides)
    ]
    yardsticks = {_yardstick(audit, stage, ahead) for audit, ahead in sides}
    return list(dict.fromkeys(behind)), len(yardsticks) == 1


def _ahead(audit: Audit, stage: str, models: set[str]) -> set[str]:
    """The stages and files that a figure depends on. Other candidates are not among them."""
    seen, steps = {stage}, [audit.steps[stage]]
    is_summary = steps[0].kind == kinds.KLD_SUMMARY
    for step in steps:
        for link in step.inputs.values():
            maker = audit.lineage.producer.get(link.source)
            if is_summary and maker and not models >= set(maker.sources(Relation.CANDIDATE)):
                continue
            if maker and maker.name not in seen:
                seen.add(maker.name)
                steps.append(maker)
            seen.add(link.source)
    return seen


def _yardstick(audit: Audit, stage: str, ahead: set[str]) -> frozenset[str]:
    """The digests of the windows and of the reference model."""
    is_summary = audit.steps[stage].kind == kinds.KLD_SUMMARY
    names = [
        name
        for step, _ in audit.measurements
        if step.name in ahead and (is_summary or step.name == stage)
        for name in [*step.sources(Relation.WINDOWS), audit.lineage.reference_chain(step)[1]]
    ]
    return frozenset(
        audit.artifacts[name].sha256 for name in names if name and name in audit.artifacts
    )
