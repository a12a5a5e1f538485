"""One ledger entry."""

from typing import Literal

from quantledger.schemas.artifact import Artifact, Relation
from quantledger.schemas.base import ByName, JsonObject, Model, Sha256
from quantledger.schemas.environment import Environment
from quantledger.schemas.resources import Usage

Outcome = Literal["succeeded", "failed", "stopped", "invalid", "interrupted"]
"""`stopped` is by the watchdog. `invalid` means that an input changed while the stage ran."""

NO_PREVIOUS = "0" * 64


class Input(Artifact):
    name: str
    relation: Relation


class Attempt(Model):
    """What happened, before it has a place in a chain."""

    id: str
    plan: str | None = None
    """The plan whose time budget it counts against."""
    stage: str
    kind: str
    version: int
    config: JsonObject
    """With defaults filled in."""
    chosen: JsonObject
    """The config less its defaults. It is what the key covers, so a new option stales nothing."""
    inputs: ByName[Input]
    key: Sha256
    environment: Environment
    started: str
    seconds: float = 0
    """The whole attempt: waiting, hashing and publishing too."""
    outcome: Outcome
    error: str | None = None
    exit_status: int | None = None
    outputs: ByName[Artifact] = {}
    metrics: JsonObject = {}
    usage: Usage | None = None
    log_sha256: Sha256 | None = None


class Record(Attempt):
    number: int
    previous: Sha256
    hash: Sha256
    """Of the canonical JSON (RFC 8785) of every other field."""

    def as_stored(self) -> JsonObject:
        """Without the fields that were added to the format after it was written."""
        return self.model_dump(mode="json", exclude_unset=True)


class Entry(Model):
    record: Record
    origin: str | None = None
    """Set on a record that was imported from another ledger."""

    @property
    def label(self) -> str:
        """What `show` takes. Numbers are unique only within one ledger's own chain."""
        return self.record.hash[:12] if self.origin else str(self.record.number)


class Head(Model):
    number: int
    hash: Sha256
