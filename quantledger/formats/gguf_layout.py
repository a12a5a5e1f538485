"""Encodes a GGUF header for tensors that follow it in order, each padded to the alignment."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from quantledger.formats.gguf_header import DEFAULT_ALIGNMENT, MAGIC, aligned
from quantledger.formats.gguf_metadata import encode_name


class Described(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def type_id(self) -> int: ...
    @property
    def size(self) -> int: ...


class Layout(NamedTuple):
    header: bytes
    """With its padding."""
    offsets: list[int]
    """Of each tensor, from the start of the file."""
    size: int


def lay_out(
    metadata: Mapping[str, bytes], tensors: Sequence[Described], alignment: int = DEFAULT_ALIGNMENT
) -> Layout:
    """`metadata` is encoded, and holds general.alignment if that is not the default."""
    parts = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += [encode_name(key), value]
    offsets = []
    end = 0
    for tensor in tensors:
        rank = len(tensor.shape)
        parts.append(encode_name(tensor.name))
        parts.append(struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, tensor.type_id, end))
        offsets.append(end)
        end += aligned(tensor.size, alignment)
    start = aligned(sum(map(len, parts)), alignment)
    header = b"".join(parts).ljust(start, b"\0")
    return Layout(header, [start + offset for offset in offsets], start + end)
