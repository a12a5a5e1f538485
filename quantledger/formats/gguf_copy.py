"""Writes a GGUF out of other files' tensors, and proves that each arrived intact."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Self

from quantledger.errors import StageFailed
from quantledger.formats.gguf_header import DEFAULT_ALIGNMENT, TensorInfo, read_header
from quantledger.formats.gguf_layout import Described, lay_out
from quantledger.formats.hashed_file import Part, create, write_parts
from quantledger.formats.spans import Span, chunks, write_at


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


def write_proven_copy(
    path: Path,
    metadata: Mapping[str, bytes],
    tensors: Sequence[Excerpt],
    threads: int,
    progress: Callable[[float, float], None],
    alignment: int = DEFAULT_ALIGNMENT,
) -> str:
    """Write a GGUF with this encoded metadata and these tensors, and return its sha256.

    Each tensor is read afresh, through the file's own header, and must have the type, shape and
    bytes of its source.
    """
    layout = lay_out(metadata, tensors, alignment)
    create(path, layout.size)
    write_at(path, 0, [layout.header])
    header = read_header(path)
    if (header.metadata.encoded, _table(header.tensors.values())) != (metadata, _table(tensors)):
        raise StageFailed(f"{path} was not written correctly: its header differs")

    def copy(tensor: Excerpt, offset: int) -> None:
        write_at(path, offset, chunks(tensor.spans))
        # The size of a tensor of unknown type takes in its padding, so the source's is used.
        sizes = [span.size for span in tensor.spans]
        starts = accumulate(sizes, initial=header.tensors[tensor.name].offset)
        written = [Span(path, start, size) for start, size in zip(starts, sizes, strict=False)]
        if not all(map(operator.eq, chunks(tensor.spans), chunks(written))):
            raise StageFailed(
                f"{path} was not written correctly: {tensor.name!r} differs from its source"
            )

    parts = [
        Part(partial(copy, tensor, offset), offset + tensor.size)
        for tensor, offset in zip(tensors, layout.offsets, strict=True)
    ]
    return write_parts(path, parts, threads, lambda done: progress(done, layout.size))


def _table(tensors: Iterable[Described]) -> list[object]:
    return [(tensor.name, tensor.shape, tensor.type_id) for tensor in tensors]
