"""Reads a plan file, and holds a plan once it is resolved."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantledger.errors import BadInput
from quantledger.formats.toml import read_toml
from quantledger.pipeline.locations import Location
from quantledger.schemas.plan import FileTable
from quantledger.schemas.protocol import Protocol, Step
from quantledger.schemas.resources import Limits
from quantledger.stages.base import Stage


@dataclass(frozen=True)
class Plan:
    root: Path
    """The project folder. Paths start from it, and commands run in it."""
    protocol: Protocol
    written: Mapping[str, Stage]
    """The stages as the plan has them."""
    stages: Mapping[str, Stage]
    """What does each step's work. Unlike the protocol, its config is not redacted."""
    inputs: Mapping[str, Location]
    downloads: Mapping[str, FileTable]
    outputs: Mapping[str, Location]
    """Less those that stay in the workspace."""
    published: Mapping[str, str]
    limits: Limits
    out: Path
    path: Path | None = None
    """Its file, unless it comes from a command line or a receipt."""
    qualifications: Mapping[str, list[str]] = field(default_factory=dict)
    has_matrix: bool = False
    budget: float | None = None
    account: str | None = None
    """The plan whose budget its time counts against: an arm's is its original's."""
    original: "Plan | None" = None

    def requires(self, step: Step) -> list[str]:
        """The stages that must have passed before this step starts."""
        return self.qualifications.get(step.stage, [])


def read_plan_file(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise BadInput(f"There is no plan {path}. `quantledger init MODEL` writes one.")
    return read_toml(path)
