"""Compares the files that a receipt names with those in a folder, or on the hub."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from quantledger.errors import BadInput
from quantledger.ledger.hashing import hash_files
from quantledger.pipeline import hub
from quantledger.pipeline.locations import BOOKKEEPING, LITTER, files_below
from quantledger.schemas.gates import Check
from quantledger.schemas.listing import listed

_listed = partial(listed, most=20)


@dataclass(frozen=True)
class Wanted:
    path: str
    sha256: str
    size: int | None
    released: bool
    part_of: str | None
    """The folder or the group that it belongs to. Its name is then as binding as its bytes."""

    @property
    def places(self) -> list[str]:
        """A release file is often downloaded by itself, without the folders above it."""
        return [self.path, PurePosixPath(self.path).name] if self.released else [self.path]


def check_files(wanted: list[Wanted], where: str) -> Check:
    if where.startswith(hub.SCHEME):
        digests = _hub_digests(hub.Address.parse(where))
        method = f"by the sha256 values that the hub states for {where}; nothing was downloaded"
        no_digest = "the hub states no sha256 for"
    else:
        digests, method = folder_digests(wanted, Path(where)), "hashed again from their bytes"
        no_digest = f"a link leads out of {where} at"

    by_digest = {sha256: path for path, sha256 in digests.items()}
    faults, matched, renamed, absent, unread = [], [], [], [], []
    for file in wanted:
        place = next((place for place in file.places if place in digests), None)
        found = digests[place] if place else None
        if found == file.sha256:
            matched.append(file.path)
        elif found is not None:
            faults.append(f"{place} is sha256:{found}, and should be sha256:{file.sha256}.")
        elif place is None and file.released and not file.part_of and file.sha256 in by_digest:
            matched.append(file.path)
            renamed.append(f"{file.path} was found as {by_digest[file.sha256]}.")
        elif file.released:
            why = f"{no_digest} {place}" if place else f"it is not in {where}"
            faults.append(f"The release file {file.path} could not be checked: {why}.")
        elif place:
            unread.append(file.path)
        else:
            absent.append(file.path)
    faults += _additions(wanted, where, digests)
    if not matched and not faults:
        faults.append(f"None of its files could be checked in {where}.")
    details = [*faults, f"Matching, {method}: {_listed(matched) or 'none'}.", *renamed]
    if absent:
        details.append(f"Not there, so not checked: {_listed(absent)}.")
    if unread:
        details.append(f"Not checked, because {no_digest} {_listed(unread)}.")
    return Check(name="files", outcome="failed" if faults else "passed", details=details)


def _additions(wanted: list[Wanted], where: str, found: Collection[str]) -> Iterator[str]:
    """A released folder may hold nothing else, since a loader could run or read it."""
    paths = {file.path for file in wanted}
    for folder in sorted({file.part_of for file in wanted if file.released and file.part_of}):
        present = found if where.startswith(hub.SCHEME) else _names_below(Path(where), folder)
        added = [name for name in present if name.startswith(f"{folder}/") and name not in paths]
        if added:
            yield f"The folder {folder} holds files that are no part of it: {_listed(added)}."


def _hub_digests(address: hub.Address) -> dict[str, str | None]:
    below = f"{address.path}/" if address.path else ""
    on_hub = hub.hub_digests(address).items()
    return {path.removeprefix(below): sha256 for path, sha256 in on_hub if path.startswith(below)}


def folder_digests(wanted: list[Wanted], folder: Path) -> dict[str, str | None]:
    """Without the cache. A link that leaves the folder is not followed, and has no digest."""
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder.")
    folder = folder.resolve()
    # The hub's cache keeps a snapshot's bytes beside it, behind links.
    boundary = folder.parents[2] if folder.match("models--*/snapshots/*") else folder
    names = set()
    for file in wanted:
        present = [place for place in file.places if os.path.isfile(folder / place)]  # noqa: PTH113
        if file.released and not present:
            present = [
                path.name
                for path in folder.iterdir()
                if path.is_file() and path.stat().st_size == file.size
            ]
            names.update(present)
        names.update(present[:1])
    inside = [name for name in names if (folder / name).resolve().is_relative_to(boundary)]
    digests = hash_files(folder / name for name in inside)
    return {name: digests.get(folder / name) for name in sorted(names)}


def _names_below(root: Path, folder: str) -> list[str]:
    if not (root / folder).is_dir() or not (root / folder).resolve().is_relative_to(root.resolve()):
        return []
    return [f"{folder}/{name}" for name in files_below(root / folder, LITTER | BOOKKEEPING)]
