"""Streams tensors from file to file, and hashes them, a small buffer at a time."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.gguf_header import Header, TensorInfo, read_header
from quantledger.formats.gguf_layout import lay_out

# Small enough to stay in the processor's cache between reading, hashing and writing it.
BUFFER_BYTES = 1 << 19


def _chunks(tensor: TensorInfo) -> Iterator[memoryview]:
    """Each is valid until the next."""
    buffer = memoryview(bytearray(min(tensor.size, BUFFER_BYTES)))
    with tensor.path.open("rb", buffering=0) as file:
        file.seek(tensor.offset)
        left = tensor.size
        while left:
            count = file.readinto(buffer[:left])
            if not count:
                raise BadInput(f"{tensor.path} is truncated: it ends inside {tensor.name!r}")
            left -= count
            yield buffer[:count]


def tensor_digest(tensor: TensorInfo) -> str:
    digest = hashlib.sha256()
    for chunk in _chunks(tensor):
        digest.update(chunk)
    return digest.hexdigest()


def _copy(tensor: TensorInfo, path: Path, offset: int) -> str:
    digest = hashlib.sha256()
    with path.open("r+b") as file:
        file.seek(offset)
        for chunk in _chunks(tensor):
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()


def write_proven_copy(
    path: Path,
    like: Header,
    tensors: Sequence[TensorInfo],
    threads: int,
    progress: Callable[[float, float], None],
) -> dict[str, str]:
    """Write a GGUF with the metadata of `like` and these tensors; return their digests.

    The file is then read afresh, through its own header, and each tensor must have the type, shape
    and digest of its source.
    """
    layout = lay_out(like.metadata.encoded, tensors, like.alignment)
    with path.open("wb") as file:
        file.write(layout.header)
        file.truncate(layout.size)
    offsets = {tensor.name: offset for tensor, offset in zip(tensors, layout.offsets, strict=True)}
    # Largest first, so that no thread is left alone with a large tensor at the end.
    order = sorted(tensors, key=lambda tensor: -tensor.size)
    done, total = 0, 2 * sum(tensor.size for tensor in tensors)
    digests = {}
    with ThreadPoolExecutor(threads) as pool:
        copied = pool.map(lambda tensor: _copy(tensor, path, offsets[tensor.name]), order)
        for tensor, digest in zip(order, copied, strict=True):
            digests[tensor.name] = digest
            done += tensor.size
            progress(done, total)

        header = read_header(path)
        if _described(header, header.tensors.values()) != _described(like, tensors):
            raise StageFailed(f"{path} was not written correctly: its header differs")
        # The size of a tensor of unknown type takes in its padding, so the source's size is used.
        written = [replace(header.tensors[tensor.name], size=tensor.size) for tensor in order]
        for tensor, digest in zip(written, pool.map(tensor_digest, written), strict=True):
            if digest != digests[tensor.name]:
                raise StageFailed(
                    f"{path} was not written correctly: {tensor.name!r} has sha256:{digest[:8]}, "
                    f"and its source has sha256:{digests[tensor.name][:8]}"
                )
            done += tensor.size
            progress(done, total)
    return digests


def _described(header: Header, tensors: Iterable[TensorInfo]) -> object:
    table = [(tensor.name, tensor.shape, tensor.type_id) for tensor in tensors]
    return header.metadata.encoded, table
