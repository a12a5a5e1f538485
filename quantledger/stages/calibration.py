"""The token windows that importance matrices and healing are fitted to."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from quantledger.errors import BadInput
from quantledger.formats.token_ids import Tokens
from quantledger.stages.measuring.corpus import token_documents
from quantledger.stages.measuring.selection import evenly_spaced, fair_shares

if TYPE_CHECKING:
    from quantledger.runners.engine import Tokenizer


def calibration_windows(
    paths: Sequence[Path], tokenizer: "Tokenizer", length: int, count: int | None
) -> Tokens:
    """Up to `count` windows, as (windows, length); all that fit if `count` is None.

    Each file gets an equal share, because narrow calibration overfits, and its windows are evenly
    spaced over its documents. None spans two documents or overlaps another. Each starts with
    the model's BOS, if it has one.
    """
    by_file: dict[tuple[int, str], list[Tokens]] = defaultdict(list)
    longest = 0
    for index, path in enumerate(paths):
        for document in token_documents(path, tokenizer):
            tokens = document.tokens()
            longest = max(longest, len(tokens))
            whole = tokens[: len(tokens) - len(tokens) % length]
            by_file[index, document.domain].extend(whole.reshape(-1, length))
    if longest < length:
        raise BadInput(
            f"{', '.join(map(str, paths))} is too short to calibrate on: one window takes "
            f"{length} tokens, and the longest document has {longest}"
        )
    shares = fair_shares([len(windows) for windows in by_file.values()], count)
    chosen = np.stack(
        [
            window
            for windows, share in zip(by_file.values(), shares, strict=True)
            for window in evenly_spaced(windows, share)
        ]
    )
    if tokenizer.bos is not None:
        chosen[:, 0] = tokenizer.bos
    return chosen
