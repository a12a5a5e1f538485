"""Where an artifact lies on this machine, which files it consists of, and their digests."""

import errno
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import shard_names
from quantledger.ledger.hashing import hash_files
from quantledger.ledger.keys import digest_of_members
from quantledger.schemas.artifact import Artifact, Layout, Member
from quantledger.schemas.plan import FileTable

if TYPE_CHECKING:
    from quantledger.ledger.cache import Cache

LITTER = frozenset({".DS_Store", "__pycache__"})
"""Made by merely looking at a folder or running a script in it."""
BOOKKEEPING = frozenset({".git", ".cache", ".quantledger"})
MAX_MEMBERS = 200_000
OUTSIDE = "_outside"


@dataclass(frozen=True)
class Location:
    path: Path
    shown: str
    """The path for records: from the project folder, or its name under OUTSIDE."""
    side: tuple[str, ...] = ()
    shards: bool = True
    only: tuple[str, ...] = ("*",)
    """For a folder: the patterns of the files that count."""
    skip: frozenset[str] = LITTER | BOOKKEEPING

    @classmethod
    def of(cls, table: FileTable, root: Path) -> "Location":
        path = root / os.path.expanduser(table.path)  # noqa: PTH111, which raises on `~nobody`
        plain = Path(os.path.normpath(path))
        shown = (
            plain.relative_to(root).as_posix()
            if plain.is_relative_to(root)
            else f"{OUTSIDE}/{plain.name}"
        )
        return cls(path, shown or ".", tuple(table.side), table.shards)

    def parts(self) -> list[Path]:
        """The file or folder itself, then its other shards and its side files."""
        names = companions(self.path.name, self.side, self.shards)
        return [self.path, *(self.path.parent / name for name in names)]

    def listing(self) -> tuple[Layout, dict[str, Path]]:
        """Its files by name. Raises FileNotFoundError if one is missing."""
        if self.path.is_dir():
            found = files_below(self.path, self.skip)
            return "folder", {
                name: path
                for name, path in found.items()
                if any(fnmatch(name, pattern) for pattern in self.only)
            }
        parts = self.parts()
        for part in parts:
            if not part.exists():
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(part))
        return "group" if parts[1:] else "file", {part.name: part for part in parts}


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def place(path: Path) -> Path:
    """Where the name itself lies, even if it is a link."""
    return Path(os.path.normpath(real(path.parent) / path.name))


def owner(path: Path, owners: Mapping[Path, str]) -> str | None:
    """The artifact that is this real path, or is a folder that holds it."""
    return next((owners[place] for place in (path, *path.parents) if place in owners), None)


def companions(name: str, side: Collection[str], shards: bool) -> list[str]:
    others = shard_names(name)[1:] if shards else []
    return others + [name + suffix for suffix in side]


def files_below(folder: Path, skip: Collection[str]) -> dict[str, Path]:
    found = {}
    pending: list[tuple[Path, tuple[Path, ...]]] = [(folder, ())]
    while pending:
        current, above = pending.pop()
        real = current.resolve()
        if real in above:
            raise BadInput(f"{current} is a link to a folder that holds it.")
        for path in current.iterdir():
            if path.name in skip:
                continue
            if re.search("[\ud800-\udfff]", path.name):
                raise BadInput(f"The name of {path} is not UTF-8, so it cannot be recorded.")
            if path.is_dir():
                pending.append((path, (*above, real)))
            else:
                found[path.relative_to(folder).as_posix()] = path
        if len(found) + len(pending) > MAX_MEMBERS:
            raise BadInput(f"{folder} holds more than the limit of {MAX_MEMBERS:,} files.")
    return dict(sorted(found.items()))


def describe(locations: Mapping[str, Location], cache: "Cache | None") -> dict[str, Artifact]:
    """Hash them all at once. Those with a missing file are left out."""
    listings = {}
    for name, location in locations.items():
        with suppress(FileNotFoundError):
            listings[name] = location.listing()
    digests = hash_files({path for _, found in listings.values() for path in found.values()}, cache)
    artifacts = {}
    for name, (layout, found) in listings.items():
        members = [
            Member(name=member, sha256=digests[path], size=path.stat().st_size)
            for member, path in found.items()
        ]
        artifacts[name] = Artifact(
            path=locations[name].shown,
            sha256=members[0].sha256 if layout == "file" else digest_of_members(members),
            size=sum(member.size for member in members),
            layout=layout,
            members=[] if layout == "file" else members,
        )
    return artifacts


def describe_one(location: Location, cache: "Cache | None") -> Artifact | None:
    return describe({"": location}, cache).get("")


def placed(artifact: Artifact, at: Path) -> dict[Path, str]:
    """The digest that each file would have if the artifact lay `at` this path."""
    return {at.parent / file.name: file.sha256 for file in artifact.files(at.name)}
