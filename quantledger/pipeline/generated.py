"""A file that we generate replaces only an earlier one of its kind."""

from collections.abc import Callable
from pathlib import Path

from quantledger.errors import BadInput
from quantledger.formats import files


def require_ours(path: Path, is_ours: Callable[[Path], bool]) -> None:
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_ours(path))):
        raise BadInput(
            f"{path} exists and quantledger did not write it, so it will not be replaced."
        )


def write_generated(path: Path, content: bytes, is_ours: Callable[[Path], bool]) -> None:
    if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
        return
    require_ours(path, is_ours)
    files.write(path, content)
