"""A model's own tokenizer, without its weights."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from quantledger.errors import BadInput
from quantledger.runners.engine.capi import Tokens, Weights


def checked_tokens(tokens: ArrayLike, vocabulary_size: int, model: Path) -> Tokens:
    """The ids as int32. One that the model lacks would crash the engine, or wrap around."""
    ids = np.asarray(tokens)
    outside = ids[(ids < 0) | (ids >= vocabulary_size)]
    if outside.size:
        raise BadInput(
            f"Token id {outside[0]} is outside the vocabulary of {model}, "
            f"which has {vocabulary_size} tokens"
        )
    return ids.astype(np.int32, copy=False)


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._weights = Weights(path, vocabulary_only=True)
        if not self._weights.has_tokenizer:
            raise BadInput(f"{path} holds no tokenizer")
        self.size = self._weights.vocabulary_size
        self.bos = self._weights.bos
        """The token that the model expects first; None if it adds none."""

    def encode(self, text: str) -> Tokens:
        """Without BOS. Chat markers in the text become their special tokens."""
        return self._weights.tokenize(text.encode())

    def opening(self, text: str) -> list[int]:
        """As the start of a sequence: with BOS, if the model expects it."""
        return [*([] if self.bos is None else [self.bos]), *self.encode(text).tolist()]

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Special tokens are spelled out."""
        return self._weights.piece(self._checked(token))

    def ends_turn(self, token: int) -> bool:
        return self._weights.ends_turn(self._checked(token))

    def chat_prompt(self, message: str) -> str | None:
        """A user's message in the model's chat format, up to where the reply starts.

        None if the model has no template, or one of a family that the engine does not know.
        """
        prompt = self._weights.chat_prompt(message.encode())
        return None if prompt is None else prompt.decode()

    def _checked(self, token: int) -> int:
        return int(checked_tokens([token], self.size, self.path)[0])
