"""A plan as the gates and a receipt see it: resolved into steps, with nothing local in it."""

from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import ByName, JsonObject, Many, Model
from quantledger.schemas.gates import Gate
from quantledger.schemas.lock import Arm, Lock

UNKNOWN = "unknown"
SELECTION_ROLE = "selection"
"""Starts the role in which a measurement of a selected model reads the choice."""


class Link(Model):
    source: str
    """The name of a plan input or of a step's output."""
    relation: Relation


class Step(Model):
    name: str
    kind: str
    version: int
    config: JsonObject
    chosen: JsonObject
    names: JsonObject
    """The config keys that name artifacts, as written."""
    inputs: ByName[Link]
    outputs: dict[str, str]
    """From role to artifact name."""
    private: bool
    """Its outputs stay in the workspace, and are rebuilt when needed."""

    @property
    def stage(self) -> str:
        """The plan's stage that it is, or is a part of."""
        return self.name.partition("/")[0]

    def sources(self, relation: Relation) -> list[str]:
        return [link.source for link in self.inputs.values() if link.relation == relation]

    def examined(self) -> list[str]:
        """What its figures are about."""
        return self.sources(Relation.CANDIDATE) + self.sources(Relation.SUBJECT)


class Provenance(Model):
    """What the plan says of a file that quantledger did not see being made."""

    derived_from: list[str] = []
    calibration: list[str] | None = None
    """Names of artifacts, and UNKNOWN for any other data. None if the plan does not say."""


class Protocol(Model):
    steps: Many[Step]
    """Each comes after all that it reads."""
    declared: dict[str, Provenance]
    gates: ByName[Gate]
    release: list[str]
    settings: JsonObject = {}
    """What a lock file would pin, by dotted key."""
    lock: Lock | None = None
    arm: Arm | None = None
