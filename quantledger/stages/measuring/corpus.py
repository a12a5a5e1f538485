"""Any calibration or evaluation data as token ids, one document at a time.

Calibration, evaluation and the overlap check all read through here, so they see the same tokens.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from quantledger.errors import BadInput
from quantledger.formats.text import domain_files, read_documents
from quantledger.formats.token_ids import MANIFEST, Tokens, looks_like_ids, read_ids, read_manifest
from quantledger.stages.measuring.tokenizers import Tokenizer

_WORD_END = re.compile(r"(?<=\S)\s")
_LEAD_CHARACTERS = 256
_CUTS_TO_TRY = 8


@dataclass(frozen=True)
class TokenDocument:
    name: str
    domain: str
    chunks: Iterable[Tokens]
    """Read once, on demand. Text starts with the model's BOS, if it has one."""
    turns: list[range] | None = None
    """For a chat, the assistant's tokens."""
    prompt: int | None = None
    """For a manifest's entry, which is one ready window, the length of its context."""

    def tokens(self, at_least: int | None = None) -> Tokens:
        """All of the tokens, or only as many chunks as make up `at_least`."""
        return _joined(self.chunks, at_least)


def _joined(chunks: Iterable[Tokens], at_least: int | None) -> Tokens:
    taken, total = [np.empty(0, np.int32)], 0
    for chunk in chunks:
        taken.append(chunk)
        total += len(chunk)
        if at_least is not None and total >= at_least:
            break
    return np.concatenate(taken)


def token_documents(path: Path, tokenizer: Tokenizer | None) -> Iterator[TokenDocument]:
    """Without a tokenizer, each file is one document of token ids."""
    if (path / MANIFEST).is_file():
        yield from _listed_documents(path, tokenizer)
    elif tokenizer is None:
        for domain, file in domain_files(path).items():
            yield TokenDocument(domain, domain, read_ids(file))
    else:
        chat_format = None
        for document in read_documents(path):
            if document.messages is None:
                chunks = encode_blocks(_not_ids(document.blocks(), document.path), tokenizer)
                yield TokenDocument(document.name, document.domain, chunks)
                continue
            from quantledger.stages.measuring.chat import ChatFormat

            chat_format = chat_format or ChatFormat(tokenizer)
            place = f"{document.path} ({document.name})"
            tokens, turns = chat_format.encode(document.messages, place)
            yield TokenDocument(document.name, document.domain, [tokens], turns)


def _not_ids(blocks: Iterable[str], path: Path) -> Iterator[str]:
    """Token ids read as text would give other tokens, and hide an overlap."""
    for index, block in enumerate(blocks):
        if index == 0 and looks_like_ids(block):
            raise BadInput(
                f"{path} holds only whole numbers. If they are token ids, set token_ids = true"
                f" or list the file in a {MANIFEST}. If it is text, start it with a word."
            )
        yield block


def encode_blocks(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Tokens]:
    """The tokens of the joined blocks, BOS first, without holding them all.

    Text is cut only where the tokenizer itself puts a boundary. Each piece is encoded behind the
    end of the one before, so that it is not treated as the start of a text.
    """
    if tokenizer.bos is not None:
        yield np.array([tokenizer.bos], np.int32)
    text, lead_tokens = "", 0
    for block in blocks:
        if text and (cut := _token_boundary(text, block, tokenizer)) is not None:
            yield tokenizer.encode(text + block[:cut])[lead_tokens:]
            text, block = (text + block[:cut])[-_LEAD_CHARACTERS:], block[cut:]
            lead_tokens = len(tokenizer.encode(text))
        text += block
    yield tokenizer.encode(text)[lead_tokens:]


def _token_boundary(before: str, block: str, tokenizer: Tokenizer) -> int | None:
    """An offset early in `block`, after a word, where what follows changes no earlier token."""
    word_ends = _WORD_END.finditer(block, 0, len(block) - _LEAD_CHARACTERS)
    for cut in (found.start() for found in islice(word_ends, _CUTS_TO_TRY)):
        lead = (before + block[:cut])[-_LEAD_CHARACTERS:]
        alone = tokenizer.encode(lead)
        followed = tokenizer.encode(lead + block[cut : cut + _LEAD_CHARACTERS])
        if np.array_equal(followed[: len(alone)], alone):
            return cut
    return None


def _listed_documents(folder: Path, tokenizer: Tokenizer | None) -> Iterator[TokenDocument]:
    for entry in read_manifest(folder):
        path = folder / f"{entry.name}.txt"
        length, chunks = entry.n_prompt + entry.n_gen, read_ids(path)
        tokens = _joined(chunks, at_least=length + 1)
        if len(tokens) != length:
            held = len(tokens) + sum(map(len, chunks))
            raise BadInput(
                f"{path} holds {held} ids, but {MANIFEST} gives n_prompt + n_gen = {length}"
            )
        if tokenizer is not None and tokens.max() >= tokenizer.size:
            raise BadInput(
                f"{path}: id number {tokens.argmax() + 1} is beyond the model's"
                f" {tokenizer.size} tokens"
            )
        yield TokenDocument(entry.name, entry.domain or entry.name, [tokens], prompt=entry.n_prompt)
