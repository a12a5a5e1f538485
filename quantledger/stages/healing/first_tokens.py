"""Turns the end of each window into more first tokens.

A model makes its first token an attention sink, which every later token leans on, and a few weights
exist only to do that. Where any token may come first, one in a window is too little to fit them to.
"""

import numpy as np

from quantledger.runners.engine import Node, Tap

ONE_IN = 16
"""Of this many tokens in a window, one becomes a first token."""
_ATTENTION = ("FLASH_ATTN_EXT", "SOFT_MAX")


class FirstTokens:
    """Wraps a tap, and masks attention so that each window's last tokens see only themselves."""

    def __init__(self, tap: Tap, length: int) -> None:
        self._tap, self._length = tap, length

    def wants(self, node: Node) -> bool:
        if node.op in _ATTENTION:
            # Each time, since a graph may have several masks, and a copy of each on a device.
            for source in node.sources:
                if source.op == "NONE" and "kq_mask" in source.name:
                    self._isolate(source)
        return self._tap.wants(node)

    def visit(self, node: Node) -> None:
        self._tap.visit(node)

    def _isolate(self, mask: Node) -> None:
        with mask.rewriting() as rows:
            by_window = rows.reshape(-1, self._length, rows.shape[1])
            for position in range(self._length - self._length // ONE_IN, self._length):
                by_window[:, position, :position] = -np.inf
