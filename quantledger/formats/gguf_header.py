"""Reads GGUF headers, with neither numpy nor gguf.

Every tensor of a header that this module returns is aligned, lies inside its file and overlaps no
other. A tensor of an unknown type is taken to reach to the next tensor, or to the end of the file.
"""

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import NamedTuple

from quantledger.errors import BadInput
from quantledger.formats.ggml_types import Q2_0, TYPES, tensor_size
from quantledger.formats.gguf_metadata import (
    MAX_HEADER_BYTES,
    Cursor,
    Metadata,
    read_metadata,
    require_at_most,
    value_type_name,
)

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
MAX_ALIGNMENT = 1 << 24
MAX_TENSORS = 1 << 18
MAX_DIMENSIONS = 4
MAX_WEIGHTS = 1 << 48
"""In one tensor. A dimension of zero does not excuse the others."""
SPLIT_KEYS = "split."

_SHARD_NAME = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    """In ggml's order: the length of a row comes first."""
    type_id: int
    path: Path
    offset: int
    """From the start of the file."""
    size: int


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: Metadata
    tensors: dict[str, TensorInfo]
    """This file's own, in the order of its table."""
    alignment: int
    shard: int
    """Counted from 0."""
    shards: int
    data_offset: int
    """Where the header and its padding end."""


class _Entry(NamedTuple):
    offset: int
    name: str
    shape: tuple[int, ...]
    type_id: int


def aligned(size: int, alignment: int) -> int:
    return size + -size % alignment


@contextmanager
def mapped(path: Path, most: int = 0) -> Iterator[mmap.mmap]:
    """A read-only map of a file, or of its start; BadInput if it is unreadable or empty."""
    try:
        with path.open("rb") as file:
            length = min(most, os.fstat(file.fileno()).st_size)
            data = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}") from None
    except ValueError:
        raise BadInput(f"{path} is empty") from None
    with data:
        yield data


def is_gguf(path: Path) -> bool:
    with mapped(path, len(MAGIC)) as data:
        return data[:] == MAGIC


def read_header(path: Path) -> Header:
    with mapped(path, MAX_HEADER_BYTES) as data:
        if data[:4] != MAGIC:
            raise BadInput(f"{path} is not a GGUF file")
        try:
            return _parse(path, Cursor(data, len(MAGIC)))
        except EOFError:
            raise BadInput(f"{path} is truncated: it ends inside its GGUF header") from None
        except ValueError as error:
            raise BadInput(f"{path} is not a usable GGUF file: {error}") from None


def _parse(path: Path, cursor: Cursor) -> Header:
    version, tensor_count, key_count = cursor.unpack("IQQ")
    if version in (2 << 24, 3 << 24):
        raise ValueError("it is big-endian; gguf-convert-endian makes it little-endian")
    if version not in (2, 3):
        raise ValueError(f"it is version {version}, and only versions 2 and 3 are known")
    require_at_most(tensor_count, MAX_TENSORS, "tensors")
    metadata = read_metadata(cursor, key_count)
    alignment = _alignment(metadata)

    entries: dict[str, _Entry] = {}
    for _ in range(tensor_count):
        name = cursor.name()
        (dimensions,) = cursor.unpack("I")
        require_at_most(dimensions, MAX_DIMENSIONS, f"dimensions for {name!r}")
        *shape, type_id, offset = cursor.unpack(f"{dimensions}QIQ")
        require_at_most(prod(filter(None, shape)), MAX_WEIGHTS, f"weights for {name!r}")
        if name in entries:
            raise ValueError(f"the tensor {name!r} appears twice")
        if offset % alignment:
            raise ValueError(f"the tensor {name!r} is not aligned to {alignment} bytes")
        entries[name] = _Entry(offset, name, tuple(shape), type_id)

    start = aligned(cursor.position, alignment)
    sizes = _sizes(path, list(entries.values()), path.stat().st_size - start, alignment)
    tensors = {
        name: TensorInfo(name, shape, type_id, path, start + offset, sizes[name])
        for offset, name, shape, type_id in entries.values()
    }
    # llama-gguf-split leaves a count of 0 in a file that it has merged.
    shards = max(_count(metadata, "split.count", 1), 1)
    shard = _count(metadata, "split.no", 0) if shards > 1 else 0
    if shard >= shards:
        raise ValueError(f"it calls itself shard {shard + 1} of {shards}")
    return Header(path, metadata, tensors, alignment, shard, shards, start)


def _alignment(metadata: Metadata) -> int:
    key = "general.alignment"
    if key in metadata and (stored := value_type_name(metadata.encoded[key])) != "uint32":
        raise ValueError(f"its {key} has the type {stored}, not uint32")
    alignment: int = metadata.get(key, DEFAULT_ALIGNMENT)
    if alignment.bit_count() != 1:
        raise ValueError(f"its alignment, {alignment}, is not a power of two")
    require_at_most(alignment, MAX_ALIGNMENT, "bytes of alignment")
    return alignment


def _count(metadata: Metadata, key: str, default: int) -> int:
    value = metadata.get(key, default)
    if type(value) is not int or value < 0:
        raise ValueError(f"its {key} is not a whole number")
    return value


def _sizes(path: Path, entries: list[_Entry], data_size: int, alignment: int) -> dict[str, int]:
    """Each tensor's bytes, checked against the room that the offsets leave for it."""
    entries = sorted(entries, key=lambda entry: (entry.offset, prod(entry.shape)))
    ends = [entry.offset for entry in entries[1:]] + [data_size]
    sizes = {}
    for index, (offset, name, shape, type_id) in enumerate(entries):
        room = ends[index] - offset
        try:
            size = tensor_size(type_id, shape) if type_id in TYPES else max(room, 1)
        except ValueError as error:
            raise ValueError(f"in the tensor {name!r}, {error}") from None
        if size > room:
            older_size = prod(shape) // 128 * 34
            if type_id == Q2_0 and room in (older_size, aligned(older_size, alignment)):
                raise ValueError(
                    f"the tensor {name!r} has type 42 in the older packing of 128 weights a "
                    "block, where Q2_0 has 64; quantize the model again"
                )
            if index + 1 < len(entries):
                raise ValueError(f"the tensors {name!r} and {entries[index + 1].name!r} overlap")
            raise BadInput(f"{path} is truncated: at least {size - room:,} bytes are missing")
        sizes[name] = size
    return sizes


def shard_names(name: str) -> list[str]:
    """All that the name of a first shard stands for. Any other name stands for itself."""
    first = _SHARD_NAME.fullmatch(name)
    if first is None:
        return [name]
    later = range(2, int(first[2]) + 1)
    return [name, *(f"{first[1]}-{number:05}-of-{first[2]}.gguf" for number in later)]


def read_shards(path: Path) -> list[Header]:
    """The headers of a whole model if `path` is its first shard; otherwise that file's alone."""
    first = read_header(path)
    if first.shard and _SHARD_NAME.fullmatch(path.name):
        raise BadInput(f"{path} is named as shard 1 but is shard {first.shard + 1}")
    if first.shards == 1 or first.shard:
        return [first]
    files = shard_names(path.name)
    if len(files) != first.shards:
        raise BadInput(
            f"{path} is the first of {first.shards} shards, so the others can be found only "
            f"if its name ends in -00001-of-{first.shards:05}.gguf"
        )
    headers = [first]
    for number, shard_path in enumerate(map(path.with_name, files[1:]), 2):
        if not shard_path.exists():
            raise BadInput(f"{shard_path} is missing: it is shard {number} of {first.shards}")
        header = read_header(shard_path)
        if (header.shard + 1, header.shards) != (number, first.shards):
            raise BadInput(
                f"{shard_path} is named as shard {number} of {first.shards} "
                f"but is shard {header.shard + 1} of {header.shards}"
            )
        headers.append(header)
    names = [tensor for header in headers for tensor in header.tensors]
    declared = first.metadata.get("split.tensors.count", len(names))
    if not len(set(names)) == len(names) == declared:
        raise BadInput(
            f"the shards of {path} are not from one split: they hold {len(names)} tensors under "
            f"{len(set(names))} names, where {declared} are declared"
        )
    return headers


def joined(shards: list[Header]) -> Header:
    """The first shard's header with the tensors of all, and without the keys that link them."""
    first = shards[0]
    if len(shards) == 1:
        return first
    encoded = first.metadata.encoded
    kept = {key: value for key, value in encoded.items() if not key.startswith(SPLIT_KEYS)}
    tensors = {name: info for shard in shards for name, info in shard.tensors.items()}
    return replace(first, metadata=Metadata(kept), tensors=tensors)


def read_model(path: Path) -> Header:
    """A whole model as if it were one file. A later shard alone is refused."""
    model = joined(read_shards(path))
    if model.shard:
        raise BadInput(f"{path} is shard {model.shard + 1} of {model.shards}; give the first")
    return model


def shard_paths(path: Path) -> list[Path]:
    return [header.path for header in read_shards(path)]


def read_tensors(path: Path) -> dict[str, TensorInfo]:
    """Over all the shards of a split model."""
    return joined(read_shards(path)).tensors
