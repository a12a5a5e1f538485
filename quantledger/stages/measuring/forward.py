"""Logits for the scored positions of each window, a bounded number of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quantledger.errors import StageFailed
from quantledger.formats.token_ids import Tokens
from quantledger.formats.windows import Window, WindowSet
from quantledger.stages.base import Progress
from quantledger.stages.measuring.faults import require_usable

if TYPE_CHECKING:
    from quantledger.runners.engine import Model, Node

BATCH = 512
LOGITS_AT_ONCE = 1 << 26


@dataclass(frozen=True)
class LogitChunk:
    """Rows that predict `tokens[position:]`. Any engine that yields these can be scored."""

    window: Window
    tokens: Tokens
    position: int
    logits: NDArray[np.float32]
    """Valid until the next chunk."""

    @property
    def targets(self) -> Tokens:
        return self.tokens[self.position : self.position + len(self.logits)]

    @property
    def place(self) -> str:
        return f"window {self.window.name}, position"


class StatesTap:
    """Keeps the latest final hidden states, which are what the output head multiplies."""

    def __init__(self) -> None:
        self.states: NDArray[np.float32] | None = None

    def wants(self, node: "Node") -> bool:
        return node.name == "result_norm"

    def visit(self, node: "Node") -> None:
        self.states = node.read().reshape(-1, node.shape[-1]).astype(np.float32)


def rows_at_once(vocabulary_size: int) -> int:
    return max(LOGITS_AT_ONCE // vocabulary_size, 1)


def engine_logits(
    model: "Model", window_set: WindowSet, progress: Progress, tap: StatesTap | None
) -> Iterator[LogitChunk]:
    """The batches depend on the windows and the vocabulary alone, so all models share them."""
    longest = max(window.length for window in window_set.windows)
    window_set.require_predictions()
    most_rows = max(len(window.predicted) for window in window_set.windows)
    outputs = min(most_rows, rows_at_once(model.vocabulary_size))
    done = 0
    with model.context(
        tokens=longest, outputs=outputs, tap=tap, batch=min(longest, BATCH)
    ) as context:
        for window, tokens in window_set:
            position = window.predicted.start
            for logits in context.logits(tokens, position):
                chunk = LogitChunk(window, tokens, position, logits)
                require_usable(logits, f"{model.path}, {chunk.place}", position, StageFailed)
                yield chunk
                position += len(logits)
                progress(done + position, len(window_set.tokens))
            done += window.length
