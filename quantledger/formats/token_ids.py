"""Files of decimal token ids, and folders of them with a manifest."""

import codecs
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, RootModel, ValidationError

from quantledger.errors import BadInput
from quantledger.formats.strict_json import read_json
from quantledger.schemas.artifact import RelativePath
from quantledger.schemas.base import Many
from quantledger.schemas.explain import explain

Tokens = NDArray[np.int32]

MANIFEST = "manifest.json"
MAX_ENTRIES = 200_000
_BLOCK_BYTES = 1 << 20
_SMALL_FILE_BYTES = 1 << 21
_BLOCKS_AHEAD = 2
_WORD = re.compile(rb"[^\s,;\[\](){}]+")
_IN_A_WORD = b'0123456789.eE+"'
# Not 3.000, which may be three thousand, nor 1.2E+05, which may have been rounded.
_QUOTED_OR_POINTED = re.compile(rb'"(\d+)"|(\d+)\.0')
_SCIENTIFIC = re.compile(rb"(\d)\.(\d+)[eE]\+?0?(\d)")


class ManifestEntry(BaseModel, coerce_numbers_to_str=True):
    """`<name>.txt` holds `n_prompt` ids of context, then `n_gen` ids to score."""

    name: RelativePath
    n_prompt: int = Field(ge=0)
    n_gen: int = Field(gt=0)
    domain: str | None = None


class _Manifest(RootModel[Many[ManifestEntry]]):
    root: Many[ManifestEntry] = Field(max_length=MAX_ENTRIES)


def read_manifest(folder: Path) -> list[ManifestEntry]:
    path = folder / MANIFEST
    try:
        entries = _Manifest.model_validate(read_json(path)).root
    except ValidationError as error:
        raise BadInput(
            f"{path} is not a list of {{name, n_prompt, n_gen}}: {explain(error, ManifestEntry)}"
        ) from error
    if not entries:
        raise BadInput(f"{path} lists nothing")
    if len({entry.name for entry in entries}) < len(entries):
        raise BadInput(f"{path} lists a name twice")
    return entries


def looks_like_ids(text: str) -> bool:
    words = _WORD.findall(text[:4096].encode())
    # The last word may be cut short.
    return len(words) >= 32 and None not in map(_number, words[:-1])


def read_ids(path: Path) -> Iterator[Tokens]:
    """The ids in a file, in chunks. Whitespace, commas, semicolons and brackets separate them."""
    total = 0
    # Loading the kernel takes longer than reading a small file word by word.
    large = path.is_file() and path.stat().st_size > _SMALL_FILE_BYTES
    blocks = _whole_numbers(path)
    for text, ids in _scanned(blocks) if large else ((text, None) for text in blocks):
        if ids is None:
            words = enumerate(_WORD.findall(text), total + 1)
            ids = np.array([_id(word, number, path) for number, word in words], np.int32)
        total += len(ids)
        yield ids
    if not total:
        raise BadInput(f"{path} holds no token ids")


def _scanned(blocks: Iterator[bytes]) -> Iterator[tuple[bytes, Tokens | None]]:
    """Each block with its ids, or with None if the kernel refuses it. Parsed while we read on."""
    from quantledger.kernels.decimals import parse_ids

    def parse(text: bytes) -> tuple[bytes, Tokens | None]:
        ids = np.empty(len(text) // 2 + 1, np.int32)
        count = parse_ids(np.frombuffer(text, np.uint8), ids)
        return text, ids[:count] if count >= 0 else None

    with ThreadPoolExecutor(1) as pool:
        ahead = deque(pool.submit(parse, text) for text in islice(blocks, _BLOCKS_AHEAD))
        while ahead:
            ahead.extend(pool.submit(parse, text) for text in islice(blocks, 1))
            yield ahead.popleft().result()


def _number(word: bytes) -> int | None:
    """Also as a spreadsheet, pandas or numpy.savetxt writes it. Exact as far as ids go."""
    if word.isdigit():
        return int(word.lstrip(b"0")[:11] or 0)
    if found := _QUOTED_OR_POINTED.fullmatch(word):
        return _number(found[1] or found[2])
    if found := _SCIENTIFIC.fullmatch(word):
        places = int(found[3])
        if len(found[2].rstrip(b"0")) <= places <= len(found[2]):
            return int(found[1] + found[2][:places])
    return None


def _id(word: bytes, number: int, path: Path) -> int:
    if (value := _number(word)) is not None and value < 2**31:
        return value
    if b"\0" in word:
        raise BadInput(f"{path} is not UTF-8 text: it is binary, or was saved as UTF-16.")
    # The message goes into a record, so it gives the place and never the word.
    raise BadInput(
        f"{path}: word {number:,} is not a token id. If the file is text, name a tokenizer."
    )


def _whole_numbers(path: Path) -> Iterator[bytes]:
    """Blocks of the file that do not end inside a number."""
    try:
        with path.open("rb") as file:
            carried = file.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
            while len(carried) < _BLOCK_BYTES and (block := file.read(_BLOCK_BYTES)):
                block = carried + block
                whole = block.rstrip(_IN_A_WORD)
                carried = block[len(whole) :]
                yield whole
            if len(carried) >= _BLOCK_BYTES:
                raise BadInput(
                    f"{path} holds a number longer than the limit of {_BLOCK_BYTES >> 20} MiB"
                )
            yield carried + b" "
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}") from error
