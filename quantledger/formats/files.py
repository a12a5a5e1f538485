"""Whole files: reads up to a limit, and writes that leave the old file or the new, never a part."""

import errno
import io
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantledger.errors import BadInput

MAX_KEY_BYTES = 1 << 20


def exists(path: Path) -> bool:
    """True for a dangling link too: it is still the user's."""
    return os.path.lexists(path)


def read_whole(path: Path, limit: int, kind: str) -> bytes:
    size = path.stat().st_size if path.is_file() else limit  # a pipe does not know its size
    if size <= limit:
        with path.open("rb") as file:
            if len(data := file.read(size + 1)) <= limit:
                return data
    raise too_large(str(path), limit, kind)


def read_text(path: Path, limit: int, kind: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_whole(path, limit, kind)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text.") from None


def too_large(name: str, limit: int, kind: str) -> BadInput:
    return BadInput(f"{name} is larger than the limit for {kind}, {limit >> 20:,} MiB.")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(destination: Path) -> Iterator[Path]:
    """Yield a path to write, which then takes the place of `destination`."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = destination.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        yield partial
        partial.replace(destination)
    finally:
        if exists(partial):
            remove(partial)


def write(destination: Path, data: bytes) -> None:
    with replacing(destination) as partial, partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def copy(source: Path, destination: Path) -> None:
    with replacing(destination) as partial:
        if source.is_dir():
            shutil.copytree(source, partial)
        else:
            shutil.copy(source, partial)


def move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy(source, destination)
        remove(source)
