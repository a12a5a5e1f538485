"""Running a model: logits for chosen positions, and many sequences in one batch."""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.gguf_header import read_tensors
from quantledger.runners import MAX_SEQUENCES
from quantledger.runners.engine import capi
from quantledger.runners.engine.capi import Floats, Tokens
from quantledger.runners.engine.tap import Finished, GuardedTap, Tap
from quantledger.runners.engine.tokenizer import checked_tokens
from quantledger.schemas.engine import EngineSettings

BATCH = 512
GPU_SHARE = 0.75
"""Of the GPU's memory that weights may take. The rest is for the cache and the work."""


class Model:
    """A model file that the engine accepts. Its weights are mapped when a context needs them."""

    def __init__(self, path: Path, settings: EngineSettings, threads: int) -> None:
        self.path, self.settings, self.threads = path, settings, threads
        outline = capi.Weights(path, dry=True)
        outline.close()
        self.vocabulary_size = outline.vocabulary_size
        self.trained_length = outline.trained_length
        fits = outline.size <= GPU_SHARE * capi.gpu_memory()
        self.gpu_layers = 0 if settings.gpu_layers < 0 and not fits else settings.gpu_layers
        """As applied. A GPU pins what it is given, so a model too large stays mapped on the CPU."""
        self._weights: dict[bool, capi.Weights] = {}
        self._open = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def context(
        self,
        *,
        tokens: int,
        sequences: int = 1,
        outputs: int,
        tap: Tap | None = None,
        batch: int | None = None,
    ) -> "Context":
        """Room for `tokens` in all, shared equally by the sequences, and `outputs` logit rows.

        `batch` tokens are computed at once: by default all, or 512 of one untapped sequence.
        """
        length = -(-tokens // sequences)
        if not 1 <= sequences <= MAX_SEQUENCES:
            raise BadInput(f"The engine takes 1 to {MAX_SEQUENCES} sequences, not {sequences}")
        # Rotary positions only get worse past the trained length. A table of them would abort.
        if length > self.trained_length and "position_embd.weight" in read_tensors(self.path):
            raise BadInput(
                f"{self.path} knows {self.trained_length} positions, but a window has {length}"
            )
        if batch is None:
            batch = tokens if tap is not None or sequences > 1 else min(tokens, BATCH)
        repack = tap is None  # repacked weights are faster, but cannot be read back
        if repack not in self._weights:
            weights = capi.Weights(self.path, gpu_layers=self.gpu_layers, repack=repack)
            self._open.callback(weights.close)
            self._weights[repack] = weights
        guard = None if tap is None else GuardedTap(tap)
        outputs = max(min(outputs, batch), sequences)
        try:
            session = capi.Session(
                self._weights[repack],
                cells=length * sequences,
                batch=batch,
                sequences=sequences,
                outputs=outputs,
                threads=self.threads,
                flash_attention=self.settings.flash_attention,
                callback=guard,
            )
        except capi.EngineError as error:
            raise StageFailed(
                f"The engine cannot make room for {tokens} tokens of {self.path}: {error}"
            ) from None
        self._open.callback(session.close)
        if not session.predicts:
            raise BadInput(
                f"{self.path} does not predict each token from the earlier ones alone. "
                "Embedding, diffusion and encoder models cannot be run."
            )
        return Context(self, session, guard, length, batch, outputs)


class Context:
    """A cache and the buffers to fill it. Logits are valid until the next call."""

    def __init__(
        self,
        model: Model,
        session: capi.Session,
        guard: GuardedTap | None,
        length: int,
        batch: int,
        outputs: int,
    ) -> None:
        self._model, self._session, self._guard = model, session, guard
        self._length, self._batch, self._outputs = length, batch, outputs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def forget(self, sequence: int, keep: int = 0) -> int:
        """Return how many of its first tokens stay in the cache: `keep`, or else none."""
        return self._session.forget(sequence, keep)

    def logits(self, tokens: ArrayLike, first: int) -> Iterator[Floats]:
        """From a cleared cache, the rows that predict `tokens[first:]`, some at a time."""
        ids = self._checked(tokens)[:-1]
        if not 1 <= first <= ids.size:
            raise ValueError(f"token {first} of {ids.size + 1} cannot be predicted")
        self._session.forget()
        start = 0
        while start < ids.size:
            end = min(start + self._batch, max(start, first - 1) + self._outputs, ids.size)
            positions = np.arange(start, end, dtype=np.int32)
            rows = self.decode(
                ids[start:end], positions, np.zeros_like(positions), positions >= first - 1
            )
            if rows.size:
                yield rows
            start = end

    def run_together(self, windows: Tokens, wanted: NDArray[np.bool_]) -> Floats:
        """From a cleared cache, run (sequences, length) tokens as one micro-batch.

        A tap sees one row per token, window after window. Near the end of the last layer only the
        `wanted` rows remain, and their logits are returned.
        """
        sequences, positions = np.indices(windows.shape, np.int32).reshape(2, -1)
        self._session.forget()
        return self.decode(windows.ravel(), positions, sequences, wanted.ravel())

    def decode(
        self, tokens: Tokens, positions: Tokens, sequences: Tokens, wanted: NDArray[np.bool_]
    ) -> Floats:
        """Add tokens to the cache, and give the logits of the wanted ones. The arrays are flat."""
        ids = self._checked(tokens)
        if not ids.size == positions.size == sequences.size == wanted.size:
            raise ValueError("each token needs a position, a sequence and a flag")
        for what, asked, room in (
            ("tokens at once", ids.size, self._batch),
            ("rows of logits", wanted.sum(), self._outputs),
            ("tokens in a sequence", positions.max() + 1, self._length),
        ):
            if asked > room:
                raise ValueError(f"{asked} {what} in a context that was made for {room}")
        watch = self._guard.watching(ids, self._session.abort) if self._guard else nullcontext()
        with suppress(Finished), watch:
            return self._session.decode(ids, positions, sequences, wanted)
        return np.empty((0, self._model.vocabulary_size), np.float32)

    def _checked(self, tokens: ArrayLike) -> Tokens:
        return checked_tokens(tokens, self._model.vocabulary_size, self._model.path)
