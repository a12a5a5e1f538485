"""Watching, and changing, the tensors of a graph while the engine runs it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from quantledger.errors import StageFailed
from quantledger.runners.engine.capi import EngineError, Node, Tokens


class Tap(Protocol):
    def wants(self, node: Node) -> bool:
        """Asked in graph order, before the node is computed: look at names and shapes only.

        To fill a wanted node yourself in `visit`, clear its `is_computed` here.
        """

    def visit(self, node: Node) -> None:
        """Called once a wanted node is computed, before any later one is."""


class Finished(Exception):
    """A tap raises this to skip the rest of the graph. The run then yields no logits."""


class GuardedTap:
    """Stands between a tap and the engine, which would swallow the tap's exceptions."""

    def __init__(self, tap: Tap) -> None:
        self._tap = tap
        self._raised: BaseException | None = None
        self._expected: Tokens | None = None
        self._abort: Callable[[], None] | None = None

    @contextmanager
    def watching(self, tokens: Tokens, abort: Callable[[], None]) -> Iterator[None]:
        """Around one decode of `tokens`. Raises whatever the tap raised meanwhile."""
        self._raised, self._expected, self._abort = None, tokens, abort
        try:
            yield
        except EngineError:
            if self._raised is None:
                raise
        finally:
            self._abort = None
        if self._raised is not None:
            raise self._raised

    def __call__(self, node: Node, asking: bool) -> bool:
        # After a visit the answer is always True. False would skip only the rest of this split of
        # the graph, and later splits would then index with garbage.
        if not asking:
            node.is_computed = True  # A tap may have cleared it, and graphs are reused.
        if self._abort is not None and self._raised is None and node.is_computed:
            try:
                if asking:
                    self._check_batch(node)
                    return bool(self._tap.wants(node))
                self._tap.visit(node)
            except BaseException as raised:
                self._raised = raised
                self._abort()
        return not asking

    def _check_batch(self, node: Node) -> None:
        """A tap tells tokens apart by their row, so the engine must not have cut or sorted them."""
        if self._expected is None:
            return
        for source in node.sources:
            if source.name == "inp_tokens":
                if not np.array_equal(source.read().ravel(), self._expected):
                    raise StageFailed(
                        f"The engine did not run these {self._expected.size} tokens as one batch "
                        "in their order, so this model's graph cannot be tapped"
                    )
                self._expected = None
                return
