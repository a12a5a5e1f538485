"""Streams tensors from file to file, and hashes them, a small buffer at a time."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import NamedTuple, Self

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.gguf_header import DEFAULT_ALIGNMENT, TensorInfo, read_header
from quantledger.formats.gguf_layout import Described, lay_out

# Small enough to stay in the processor's cache between reading, hashing and writing it.
BUFFER_BYTES = 1 << 18


class Span(NamedTuple):
    path: Path
    offset: int
    size: int

    @classmethod
    def of(cls, tensor: TensorInfo) -> Self:
        return cls(tensor.path, tensor.offset, tensor.size)


@dataclass(frozen=True)
class Excerpt:
    """A tensor to be written, and where its bytes lie."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    spans: list[Span]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    @classmethod
    def whole(cls, tensor: TensorInfo) -> Self:
        return cls(tensor.name, tensor.shape, tensor.type_id, [Span.of(tensor)])

    @classmethod
    def picked(cls, tensor: TensorInfo, indices: Sequence[int]) -> Self:
        """Only these entries of the outermost axis."""
        size = tensor.size // tensor.shape[-1]
        spans = [Span(tensor.path, tensor.offset + index * size, size) for index in indices]
        return cls(tensor.name, (*tensor.shape[:-1], len(indices)), tensor.type_id, spans)


def chunks(spans: Iterable[Span], size: int | None = None) -> Iterator[bytes]:
    for path, offset, left in spans:
        with path.open("rb", buffering=0) as file:
            file.seek(offset)
            while left:
                chunk = file.read(min(left, size or BUFFER_BYTES))
                if not chunk:
                    raise BadInput(f"{path} is truncated: {left:,} more bytes were expected")
                left -= len(chunk)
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


@contextmanager
def thread_pool(threads: int | None) -> Iterator[ThreadPoolExecutor]:
    """An error or Ctrl-C drops the waiting work, which could be a whole model's."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def write_proven_copy(
    path: Path,
    metadata: Mapping[str, bytes],
    tensors: Sequence[Excerpt],
    threads: int,
    progress: Callable[[float, float], None],
    alignment: int = DEFAULT_ALIGNMENT,
) -> dict[str, str]:
    """Write a GGUF with this encoded metadata and these tensors; return their digests.

    The file is then read afresh, through its own header, and each tensor must have the type, shape
    and digest of its source.
    """
    layout = lay_out(metadata, tensors, alignment)
    with path.open("wb") as file:
        file.write(layout.header)
        file.truncate(layout.size)
    offsets = {tensor.name: offset for tensor, offset in zip(tensors, layout.offsets, strict=True)}
    header = read_header(path)
    if (header.metadata.encoded, _table(header.tensors.values())) != (metadata, _table(tensors)):
        raise StageFailed(f"{path} was not written correctly: its header differs")

    def copy(tensor: Excerpt) -> str:
        _write_at(path, offsets[tensor.name], tensor.spans)
        # The size of a tensor of unknown type takes in its padding, so the source's is used.
        sizes = [span.size for span in tensor.spans]
        starts = accumulate(sizes, initial=header.tensors[tensor.name].offset)
        written = [Span(path, start, size) for start, size in zip(starts, sizes, strict=False)]
        expected, found = digest_pair(tensor.spans, written)
        if found != expected:
            raise StageFailed(
                f"{path} was not written correctly: {tensor.name!r} has sha256:{found[:8]}, "
                f"and its source has sha256:{expected[:8]}"
            )
        return found

    # Largest first, so that no thread is left alone with a large tensor at the end.
    order = sorted(tensors, key=lambda tensor: -tensor.size)
    done, total = 0, sum(tensor.size for tensor in tensors)
    digests = {}
    with thread_pool(threads) as pool:
        for tensor, digest in zip(order, pool.map(copy, order), strict=True):
            digests[tensor.name] = digest
            done += tensor.size
            progress(done, total)
    return digests


def _write_at(path: Path, offset: int, spans: Iterable[Span]) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.writelines(chunks(spans))


def _table(tensors: Iterable[Described]) -> list[object]:
    return [(tensor.name, tensor.shape, tensor.type_id) for tensor in tensors]
