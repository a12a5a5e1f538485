"""A file's story, found in the ledger by its digest, whatever it is called now."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Protocol

from quantledger.errors import BadInput, Refused
from quantledger.pipeline.locations import Location, describe_one
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.artifact import Artifact
from quantledger.schemas.record import Entry

_MAKERS_CONSIDERED = 64
_READERS_SHOWN = 20


class Records(Protocol):
    """A ledger, or the records of a receipt."""

    def mentioning(self, sha256: str, *, produced: bool) -> Iterator[Entry]: ...


@dataclass(frozen=True)
class Descent:
    """One line of a lineage tree, in the order in which it is drawn."""

    depth: int
    role: str | None
    artifact: Artifact
    made_by: Entry | None
    shown_above: bool


def makers(sha256: str, ledger: Records) -> Iterator[Entry]:
    """The records that wrote these bytes, less those that only copied them."""
    for entry in islice(ledger.mentioning(sha256, produced=True), _MAKERS_CONSIDERED):
        if all(read.sha256 != sha256 for read in entry.record.inputs.values()):
            yield entry


def story(path: Path, workspace: Workspace) -> tuple[list[Descent], list[Entry]]:
    """How a file was made, and the newest records that read it."""
    found = describe_one(Location(path, path.name or "."), workspace.cache)
    if found is None:
        raise BadInput(f"{path} does not exist.")
    lines = list(descent(found, workspace.ledger))
    readers = list(
        islice(workspace.ledger.mentioning(found.sha256, produced=False), _READERS_SHOWN)
    )
    if lines[0].made_by is None and not readers:
        raise Refused(f"No record mentions the bytes of {path}, sha256:{found.sha256}.")
    return lines, readers


def descent(artifact: Artifact, ledger: Records) -> Iterator[Descent]:
    pending: list[tuple[int, str | None, Artifact]] = [(0, None, artifact)]
    seen = set()
    while pending:
        depth, role, current = pending.pop()
        maker = next(makers(current.sha256, ledger), None)
        if maker is None and depth == 0:
            maker = next(ledger.mentioning(current.sha256, produced=True), None)
        yield Descent(depth, role, current, maker, maker is not None and current.sha256 in seen)
        if maker and current.sha256 not in seen:
            reads = {read.name: (role, read) for role, read in maker.record.inputs.items()}
            pending += [(depth + 1, role, read) for role, read in reversed(reads.values())]
        seen.add(current.sha256)
