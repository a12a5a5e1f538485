"""A file's story, found in the ledger by its digest, whatever it is called now."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from quantledger.errors import BadInput, Refused
from quantledger.ledger.store import Ledger
from quantledger.pipeline.locations import Location, describe
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.artifact import Artifact, Relation
from quantledger.schemas.record import Entry, Input
from quantledger.stages.command import Command

_MAKERS_CONSIDERED = 64
_READERS_SHOWN = 20


@dataclass(frozen=True)
class Descent:
    """One line of a lineage tree, in the order in which it is drawn."""

    depth: int
    role: str | None
    artifact: Artifact
    made_by: Entry | None
    shown_above: bool


def makers(sha256: str, ledger: Ledger) -> Iterator[Entry]:
    """The records that wrote these bytes, less those that only copied them."""
    for entry in islice(ledger.mentioning(sha256, produced=True), _MAKERS_CONSIDERED):
        if all(read.sha256 != sha256 for read in entry.record.inputs.values()):
            yield entry


def story(path: Path, workspace: Workspace) -> tuple[list[Descent], list[Entry]]:
    """How a file was made, and the newest records that read it."""
    found = describe(
        {
            "": Location(path, path.name or "."),
        },
        workspace.cache,
    ).get("")
    if found is None:
        raise BadInput(f"{path} does not exist.")
    lines = list(_descent(found, workspace.ledger))
    readers = list(
        islice(workspace.ledger.mentioning(found.sha256, produced=False), _READERS_SHOWN)
    )
    if lines[0].made_by is None and not readers:
        raise Refused(f"No record mentions the bytes of {path}, sha256:{found.sha256}.")
    return lines, readers


def _descent(artifact: Artifact, ledger: Ledger) -> Iterator[Descent]:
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


@dataclass(frozen=True)
class Upbringing:
    """What the ledger knows of a model's lineage."""

    ancestors: set[str]
    calibration: list[Path]
    all_known: bool


def upbringing(model: str, reference: str, workspace: Workspace) -> Upbringing:
    """Both are digests. Calibration data that is no longer on this disk counts as unknown."""
    line, texts, gaps = _walk(model, workspace.ledger)
    found = [_find(text, workspace) for text in texts.values()]
    gaps -= _walk(reference, workspace.ledger)[0]
    return Upbringing(line, [path for path in found if path], all(found) and not gaps)


def _walk(start: str, ledger: Ledger) -> tuple[set[str], dict[str, Input], set[str]]:
    """Its line, the calibration data in it, and the members whose making is not on record."""
    line, gaps = {start}, set()
    texts: dict[str, Input] = {}
    pending = [(start, True)]
    for sha256, is_model in pending:
        records = [entry.record for entry in makers(sha256, ledger)]
        if is_model and not records:
            gaps.add(sha256)
        for record in records:
            reads = list(record.inputs.values())
            calibrated = {
                read.sha256: read for read in reads if read.relation == Relation.CALIBRATION
            }
            texts |= calibrated
            if record.kind == Command.kind and not calibrated:
                gaps.add(sha256)
            for read in reads:
                if read.relation == Relation.WEIGHTS and read.sha256 not in line:
                    line.add(read.sha256)
                    pending.append(
                        (read.sha256, record.kind != Command.kind or read.path.endswith(".gguf"))
                    )
    return line, texts, gaps


def _find(artifact: Artifact, workspace: Workspace) -> Path | None:
    first = artifact.files("_")[:1]
    depth = first[0].name.count("/") if first else 0
    seen = [path for file in first for path in workspace.cache.last_seen(file.sha256)]
    places = [[path, *path.parents][depth] for path in seen if len(path.parents) > depth]
    for place in [workspace.path.parent / artifact.path, *places]:
        found = describe({"": Location(place, "_")}, workspace.cache)
        if found and found[""].sha256 == artifact.sha256:
            return place
    return None
