"""Opens the workspace that goes with a plan, or with the current folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from quantledger.errors import BadInput
from quantledger.pipeline.journal import recover
from quantledger.pipeline.workspace import Workspace

if TYPE_CHECKING:
    from quantledger.pipeline.plan import Plan


@contextmanager
def open_plan(
    path: Path, workspace: Path | None, *, create: bool = False
) -> "Iterator[tuple[Plan, Workspace]]":
    from quantledger.pipeline.loading import load_plan

    plan = load_plan(path)
    with Workspace.open(workspace, plan.root, create=create) as opened:
        yield plan, opened


def open_existing(workspace: Path | None) -> Workspace:
    """One that has a ledger, with any killed run undone."""
    opened = Workspace.open(workspace, Path.cwd())
    if not opened.exists:
        raise BadInput(f"There is no ledger in {opened.path}. Give its folder with --workspace.")
    recover(opened)
    return opened
