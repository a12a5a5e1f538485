"""Reads a plan file, and holds a plan once it is resolved."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from quantledger.errors import BadInput
from quantledger.pipeline.locations import Location
from quantledger.schemas.explain import explain
from quantledger.schemas.plan import FileTable
from quantledger.schemas.protocol import Protocol, Step
from quantledger.schemas.resources import Limits
from quantledger.stages.base import Stage

MAX_PLAN_BYTES = 4 * 2**20

Table = TypeVar("Table", bound=BaseModel)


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
        return self.qualifications.get(step.name.partition("/")[0], [])


def read_plan_file(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise BadInput(f"There is no plan {path}. `quantledger init MODEL` writes one.")
    if path.stat().st_size > MAX_PLAN_BYTES:
        raise BadInput(f"{path} is larger than the limit for a plan, {MAX_PLAN_BYTES >> 20} MiB.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text, which TOML requires.") from None
    except ValueError as error:
        raise BadInput(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply.") from None


def validated(model: type[Table], value: object, within: str = "") -> Table:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise BadInput(explain(error, model, within)) from None
