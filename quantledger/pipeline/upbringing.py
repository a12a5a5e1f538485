"""A model's ancestors and calibration data as the ledger has them, for commands with no plan."""

from dataclasses import dataclass
from pathlib import Path

from quantledger.ledger.store import Ledger
from quantledger.pipeline.history import makers
from quantledger.pipeline.locations import Location, describe_one
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Artifact, Relation
from quantledger.schemas.record import Input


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
            if record.kind == kinds.COMMAND and not calibrated:
                gaps.add(sha256)
            for read in reads:
                if read.relation == Relation.WEIGHTS and read.sha256 not in line:
                    line.add(read.sha256)
                    pending.append(
                        (read.sha256, record.kind != kinds.COMMAND or read.path.endswith(".gguf"))
                    )
    return line, texts, gaps


def _find(artifact: Artifact, workspace: Workspace) -> Path | None:
    first = artifact.files("_")[:1]
    depth = first[0].name.count("/") if first else 0
    seen = [path for file in first for path in workspace.cache.last_seen(file.sha256)]
    places = [[path, *path.parents][depth] for path in seen if len(path.parents) > depth]
    for place in [workspace.path.parent / artifact.path, *places]:
        found = describe_one(Location(place, "_"), workspace.cache)
        if found and found.sha256 == artifact.sha256:
            return place
    return None
