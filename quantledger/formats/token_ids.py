"""Files of decimal token ids, and folders of them with a manifest."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from quantledger.errors import BadInput
from quantledger.formats.text import first_problem
from quantledger.schemas.artifact import RelativePath

Tokens = NDArray[np.int32]

MANIFEST = "manifest.json"
_BLOCK_BYTES = 1 << 20


class ManifestEntry(BaseModel):
    """`<name>.txt` holds `n_prompt` ids of context, then `n_gen` ids to score."""

    name: RelativePath
    n_prompt: int = Field(ge=0)
    n_gen: int = Field(gt=0)
    domain: str | None = None


def read_manifest(folder: Path) -> list[ManifestEntry]:
    path = folder / MANIFEST
    try:
        entries = TypeAdapter(list[ManifestEntry]).validate_json(
            path.read_bytes().removeprefix(codecs.BOM_UTF8)
        )
    except ValidationError as error:
        raise BadInput(
            f"{path} is not a list of {{name, n_prompt, n_gen}}: {first_problem(error)}"
        ) from error
    if not entries:
        raise BadInput(f"{path} lists nothing")
    if len({entry.name for entry in entries}) < len(entries):
        raise BadInput(f"{path} lists a name twice")
    return entries


def read_ids(path: Path) -> Iterator[Tokens]:
    """The ids in a file, in chunks. Whitespace, commas and square brackets separate them."""
    from quantledger.kernels.decimals import SEPARATORS, parse_ids  # numba is slow to load

    total = 0
    for text in _whole_numbers(path):
        ids = np.empty(len(text) // 2 + 1, np.int32)
        count = parse_ids(np.frombuffer(text, np.uint8), ids)
        if count < 0:
            words = re.findall(b"[^%s]+" % re.escape(SEPARATORS), text)
            word = next(word for word in words if not _is_id(word))
            raise BadInput(
                f"{path} holds {word[:20].decode(errors='replace')!r}, which is not a token id. "
                "If the file is text, name a tokenizer."
            )
        total += count
        yield ids[:count]
    if not total:
        raise BadInput(f"{path} holds no token ids")


def _is_id(word: bytes) -> bool:
    return word.isdigit() and int(word.lstrip(b"0")[:11] or 0) < 2**31


def _whole_numbers(path: Path) -> Iterator[bytes]:
    """Blocks of the file that do not end inside a number."""
    try:
        with path.open("rb") as file:
            carried = file.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
            while len(carried) < _BLOCK_BYTES and (block := file.read(_BLOCK_BYTES)):
                block = carried + block
                whole = block.rstrip(b"0123456789")
                carried = block[len(whole) :]
                yield whole
            if len(carried) >= _BLOCK_BYTES:
                raise BadInput(f"{path} holds a run of digits too long to be a token id")
            yield carried + b" "
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}") from error
