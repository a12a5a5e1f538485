"""Patches: the tensors that a result does not share with its base, and a recipe for all its bytes.

Users keep these files. Whatever a version means must hold in every later release, so a change to
the keys or the recipe takes a new version. docs/models.md specifies the format.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Base64Bytes, FailFast, Field, NonNegativeInt, TypeAdapter, ValidationError

from quantledger.errors import BadInput, Refused
from quantledger.formats.gguf_copy import Excerpt, write_proven_copy
from quantledger.formats.gguf_diff import TensorDiff
from quantledger.formats.gguf_header import MAX_ALIGNMENT, Header, mapped, read_header
from quantledger.formats.gguf_metadata import encode_value
from quantledger.formats.hashed_file import Part, create, write_parts
from quantledger.formats.spans import Span, chunks, write_at
from quantledger.formats.strict_json import parse_json
from quantledger.schemas.base import Sha256

VERSION = 1
VERSION_KEY, BASE_KEY, RESULT_KEY, RECIPE_KEY = (
    f"quantledger.patch.{key}" for key in ("version", "base", "result", "recipe")
)
MAX_LOOSE_BYTES = 64 << 20
"""Of the bytes of a result that belong to no tensor."""
_WORTH_FINDING = 256

Piece = (
    tuple[Literal["base"], NonNegativeInt, NonNegativeInt, NonNegativeInt]
    | tuple[Literal["tensor"], str, NonNegativeInt]
    | tuple[Literal["zeros"], Annotated[int, Field(ge=0, le=MAX_ALIGNMENT)]]
    | tuple[Literal["bytes"], Base64Bytes]
)
_RECIPE = TypeAdapter(Annotated[list[Annotated[list[Piece], FailFast()]], FailFast()])
_DIGESTS = TypeAdapter(Annotated[list[Sha256], Field(min_length=1), FailFast()])
Progress = Callable[[float, float], None]
Source = Span | bytes | int
"""A piece that is ready to be written. A number is a count of zeros."""


@dataclass(frozen=True)
class Patch:
    header: Header
    base: list[str]
    """The sha256 of each shard."""
    result: list[str]
    recipe: list[list[Piece]]
    """For each shard of the result."""

    def apply(
        self, base: Sequence[Path], outputs: Sequence[Path], threads: int, progress: Progress
    ) -> None:
        """`base` must have the digests that the patch names."""
        files = [[self._source(piece, base) for piece in pieces] for pieces in self.recipe]
        before, total = 0, sum(_size(source) for sources in files for source in sources)

        def report(done: int) -> None:
            progress(before + done, total)

        for output, sources, expected in zip(outputs, files, self.result, strict=True):
            found = _join(output, sources, threads, report)
            if found != expected:
                raise Refused(
                    f"{self.header.path} is damaged: it does not give the result it names\n"
                    f"    names  sha256:{expected}\n"
                    f"    gives  sha256:{found}"
                )
            before += output.stat().st_size

    def _source(self, piece: Piece, base: Sequence[Path]) -> Source:
        tensors = self.header.tensors
        match piece:
            case ("base", int(shard), int(offset), int(size)):
                if shard < len(base) and offset + size <= base[shard].stat().st_size:
                    return Span(base[shard], offset, size)
            case ("tensor", str(name), int(size)):
                if name in tensors and size <= tensors[name].size:
                    return Span(self.header.path, tensors[name].offset, size)
            case (_, bytes() | int() as content):
                return content
        raise BadInput(
            f"{self.header.path} is damaged: its recipe asks for bytes that do not exist"
        )


def _size(source: Source) -> int:
    if isinstance(source, Span):
        return source.size
    return source if isinstance(source, int) else len(source)


def _join(path: Path, sources: list[Source], threads: int, report: Callable[[int], None]) -> str:
    parts, end = [], 0
    for source in sources:
        start, end = end, end + _size(source)
        if not isinstance(source, int):
            content = chunks([source]) if isinstance(source, Span) else [source]
            parts.append(Part(partial(write_at, path, start, content), end))
    create(path, end)
    return write_parts(path, parts, threads, report)


def read_patch(path: Path) -> Patch:
    header = read_header(path)
    metadata = header.metadata
    if VERSION_KEY not in metadata:
        raise BadInput(f"{path} is not a patch; `quantledger patch export` makes one")
    if metadata[VERSION_KEY] != VERSION:
        raise BadInput(
            f"{path} is a patch of version {metadata[VERSION_KEY]}, and this quantledger reads "
            f"version {VERSION}; upgrade it"
        )
    damaged = BadInput(f"{path} is damaged: its digests or its recipe cannot be read")
    try:
        base, result = (
            _DIGESTS.validate_python(metadata.get(key)) for key in (BASE_KEY, RESULT_KEY)
        )
        text = str(metadata.get(RECIPE_KEY))
        recipe = _RECIPE.validate_python(parse_json(text, f"The recipe in {path}"))
    except ValidationError:
        raise damaged from None
    if len(recipe) != len(result):
        raise damaged
    loose = (piece[1] for pieces in recipe for piece in pieces if len(piece) == 2)
    _require_few_loose_bytes(sum(map(_size, loose)), f"The result of {path}")
    return Patch(header, base, result, recipe)


def _require_few_loose_bytes(count: int, name: str) -> None:
    if count > MAX_LOOSE_BYTES:
        raise BadInput(
            f"{name} has more than the limit of {MAX_LOOSE_BYTES >> 20} MiB outside its tensors"
        )


def write_patch(
    path: Path,
    base: Sequence[Header],
    result: Sequence[Header],
    digests: Mapping[Path, str],
    diff: TensorDiff,
    threads: int,
) -> str:
    """`base` and `result` are shards, and `digests` has the sha256 of each. Returns the patch's."""
    numbers = {shard.path: number for number, shard in enumerate(base)}
    stored = [*(pair.new for pair in diff.changed), *diff.added]
    pieces: dict[str, Piece] = {each.name: ("tensor", each.name, each.size) for each in stored}
    for old in (pair.old for pair in diff.identical):
        pieces[old.name] = ("base", numbers[old.path], old.offset, old.size)
    _require_few_loose_bytes(sum(map(_loose_bytes, result)), str(result[0].path))
    recipe = [list(_pieces(shard, base[0], pieces)) for shard in result]
    metadata = {
        "general.type": encode_value("patch"),
        VERSION_KEY: encode_value(VERSION),
        BASE_KEY: encode_value([digests[shard.path] for shard in base]),
        RESULT_KEY: encode_value([digests[shard.path] for shard in result]),
        RECIPE_KEY: encode_value(_RECIPE.dump_json(recipe).decode()),
    }
    tensors = list(map(Excerpt.whole, stored))
    return write_proven_copy(path, metadata, tensors, threads, lambda *_: None)


def _loose_bytes(shard: Header) -> int:
    return shard.path.stat().st_size - sum(tensor.size for tensor in shard.tensors.values())


def _pieces(shard: Header, base: Header, tensors: Mapping[str, Piece]) -> Iterator[Piece]:
    """Tensors and large metadata values are referred to. What lies between them is spelled out."""
    with mapped(base.path) as old, mapped(shard.path) as new:
        known: list[tuple[int, int, Piece]] = [
            (tensor.offset, tensor.size, tensors[name]) for name, tensor in shard.tensors.items()
        ]
        position = 0
        for key, value in shard.metadata.encoded.items():
            if len(value) >= _WORTH_FINDING and base.metadata.encoded.get(key) == value:
                start = new.find(value, position)
                known.append((start, len(value), ("base", 0, old.find(value, 0), len(value))))
                position = start + len(value)
        position = 0
        for start, size, piece in sorted(known, key=lambda each: each[:2]):
            yield from _spelled_out(new[position:start])
            yield piece
            position = max(position, start + size)
        yield from _spelled_out(new[position:])


def _spelled_out(data: bytes) -> Iterator[Piece]:
    content = data.rstrip(b"\0")
    if content:
        yield "bytes", content
    for start in range(len(content), len(data), MAX_ALIGNMENT):
        yield "zeros", min(len(data) - start, MAX_ALIGNMENT)
