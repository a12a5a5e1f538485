"""Passages from what every Python has: its library's source, and the topics that pydoc shows.

Every document belongs to one side only, by a checksum of its name.
"""

import random
import re
import sys
import sysconfig
import zlib
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from pathlib import Path

PASSAGE_CHARACTERS = 900
_SMALLEST_MODULE = 10_000


def source_files() -> list[Path]:
    """All that the passages come from. They differ between versions of Python."""
    return [*_modules(), *_library().glob("pydoc_data/topics.py")]


def code_passages(side: int, rng: random.Random) -> Iterator[str]:
    modules = {path.stem: _paragraphs(path.read_text("utf-8")) for path in _modules()}
    return _passages(modules, side, rng)


def manual_passages(side: int, rng: random.Random) -> Iterator[str]:
    from pydoc_data.topics import topics

    # Long topics repeat the short ones. A paragraph stays with the shortest topic that has it.
    owners: dict[str, str] = {}
    for name in sorted(topics, key=lambda name: (len(topics[name]), name)):
        for paragraph in _paragraphs(topics[name]):
            owners.setdefault(paragraph, name)
    documents: dict[str, list[str]] = {}
    for paragraph, name in owners.items():
        documents.setdefault(name, []).append(paragraph)
    return _passages(documents, side, rng)


def _library() -> Path:
    return Path(sysconfig.get_path("stdlib"))


def _modules() -> list[Path]:
    return [
        path
        for path in _library().glob("[a-z]*.py")
        if path.stem in sys.stdlib_module_names and path.stat().st_size >= _SMALLEST_MODULE
    ]


def _paragraphs(text: str) -> list[str]:
    return re.split(r"\n{2,}", text.strip("\n"))


def _passages(documents: Mapping[str, list[str]], side: int, rng: random.Random) -> Iterator[str]:
    """One from each of this side's documents in turn, so that a short text draws on many."""
    names = sorted(name for name in documents if zlib.crc32(name.encode()) % 2 == side)
    rng.shuffle(names)
    piles = [list(_joined(documents[name])) for name in names]
    for pile in piles:
        rng.shuffle(pile)
    return (passage for turn in zip_longest(*piles) for passage in turn if passage)


def _joined(paragraphs: list[str]) -> Iterator[str]:
    """Runs of whole paragraphs, of between one half and one whole passage's length."""
    passage = ""
    for paragraph in paragraphs:
        if len(passage) + len(paragraph) > PASSAGE_CHARACTERS:
            if len(passage) >= PASSAGE_CHARACTERS // 2:
                yield passage
            passage = ""
        if len(paragraph) <= PASSAGE_CHARACTERS:
            passage += paragraph + "\n\n"
