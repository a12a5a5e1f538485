"""Continues one prompt, and scores how much the continuation repeats itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Protocol

import numpy as np

from quantledger.errors import StageFailed

if TYPE_CHECKING:
    from quantledger.runners.engine import Model, Tokenizer


class Decoding(Protocol):
    @property
    def top(self) -> int: ...
    @property
    def tokens(self) -> int: ...
    @property
    def temperature(self) -> float: ...
    @property
    def seed(self) -> int: ...


@dataclass(frozen=True)
class Continuation:
    likeliest: dict[int, float]
    """The top tokens that could follow the prompt, with their probabilities."""
    tokens: list[int]
    """Without the one that ends the turn."""

    def shared_start(self, other: "Continuation") -> int:
        agreeing = (a == b for a, b in zip(self.tokens, other.tokens, strict=False))
        return sum(takewhile(bool, agreeing))


def generate(
    model: "Model", tokenizer: "Tokenizer", prompt: list[int], decoding: Decoding
) -> Continuation:
    """Every model draws the same noise at the same step, so only its logits set it apart."""
    rng = np.random.default_rng(decoding.seed)
    likeliest: dict[int, float] = {}
    tokens: list[int] = []
    with model.context(tokens=len(prompt) + decoding.tokens, outputs=1) as context:
        (rows,) = context.logits([*prompt, 0], len(prompt))
        while True:
            logits = rows[0].astype(np.float64)
            if not np.isfinite(logits.max()):
                raise StageFailed(
                    f"{model.path} gave logits that are not finite after {len(tokens)} new tokens"
                )
            if not tokens:
                weights = np.exp(logits - logits.max())
                top = np.argsort(-weights, kind="stable")[: decoding.top]
                likeliest = dict(zip(top.tolist(), weights[top] / weights.sum(), strict=True))
            noise = rng.gumbel(size=logits.size)
            scores = logits + decoding.temperature * noise
            token = int(np.where(scores == scores.max(), noise, -np.inf).argmax())
            if tokenizer.ends_turn(token):
                break
            tokens.append(token)
            if len(tokens) == decoding.tokens:
                break
            fed = np.array([[token], [len(prompt) + len(tokens) - 1], [0]], np.int32)
            rows = context.decode(fed[0], fed[1], fed[2], np.ones(1, bool))
    return Continuation(likeliest, tokens)


def loop_score(tokens: Sequence[int], n: int) -> float:
    """1 - distinct n-grams / all n-grams; 0 if there is none."""
    grams = [tuple(tokens[start : start + n]) for start in range(len(tokens) - n + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0
