"""Frees what can be made again or is no longer wanted. Only inside the workspace; records stay."""

from dataclasses import dataclass
from pathlib import Path

from quantledger.errors import BadInput
from quantledger.formats import files
from quantledger.pipeline.journal import recover
from quantledger.pipeline.workspace import Workspace


@dataclass(frozen=True)
class Garbage:
    path: Path
    size: int
    what: str


def find_garbage(workspace: Workspace) -> list[Garbage]:
    recover(workspace)
    found = []
    for path in workspace.own_entries(workspace.superseded):
        maker = next(workspace.ledger.mentioning(path.name, produced=True), None)
        of = f' of "{maker.record.stage}"' if maker else ""
        found.append(Garbage(path, _size(path), f"superseded output{of}"))
    for path in workspace.own_entries(workspace.results):
        names = ", ".join(result.stem for result in path.glob("*"))
        found.append(Garbage(path, _size(path), f"cached {names or 'result'}"))
    for path in workspace.own_entries(workspace.checkpoints):
        found.append(Garbage(path, _size(path), "progress of an unfinished stage"))
    for path in workspace.own_entries(workspace.salvaged):
        found.append(Garbage(path, _size(path), "left at an output's path by a killed run"))
    return found


def collect(garbage: list[Garbage], workspace: Workspace) -> None:
    if workspace.own_entries(workspace.attempts):
        raise BadInput(
            "A stage is running in this workspace, and may need these. Nothing was removed."
        )
    for each in garbage:
        files.remove(each.path)


def _size(path: Path) -> int:
    inside = [] if path.is_symlink() else path.rglob("*")
    return sum(file.lstat().st_size for file in [path, *inside] if not file.is_dir())
