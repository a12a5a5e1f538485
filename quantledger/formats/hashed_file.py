"""Writes a large file in parts, on several threads, and hashes it in the same pass.

The digest is of what is read back from the file, never of what was meant to be written.
"""

import errno
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from quantledger.formats.spans import Span, chunks, thread_pool

_SECONDS_BETWEEN_FLUSHES = 0.1
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Part(NamedTuple):
    write: Callable[[], object]
    end: int
    """Once this part and all before it are written, the file is final up to here."""


def create(path: Path, size: int) -> None:
    """A file of zeros."""
    with path.open("wb") as file:
        file.truncate(size)
        if sys.platform == "linux" and size:
            # Reserved blocks are quicker to fill, and a full disk shows before any work is done.
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                if error.errno in _NO_ROOM:  # Any other means that this file system cannot reserve.
                    raise


def write_parts(
    path: Path, parts: Sequence[Part], threads: int, progress: Callable[[int], None]
) -> str:
    """Fill a created file, and return its sha256. `progress` is told how far it is hashed."""
    digest, turn = hashlib.sha256(), threading.Lock()
    written: set[int] = set()
    next_part = position = 0

    def hash_up_to(end: int) -> None:
        nonlocal position
        for chunk in chunks([Span(path, position, end - position)]):
            digest.update(chunk)
        progress(position := end)

    def work(index: int) -> None:
        nonlocal next_part
        parts[index].write()
        written.add(index)
        # One sha256 cannot be shared among cores, so it comes first for whichever thread is free.
        if turn.acquire(blocking=False):
            while next_part in written:
                hash_up_to(parts[next_part].end)
                next_part += 1
            turn.release()

    with _flushing(path), thread_pool(threads) as pool:
        list(pool.map(work, range(len(parts))))
        hash_up_to(path.stat().st_size)
    return digest.hexdigest()


@contextmanager
def _flushing(path: Path) -> Iterator[None]:
    """Keep the disk busy meanwhile, so that little is left to flush when the file is recorded."""
    ended = threading.Event()

    def keep_flushing() -> None:
        with path.open("rb") as file:
            while not ended.wait(_SECONDS_BETWEEN_FLUSHES):
                os.fsync(file.fileno())

    with thread_pool(1) as disk:
        flushed = disk.submit(keep_flushing)
        try:
            yield
        finally:
            ended.set()
        flushed.result()
