"""Documents from a text file, a JSONL file, or a folder of them.

A single file is told apart and named by its content alone, because only its bytes are in a key.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TextIO

from pydantic import BaseModel, StringConstraints, ValidationError

from quantledger.errors import BadInput
from quantledger.formats.parse_limits import require_few_values
from quantledger.formats.strict_json import MAX_VALUES, VALUE_MARKS
from quantledger.schemas.base import Many
from quantledger.schemas.explain import explain

SINGLE_FILE_DOMAIN = "text"
_BLOCK_CHARACTERS = 1 << 16
_LONGEST_RECORD = 1 << 26
_LONGEST_RUN = 1 << 24
"""Without a word's end in it. The tokenizer has to take such a run whole."""
_WORD_END = re.compile(r"\S\s")
_JSON_RECORDS = re.compile(r'\[\s*\{\s*"|\{\s*(?=").*"(?:text|messages)"\s*:\s*["\[]', re.DOTALL)


class Message(BaseModel):
    role: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
    content: str


class _Record(BaseModel):
    text: str | None = None
    messages: Many[Message] | None = None


@dataclass(frozen=True)
class Document:
    """A plain file, a JSONL record's text, or a JSONL record's chat messages."""

    name: str
    domain: str
    path: Path
    record_text: str | None = None
    messages: list[Message] | None = None

    def blocks(self) -> Iterator[str]:
        """The text in pieces, so that a large file is never held whole. Empty for a chat."""
        run = 0
        for block in self._blocks():
            run = 0 if _WORD_END.search(block) else run + len(block)
            _require_short_run(run, self.path)
            yield block

    def _blocks(self) -> Iterator[str]:
        if self.record_text is not None:
            for start in range(0, len(self.record_text), _BLOCK_CHARACTERS):
                yield self.record_text[start : start + _BLOCK_CHARACTERS]
        elif self.is_plain:
            yield from _plain_blocks(self.path)

    @property
    def is_plain(self) -> bool:
        return self.record_text is None and self.messages is None


def read_documents(path: Path) -> Iterator[Document]:
    """A plain file is one document, and each JSONL record is one. Each file is one domain."""
    for domain, file in domain_files(path).items():
        if _holds_records(file):
            yield from _records(file, domain)
        else:
            yield Document(domain, domain, file)


def domain_files(path: Path) -> dict[str, Path]:
    """The file, or a folder's files in order of name without the hidden ones, by domain."""
    if not path.is_dir():
        return {SINGLE_FILE_DOMAIN: path}
    files: list[Path] = []
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(folder, name).relative_to(path) for name in names if name[0] != "."]
    if not files:
        raise BadInput(f"{path} is a folder with no files in it")
    claims = Counter(name for file in files for name in {file, file.with_suffix("")})
    return {
        (file if claims[file.with_suffix("")] > 1 else file.with_suffix("")).as_posix(): path / file
        for file in sorted(files, key=Path.as_posix)
    }


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text ({error.reason})") from error
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}") from error


def _plain_blocks(path: Path) -> Iterator[str]:
    """Without the newlines that end the file, which editors add and remove unasked."""
    held_newlines = 0
    with _opened(path) as file:
        while block := file.read(_BLOCK_CHARACTERS):
            if body := block.rstrip("\n"):
                yield "\n" * held_newlines + body
                held_newlines = 0
            held_newlines += len(block) - len(body)
            _require_short_run(held_newlines, path)


def _require_short_run(characters: int, path: Path) -> None:
    if characters > _LONGEST_RUN:
        raise BadInput(
            f"{path} has a word or a blank stretch longer than the limit of"
            f" {_LONGEST_RUN:,} characters"
        )


def _holds_records(path: Path) -> bool:
    """Whether the first line that is not blank is a record."""
    with _opened(path) as file:
        blank = 0
        while (block := file.read(_BLOCK_CHARACTERS)).isspace():
            blank += len(block)
            _require_short_run(blank, path)
        if not (opening := block.lstrip()):
            raise BadInput(f"{path} is empty")
        start = opening[0]
        opening += file.readline(_LONGEST_RECORD if start == "{" else _BLOCK_CHARACTERS)
    line = opening.partition("\n")[0]
    try:
        _parse_record(line, f"{path}, first record")
    except BadInput:
        # The suffix never changes how a file is read, but it shows what was meant.
        if path.suffix.lower() == ".jsonl":
            raise
        if _JSON_RECORDS.match(opening, 0, 2 * _BLOCK_CHARACTERS) or (
            start,
            path.suffix.lower(),
        ) == ("[", ".json"):
            raise BadInput(
                f"{path} is JSON, but not JSONL, and its escapes would be read as text."
                ' Write one {"text": ...} or {"messages": [...]} on each line.'
            ) from None
        return False
    return True


def _records(path: Path, domain: str) -> Iterator[Document]:
    count = 0
    with _opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_RECORD), ""), 1):
            if not line.isspace():
                count += 1
                record = _parse_record(line, f"{path}, line {number}")
                if record.text and record.messages:
                    raise BadInput(
                        f'{path}, line {number} has both "text" and "messages". Keep one of them.'
                    )
                text = None if record.messages else record.text
                yield Document(f"{domain}:{count}", domain, path, text, record.messages or None)


def _parse_record(line: str, place: str) -> _Record:
    if len(line) >= _LONGEST_RECORD:
        raise BadInput(f"{place} is longer than the limit of {_LONGEST_RECORD:,} characters")
    require_few_values(line, VALUE_MARKS, MAX_VALUES, place)
    try:
        record = _Record.model_validate_json(line.rstrip("\n"))
    except ValidationError as error:
        # The parser sees one line, and would call every line the first.
        cause = explain(error, _Record).replace("line 1 column", "column")
        form = "" if line.lstrip().startswith("{") else " JSONL has one {object} on each line."
        raise BadInput(f"{place}: {cause}{form}") from error
    if record.text is None and not record.messages:
        raise BadInput(f'{place} has neither "text" nor "messages"')
    return record
