"""Guards what stands at an output's path, and brings superseded results back to it."""

from collections.abc import Mapping
from pathlib import Path

from quantledger.errors import BadInput
from quantledger.formats import files
from quantledger.ledger.hashing import hash_files
from quantledger.pipeline.journal import shelve
from quantledger.pipeline.locations import LITTER, Location, files_below, placed
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.record import Record


def replaceable(location: Location, workspace: Workspace) -> dict[Path, dict[str, str] | None]:
    """For each of its paths, the digests of what stands there. All must be recorded outputs."""
    standing: dict[Path, dict[str, str] | None] = {}
    for part in location.parts():
        if not files.exists(part):
            standing[part] = None
            continue
        found = files_below(part, LITTER) if part.is_dir() else {".": part}
        if part.is_symlink() and not (found and part.exists()):
            raise BadInput(
                f"{part} is a link, which an output would replace. Name its target instead."
            )
        digests = hash_files(found.values(), workspace.cache)
        for path, sha256 in digests.items():
            if not workspace.ledger.produced(sha256):
                raise BadInput(
                    f"{path} holds bytes that no recorded stage wrote, so it will not be"
                    " overwritten. Move it away or delete it, or choose another output path."
                )
        linked = {
            name
            for name, path in found.items()
            if path.resolve() != part.parent.resolve() / part.name / name
        }
        standing[part] = {name: digests[path] for name, path in found.items() if name not in linked}
    return standing


def restore(
    record: Record, locations: Mapping[str, Location], workspace: Workspace, root: Path
) -> bool:
    """Put the record's outputs, by role, in place, if every one of their files is still at hand.

    It needs no journal: it appends no record, and only renames recorded bytes to and from the
    shelf. If it is cut off, the step is stale, and the next run finds each file again by digest.
    """
    wanted: dict[Path, str] = {}
    sources: dict[str, Path] = {}
    for role, location in locations.items():
        output = record.outputs.get(role)
        names = [part.name for part in location.parts()]
        if output is None or (
            output.layout != "folder" and names != [f.name for f in output.files(names[0])]
        ):
            return False
        wanted |= placed(output, location.path)
        # Where they were first written, if the stage has been renamed or pointed elsewhere.
        first = [path for path in placed(output, root / output.path) if path.is_file()]
        sources |= {sha256: path for path, sha256 in hash_files(first, workspace.cache).items()}
    shelf = {sha256: workspace.superseded / sha256 for sha256 in wanted.values()}
    if not wanted or not all(sha256 in sources or kept.exists() for sha256, kept in shelf.items()):
        return False

    for location in locations.values():
        for part, digests in replaceable(location, workspace).items():
            for name, sha256 in (digests or {}).items():
                shelve(workspace, part / name, sha256)
            files.remove(part)
    for path, sha256 in wanted.items():
        if shelf[sha256].exists():
            files.move(shelf[sha256], path)
        elif sha256 in sources and sources[sha256].exists():
            files.copy(sources[sha256], path)
        sources[sha256] = path
    restored = hash_files([path for path in wanted if path.exists()], workspace.cache)
    for path, sha256 in restored.items():
        if sha256 != wanted[path]:  # it was damaged on the shelf
            files.move(path, workspace.salvaged / sha256 / path.name)
    return restored == wanted
