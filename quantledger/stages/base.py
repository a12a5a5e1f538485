"""What a stage kind is: a config model, and a function from input paths to an output and metrics.

A stage knows nothing of the ledger. Its module is imported by `status`, so it imports numpy,
numba, gguf and the engine inside `run`, never at the top.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

from quantledger.schemas.artifact import Artifact, Relation
from quantledger.schemas.base import JsonObject, Model
from quantledger.schemas.program import Program
from quantledger.schemas.protocol import Link, Step
from quantledger.schemas.resources import Limits

Progress = Callable[[float, float], None]
"""Called with (done, total), in any unit that is proportional to time."""


def _unheard(*news: object) -> None:
    pass


@dataclass(frozen=True)
class Job:
    """What one run of a stage is given. `paths` and `artifacts` go by the names in its config."""

    paths: Mapping[str, Path]
    artifacts: Mapping[str, Artifact]
    output: Path
    """Where to write. Side files go beside it, as this name plus their suffix."""
    scratch: Path
    threads: int
    progress: Progress = _unheard
    limits: Limits = field(default_factory=Limits)
    checkpoint: Path | None = None
    """A folder, perhaps not made yet, that the next attempt at this key finds as it was left."""
    hashed: Callable[[Path, str], None] = _unheard
    """Takes the sha256 of a finished output that was read back whole, to spare a second reading."""


class Ancestry(Protocol):
    producer: dict[str, Step]
    """The step that makes each artifact, for the stages that come before."""

    def calibration(self, name: str) -> list[str]:
        """The names of all known calibration data in the lineage of an artifact."""

    def calibration_is_known(self, name: str, reference: str | None) -> bool:
        """Whether that is all of it. The reference's own line need not say."""


class Stage(Model):
    """A field annotated with a `Relation` names an artifact, or a list of them, to read.

    Such fields enter the key as digests. Every other field enters it by value.
    """

    kind: ClassVar[str]
    version: ClassVar[int]
    """Raised whenever the same inputs and config would give another result."""
    suffix: ClassVar[str | None] = None
    """Of the file that it writes; None if it yields metrics alone."""
    private: ClassVar[bool] = False
    """The output holds text or token ids, or serves only other steps: it stays in the workspace."""
    uses_engine: ClassVar[bool] = False
    timed: ClassVar[bool] = False
    """It measures speed: the hardware enters its key, and no other stage runs beside it."""

    def steps(self, name: str, ancestry: Ancestry) -> "dict[str, Stage]":
        """The recorded steps that this stage stands for, in order.

        The last is called `name`, and the others `name/...`. Their outputs stay in the workspace,
        where any stage with the same key reuses them.
        """
        return {name: self}

    def check(self, paths: Mapping[str, Path]) -> None:
        """Refuse bad input quickly, before any step runs. `paths` lacks what is yet to be made."""

    def run(self, job: Job) -> Model | JsonObject:
        """Do the work, in a watched child process, and return the metrics."""
        raise NotImplementedError(f"{self.kind} runs only as its steps")

    def sides_from(self) -> str | None:
        """The input whose side files it copies to its output."""
        return None

    def programs(self) -> list[Program]:
        """The outside programs that it runs, in the plan's folder."""
        return []

    def libraries(self) -> dict[str, list[Path]]:
        """Installed files that its result depends on, by what to call them. They enter the key."""
        return {}

    def links(self) -> dict[str, Link]:
        """What it reads, by role."""
        links = {}
        for key, relation in self.relations().items():
            value = getattr(self, key)
            if isinstance(value, str):
                links[key] = Link(source=value, relation=relation)
            elif value:
                for index, name in value.items() if isinstance(value, dict) else enumerate(value):
                    links[f"{key}[{index}]"] = Link(source=name, relation=relation)
        return links

    @classmethod
    def relations(cls) -> dict[str, Relation]:
        """The fields that name artifacts."""
        return {
            name: note
            for name, info in cls.model_fields.items()
            for note in info.metadata
            if isinstance(note, Relation)
        }
