"""Prompts that no cache has seen: a nonce, common words, and the opening of a long story."""

import hashlib
import random
from dataclasses import dataclass

from quantledger.runners.sweep.streams import TokenCounter

_WORDS = (
    "time year people way day man thing woman life child world school state family group country"
    " hand part place case week system work night point home water room mother area money story"
    " month book eye job word side kind head house friend father power hour game line end law car"
    " city name team idea body back face level door art war party result change morning reason"
)
# A question would be answered and end early, and a list would flatter speculative decoding.
_OPENING = "\n\nA long story\n\nOnce upon a time,"
_FITTING_ROUNDS = 6


@dataclass(frozen=True)
class Prompt:
    head: str
    """The shared prefix, if any, and the stream's nonce: all that a cache may fairly hold."""
    body: str

    @property
    def text(self) -> str:
        return self.head + self.body


def nonce(sweep_id: str, *place: object) -> str:
    return hashlib.sha256(repr((sweep_id, *place)).encode()).hexdigest()[:12]


def shared_prefix(sweep_id: str, place: object, tokens: int, counter: TokenCounter | None) -> str:
    if not tokens:
        return ""
    start = nonce(sweep_id, place)
    return start + _filler(start, "\n", tokens, counter)


def prompt(
    sweep_id: str, place: object, tokens: int, prefix: str, counter: TokenCounter | None
) -> Prompt:
    """`tokens` long after the prefix, as nearly as whole words allow."""
    start = nonce(sweep_id, place)
    wanted = tokens - (counter.added if counter else 0)
    return Prompt(prefix + start, _filler(start, _OPENING, wanted, counter))


def _filler(start: str, ending: str, tokens: int, counter: TokenCounter | None) -> str:
    """What follows `start` to make up the tokens. With no tokenizer, a word stands for one."""
    words = random.Random(start).choices(_WORDS.split(), k=tokens)

    def text(count: int) -> str:
        return " ".join(["", *words[:count]]) + ending

    if counter is None:
        return text(max(tokens - len((start + ending).split()), 0))
    fixed = counter.count(start + ending)
    count = max(tokens - fixed, 0)
    for _ in range(_FITTING_ROUNDS):
        taken = counter.count(start + text(count)) - fixed if count else 0
        if taken <= 0 or (better := round(count * (tokens - fixed) / taken)) == count:
            break
        count = better
    return text(count)
