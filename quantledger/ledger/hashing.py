"""sha256 of files, several at once, behind a cache that is never trusted too early."""

import hashlib
import os
import stat
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from quantledger.errors import BadInput, Refused

if TYPE_CHECKING:
    from quantledger.ledger.cache import Cache

CHUNK_BYTES = 2**18
FINE_TICK_NS = 20_000_000  # kernels stamp files from a clock that moves every 1 to 10 ms
COARSE_TICK_NS = 2_020_000_000  # FAT, exFAT and HFS+ keep whole seconds
WORTH_A_COARSE_WAIT = 2**31
WORTH_ANNOUNCING = 2**31


def version(status: os.stat_result) -> tuple[int, ...]:
    """Changes with any write that does not also set the file's time back."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def hash_files(paths: Iterable[Path], cache: "Cache | None" = None) -> dict[Path, str]:
    """Follows links. With no cache, every byte is read."""
    statuses = {path: _regular_file(path) for path in paths}
    digests = {
        path: sha256
        for path, status in statuses.items()
        if cache and (sha256 := cache.digest(status))
    }
    # Largest first, so that no core is left alone with a big file at the end.
    unread = sorted(statuses.keys() - digests.keys(), key=lambda path: -statuses[path].st_size)
    if not unread:
        return digests

    import logging
    from concurrent.futures import ThreadPoolExecutor

    if (total := sum(statuses[path].st_size for path in unread)) >= WORTH_ANNOUNCING:
        logging.getLogger("quantledger").warning(
            "Hashing %.1f GiB, starting with %r.", total / 2**30, unread[0].name
        )
    settled = {path for path in unread if cache and _settle(statuses[path])}
    abandoned = threading.Event()
    with ThreadPoolExecutor(min(len(unread), os.cpu_count() or 1)) as pool:
        try:
            read = pool.map(lambda path: _read(path, statuses[path], abandoned), unread)
            digests.update(zip(unread, read, strict=True))
        finally:
            abandoned.set()
    if cache:
        cache.keep_digests({path: (statuses[path], digests[path]) for path in settled})
    return digests


def adopt_digest(path: Path, mtime_ns: int, sha256: str, cache: "Cache") -> None:
    """Cache the digest that a file had before it was renamed, if it cannot have changed since.

    The rename must have come in a later tick than the last write, so that any further write shows.
    """
    status = path.stat()
    if status.st_mtime_ns == mtime_ns < status.st_ctime_ns and _settle(status):
        cache.keep_digests({path: (status, sha256)})


def _regular_file(path: Path) -> os.stat_result:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise BadInput(f"{path} is not a regular file, so it cannot be hashed and read again.")
    return status


def _settle(status: os.stat_result) -> bool:
    """Wait until another write would move the file's timestamps; False if that is not worth it.

    A write within the same tick as the last one leaves them as they are, and a digest that was
    cached in between would be served for other bytes.
    """
    coarse = status.st_ctime_ns % 10_000_000 == 0
    tick = COARSE_TICK_NS if coarse else FINE_TICK_NS
    wait = status.st_ctime_ns + tick - time.time_ns()
    if wait <= 0:
        return True
    if wait > tick or (coarse and status.st_size < WORTH_A_COARSE_WAIT):
        return False
    time.sleep(wait / 1e9)
    return True


def _read(path: Path, before: os.stat_result, abandoned: threading.Event) -> str:
    # Not hashlib.file_digest: Ctrl-C would have to wait for the end of a 50 GB file.
    digest = hashlib.sha256()
    chunk = memoryview(bytearray(min(CHUNK_BYTES, before.st_size + 1)))
    with path.open("rb", buffering=0) as file:
        while not abandoned.is_set() and (count := file.readinto(chunk)):
            digest.update(chunk[:count])
        if version(os.fstat(file.fileno())) != version(before):
            raise Refused(f"{path} changed while it was being hashed.")
    return digest.hexdigest()
