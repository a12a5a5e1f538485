"""Reads, hashes and copies stretches of files, a small buffer at a time."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, Self

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import TensorInfo

# Small enough to stay in the processor's cache between reading, hashing and writing it.
BUFFER_BYTES = 1 << 18


class Span(NamedTuple):
    path: Path
    offset: int
    size: int

    @classmethod
    def of(cls, tensor: TensorInfo) -> Self:
        return cls(tensor.path, tensor.offset, tensor.size)


def chunks(spans: Iterable[Span], size: int | None = None) -> Iterator[bytearray]:
    """Each is valid until the next: allocating a new one would cost more than reading it."""
    for path, offset, left in spans:
        chunk = bytearray(min(left, size or BUFFER_BYTES))
        with path.open("rb") as file:
            file.seek(offset)
            while left:
                if left < len(chunk):
                    chunk = bytearray(left)
                left -= (count := file.readinto(chunk))
                if count < len(chunk):
                    raise BadInput(f"{path} is truncated: {left:,} more bytes were expected")
                yield chunk


def digest_pair(one: Iterable[Span], other: Iterable[Span]) -> tuple[str, str]:
    """The sha256 of each. Comparing is quicker than hashing, so a shared start is hashed once."""
    first = second = hashlib.sha256()
    for ours, theirs in zip_longest(chunks(one), chunks(other), fillvalue=b""):
        if first is second and ours != theirs:
            second = first.copy()
        first.update(ours)
        if first is not second:
            second.update(theirs)
    return first.hexdigest(), second.hexdigest()


def write_at(path: Path, offset: int, content: Iterable[bytes | bytearray]) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.writelines(content)


@contextmanager
def thread_pool(threads: int | None) -> Iterator[ThreadPoolExecutor]:
    """An error or Ctrl-C drops the waiting work, which could be a whole model's."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
