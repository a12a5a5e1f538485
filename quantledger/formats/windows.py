"""The windows file: the exact tokens that are checked for overlap and then scored."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantledger.errors import BadInput
from quantledger.formats.array_file import ArrayFile, write_arrays
from quantledger.formats.token_ids import Tokens
from quantledger.formats.vocabulary import vocabulary_digest
from quantledger.schemas.base import Model, Sha256
from quantledger.schemas.metrics import WindowsMetrics


class Window(Model):
    """`length` tokens: `prompt` of context, then the scored span."""

    name: str
    domain: str
    length: int
    prompt: int

    @property
    def predicted(self) -> range:
        """The scored positions. Nothing predicts the very first token."""
        return range(max(self.prompt, 1), self.length)


class _Description(Model):
    vocabulary: Sha256 | None
    windows: list[Window]


@dataclass(frozen=True)
class WindowSet:
    windows: list[Window]
    tokens: Tokens
    """Of all the windows, end to end."""
    vocabulary: str | None
    """The digest of the tokenizer's vocabulary. None for bare token ids."""

    @classmethod
    def of(cls, cut: list[tuple[Window, Tokens]], vocabulary: str | None) -> "WindowSet":
        windows, tokens = zip(*cut, strict=True)
        return cls(list(windows), np.concatenate(tokens), vocabulary)

    @classmethod
    def read(cls, path: Path) -> "WindowSet":
        file = ArrayFile(path, _Description, "windows")
        return cls(file.description.windows, file.read("tokens"), file.description.vocabulary)

    def write(self, path: Path) -> None:
        description = _Description(vocabulary=self.vocabulary, windows=self.windows)
        write_arrays(path, description, {"tokens": self.tokens})

    def __iter__(self) -> Iterator[tuple[Window, Tokens]]:
        start = 0
        for window in self.windows:
            yield window, self.tokens[start : start + window.length]
            start += window.length

    @property
    def rows(self) -> int:
        """Of logits, over all the windows."""
        return sum(len(window.predicted) for window in self.windows)

    def require_vocabulary(self, model: Path) -> None:
        if self.vocabulary not in (None, vocabulary_digest(model)):
            raise BadInput(f"{model} has another vocabulary than the one that made the windows")

    def require_predictions(self) -> None:
        for window in self.windows:
            if not window.predicted:
                raise BadInput(f"The window {window.name} has one token, so nothing predicts it")

    def metrics(self) -> WindowsMetrics:
        return WindowsMetrics(
            windows=len(self.windows),
            tokens=len(self.tokens),
            scored_tokens=self.rows,
            domains=Counter(window.domain for window in self.windows),
            chat_markers="special tokens" if self.vocabulary else None,
        )
