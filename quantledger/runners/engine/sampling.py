"""Sampling many conversations at once. One token costs nearly as much as a batch of them."""

from collections.abc import Callable, Iterator

import numpy as np

from quantledger.errors import StageFailed
from quantledger.runners.engine.capi import Floats, Tokens
from quantledger.runners.engine.model import Model
from quantledger.runners.engine.tokenizer import Tokenizer

CONVERSATION_TOKENS = 256
MOST_LANES = 32
TOP_K = 40


class Sampler:
    """Draws from the model's `TOP_K` likeliest tokens. `on_tokens` is told how many were added."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        rng: np.random.Generator,
        temperature: float,
        on_tokens: Callable[[int], None],
    ) -> None:
        self._model, self._tokenizer, self._rng = model, tokenizer, rng
        self._temperature, self._on_tokens = temperature, on_tokens

    def conversations(self, prompts: Iterator[str], expected_tokens: int) -> Iterator[str]:
        """Prompts with their replies, without end. Past `expected_tokens` they come slowly."""
        while True:
            needed = max(-(-expected_tokens // CONVERSATION_TOKENS), 1)
            # Some tokens are lost to cut prompts, and a spare lane costs less than another round.
            lanes = min(needed + 1 + needed // 16, MOST_LANES)
            expected_tokens -= lanes * CONVERSATION_TOKENS
            yield from map(self._text, self._round(prompts, lanes))

    def _round(self, prompts: Iterator[str], lanes: int) -> list[list[int]]:
        """Every step feeds one token of each lane, from its prompt or from its reply.

        A lane whose reply ends starts on the next prompt, so the batch is always full.
        """
        talks = [self._opening(next(prompts)) for _ in range(lanes)]
        positions, sequences = np.zeros(lanes, np.int32), np.arange(lanes, dtype=np.int32)
        finished = []
        room = lanes * CONVERSATION_TOKENS
        with self._model.context(tokens=room, sequences=lanes, outputs=lanes, batch=lanes) as run:
            for _ in range(CONVERSATION_TOKENS):
                fed = np.array([talk[at] for talk, at in zip(talks, positions, strict=True)])
                replying = positions + 1 == [len(talk) for talk in talks]
                drawn = self._draw(run.decode(fed, positions, sequences, replying))
                positions += 1
                for lane, token in zip(sequences[replying].tolist(), drawn.tolist(), strict=True):
                    talks[lane].append(token)
                    if self._tokenizer.ends_turn(token):
                        finished.append(talks[lane])
                        talks[lane], positions[lane] = self._opening(next(prompts)), 0
                        run.forget(lane)
                self._on_tokens(lanes)
        return finished + [
            talk for talk, at in zip(talks, positions, strict=True) if len(talk) == at + 1
        ]

    def _opening(self, prompt: str) -> list[int]:
        return self._tokenizer.opening(self._tokenizer.chat_prompt(prompt) or prompt + "\n")

    def _draw(self, logits: Floats) -> Tokens:
        if not np.isfinite(logits.max(axis=1)).all():
            raise StageFailed(f"{self._model.path} gave logits that are not finite")
        count = min(TOP_K, logits.shape[1])
        # Sorted, because the order that a partition leaves depends on the processor.
        likeliest = np.empty((len(logits), count), np.int32)
        for row, values in enumerate(logits):
            likeliest[row] = np.sort(np.argpartition(values, -count)[-count:])
        scores = np.take_along_axis(logits, likeliest, 1) / self._temperature
        winners = (scores + self._rng.gumbel(size=scores.shape)).argmax(axis=1)
        return np.asarray(likeliest[np.arange(len(logits)), winners], np.int32)

    def _text(self, talk: list[int]) -> str:
        pieces = map(self._tokenizer.piece, talk[self._tokenizer.bos is not None :])
        # A reply can be cut inside a character. Readers of text files take any line end for "\n".
        return "\n".join(b"".join(pieces).decode(errors="ignore").splitlines()) + "\n"
