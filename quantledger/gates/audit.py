"""All that a gate may look at. The same value is built from a workspace and from a receipt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from pydantic import BaseModel, JsonValue, ValidationError

from quantledger.gates.freshness import own_causes, upstream_cause
from quantledger.gates.lineage import Lineage
from quantledger.schemas.artifact import Artifact, Relation
from quantledger.schemas.gates import Cause, Label
from quantledger.schemas.protocol import Protocol, Step
from quantledger.schemas.receipt import AuditPredicate
from quantledger.schemas.record import Entry, Record

Metrics = TypeVar("Metrics", bound=BaseModel)


class NoEvidence(Exception):
    """Raised inside a gate when what it needs is missing or stale. The gate then fails."""


@dataclass
class Finding:
    """A gate passes when it finds no fault and has seen at least one thing that is right."""

    faults: list[str] = field(default_factory=list)
    seen: list[str] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)

    def expect(self, holds: bool, statement: str) -> None:
        (self.seen if holds else self.faults).append(statement)


@dataclass(frozen=True)
class Audit:
    protocol: Protocol
    artifacts: Mapping[str, Artifact]
    """Today's files by name, less those that are missing."""
    entries: Mapping[str, Entry]
    """For each step, its fresh record or else the nearest one."""
    scorings: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of_receipt(cls, predicate: AuditPredicate) -> "Audit":
        records = {record.hash: record for record in predicate.records}
        entries = {
            name: Entry(record=records[digest], origin=predicate.origins.get(digest))
            for name, digest in predicate.evidence.items()
            if digest in records
        }
        return cls(predicate.protocol, predicate.artifacts, entries, predicate.scorings)

    @cached_property
    def steps(self) -> dict[str, Step]:
        return {step.name: step for step in self.protocol.steps}

    @cached_property
    def lineage(self) -> Lineage:
        return Lineage(self.protocol.steps, self.protocol.declared)

    @cached_property
    def measurements(self) -> list[tuple[Step, str]]:
        """Each step that yields figures about a model, with that model's name."""
        steps = self.protocol.steps
        return [(step, name) for step in steps for name in step.sources(Relation.CANDIDATE)]

    @cached_property
    def released(self) -> dict[str, Artifact]:
        """The release files, less those that are missing."""
        release = self.protocol.release
        return {name: self.artifacts[name] for name in release if name in self.artifacts}

    @cached_property
    def causes(self) -> dict[str, list[Cause]]:
        """Why each step is stale."""
        causes: dict[str, list[Cause]] = {}
        for step in self.protocol.steps:
            entry = self.entries.get(step.name)
            own = own_causes(step, entry.record if entry else None, self.artifacts)
            causes[step.name] = own + stale_upstream(step, self.lineage, causes)
        return causes

    def steps_of(self, kind: str) -> list[Step]:
        return [step for step in self.protocol.steps if step.kind == kind]

    def fresh_steps_of(self, kind: str) -> list[Step]:
        return [step for step in self.steps_of(kind) if not self.causes[step.name]]

    def fresh_record(self, name: str) -> Record:
        if self.causes.get(name, True):
            raise NoEvidence(f'"{name}" has no fresh record.')
        return self.entries[name].record

    def fresh_metrics(self, name: str, model: type[Metrics]) -> Metrics:
        return typed(model, self.fresh_record(name).metrics, name)

    def digest(self, name: str) -> str:
        if name not in self.artifacts:
            raise NoEvidence(f'"{name}" is missing.')
        return self.artifacts[name].sha256


def stale_upstream(step: Step, lineage: Lineage, causes: Mapping[str, list[Cause]]) -> list[Cause]:
    makers = dict.fromkeys(maker.name for maker in lineage.makers(step))
    return [upstream_cause(step, name) for name in makers if causes.get(name, True)]


def typed(model: type[Metrics], metrics: JsonValue, stage: str) -> Metrics:
    try:
        return model.model_validate(metrics)
    except ValidationError:
        raise NoEvidence(f'"{stage}" did not record the figures that this gate needs.') from None
