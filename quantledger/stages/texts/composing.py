"""Joining passages into a text of a given size that shares no run of tokens with other text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantledger.errors import BadInput
from quantledger.formats.token_ids import Tokens
from quantledger.runners.engine import Tokenizer

RUN = 15
"""One less than the disjoint gate's 16, because any window may be given BOS as its first token."""
_MOST_DROPPED = 10
"""Times the size of the text, so that a source which only repeats the other text is given up."""


@dataclass(frozen=True)
class Composed:
    text: str
    tokens: int
    dropped: int


def compose(
    domain: str, passages: Iterator[str], size: int, tokenizer: Tokenizer, avoid: Sequence[Tokens]
) -> Composed:
    """At least `size` tokens, and less than one passage more. Runs across joins count too."""
    kept: list[str] = []
    drawn = drawn_tokens = 0
    while True:
        text = "".join(kept).rstrip("\n")  # as a reader of the file will see it
        tokens = tokenizer.encode(text)
        if shared := _sharing_passages(kept, tokens, tokenizer, avoid):
            kept = [passage for index, passage in enumerate(kept) if index not in shared]
            continue
        if len(tokens) >= size:
            return Composed(text + "\n", len(tokens), drawn - len(kept))
        enough = drawn_tokens + size - len(tokens)
        while drawn_tokens < enough:
            passage = next(passages, None)
            if passage is None or drawn_tokens > (1 + _MOST_DROPPED) * size + 4096:
                cause = " that are not also in the text to avoid" if avoid else ""
                raise BadInput(f"There are not {size} tokens of {domain} text to be had{cause}")
            kept.append(passage)
            drawn += 1
            drawn_tokens += len(tokenizer.encode(passage))


def _sharing_passages(
    passages: list[str], tokens: Tokens, tokenizer: Tokenizer, avoid: Sequence[Tokens]
) -> set[int]:
    """The passages in which the middle of a shared run lies."""
    if not avoid or len(tokens) < RUN:
        return set()
    from quantledger.kernels.ngrams import NOT_FOUND, NgramSet

    runs = NgramSet(tokens, np.arange(len(tokens) - RUN + 1), RUN)
    for document in avoid:
        runs.scan(document, 0)
    middles = np.flatnonzero(runs.first_seen() != NOT_FOUND) + RUN // 2
    token_ends = np.cumsum([len(tokenizer.piece(token)) for token in tokens])
    joins = np.cumsum([len(passage.encode()) for passage in passages[:-1]])
    return set(np.searchsorted(joins, token_ends[middles]).tolist())
