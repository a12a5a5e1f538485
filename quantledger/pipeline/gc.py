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


def find_garbage(workspace: Workspace, *, salvaged: bool) -> list[Garbage]:
    """What was `salvaged` is on no record, and may be the only copy of something of the user's."""
    recover(workspace)
    found = []
    for path in workspace.own_entries(workspace.superseded):
        maker = next(workspace.ledger.mentioning(path.name, produced=True), None)
        what = f'output of "{maker.record.stage}"' if maker else "receipt or report"
        found.append(Garbage(path, _size(path), f"superseded {what}"))
    for path in workspace.own_entries(workspace.results):
        names = ", ".join(result.stem for result in path.glob("*"))
        found.append(Garbage(path, _size(path), f"cached {names or 'result'}"))
    for path in workspace.own_entries(workspace.checkpoints):
        found.append(Garbage(path, _size(path), "progress of an unfinished stage"))
    for path in workspace.own_entries(workspace.salvaged) if salvaged else ():
        names = ", ".join(kept.name for kept in path.glob("*/*"))
        found.append(Garbage(path, _size(path), f"salvaged {names}"))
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
