"""Stored reference logits: hidden states and the head where those reproduce them, else in full.

Hidden states are never trusted on the strength of an architecture's name. A wrong head shows in
every row, and a wrong state in every column. So the first rows are rebuilt and compared with the
engine's over the whole vocabulary, and every later row over a block of it.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quantledger.errors import BadInput, Refused
from quantledger.formats.array_file import ArrayFile, ArrayWriter, Layout
from quantledger.formats.ggml_types import type_name
from quantledger.formats.gguf_header import read_tensors
from quantledger.formats.vocabulary import vocabulary_digest
from quantledger.formats.windows import WindowSet
from quantledger.kernels.divergence import compare_rows
from quantledger.schemas import base
from quantledger.schemas.metrics import ReferenceMetrics
from quantledger.stages.base import Job
from quantledger.stages.measuring.forward import LogitChunk, StatesTap, engine_logits
from quantledger.stages.measuring.head import ROUNDINGS, Floats, Head, HeadShape, possible_heads

if TYPE_CHECKING:
    from quantledger.runners.engine import Model

REPRODUCTION_KLD = 1e-8
"""The most that any rebuilt row may diverge from the engine's."""
_TRIAL_ROWS = 16


class Description(base.Model):
    windows_sha256: base.Sha256
    vocabulary: base.Sha256
    plain_weights: bool
    head: HeadShape | None = None


class _NotCompact(Exception):
    """Its text says why the logits are stored in full."""


class Reference:
    def __init__(self, path: Path, threads: int) -> None:
        self._file = file = ArrayFile(path, Description, "reference logits")
        self.needs_plain_weights = file.description.plain_weights
        """The reference's quantized weights were not repacked. Repacking changes the rounding, so
        a candidate must do without it too, or equal weights would seem to diverge."""
        self._head = None
        if shape := file.description.head:
            bias = file.read("bias") if shape.has_bias else None
            self._head = Head(lambda rows: file.read("head", rows), bias, shape, threads)

    def require_binding(self, windows_sha256: str, candidate: Path) -> None:
        path, description = self._file.path, self._file.description
        if description.windows_sha256 != windows_sha256:
            raise Refused(
                f"{path} holds logits for other windows: sha256:{description.windows_sha256[:8]}…, "
                f"not sha256:{windows_sha256[:8]}…"
            )
        if description.vocabulary != vocabulary_digest(candidate):
            raise BadInput(f"{candidate} has another vocabulary than the reference in {path}")

    def logits(self, rows: slice) -> Floats:
        """Valid until the next call."""
        if self._head is None:
            return self._file.read("logits", rows)
        return self._head.logits(self._file.read("states", rows))

    def identical_rows(self, rows: slice, logits: Floats, kld: NDArray[np.float64]) -> list[int]:
        """Those of a candidate's rows that are, bit for bit, what the reference's engine gave.

        Their `kld` from the rebuilt rows is only the rounding of the rebuilding.
        """
        close = np.flatnonzero(kld <= 100 * REPRODUCTION_KLD).tolist()
        if self._head is None or not close:
            return []
        checksums = self._file.read("checksums", rows)
        return [row for row in close if zlib.crc32(logits[row].data) == checksums[row]]


def write_reference(
    job: Job, model: "Model", window_set: WindowSet, windows_sha256: str
) -> ReferenceMetrics:
    types = {type_name(tensor.type_id) for tensor in read_tensors(model.path).values()}
    description = Description(
        windows_sha256=windows_sha256,
        vocabulary=vocabulary_digest(model.path),
        plain_weights=not types <= {"F32", "F16", "BF16"},
    )
    tap, shape = StatesTap(), (window_set.rows, model.vocabulary_size)
    try:
        chunks = engine_logits(model, window_set, job.progress, tap)
        error = _write_states(job, description, chunks, tap, model.path, window_set.rows)
    except _NotCompact as reason:
        why = str(reason)
    else:
        return _metrics(job.output, shape, error, None)
    # Outside the handler, whose traceback keeps the first pass's context alive.
    job.output.unlink(missing_ok=True)
    chunks = engine_logits(model, window_set, job.progress, tap)
    return write_logits(job.output, description, chunks, shape, why)


def write_logits(
    path: Path,
    description: Description,
    chunks: Iterator[LogitChunk],
    shape: tuple[int, int],
    why: str,
) -> ReferenceMetrics:
    with ArrayWriter(path, description, {"logits": (np.float32, shape)}) as writer:
        for chunk in chunks:
            writer.append("logits", chunk.logits)
    return _metrics(path, shape, None, why)


def _metrics(
    path: Path, shape: tuple[int, int], error: float | None, why_logits: str | None
) -> ReferenceMetrics:
    return ReferenceMetrics(
        tokens=shape[0],
        vocabulary=shape[1],
        storage="logits" if why_logits else "hidden states",
        size=path.stat().st_size,
        reproduction_kld=error,
        why_logits=why_logits,
    )


def _write_states(
    job: Job,
    description: Description,
    chunks: Iterator[LogitChunk],
    tap: StatesTap,
    model: Path,
    rows: int,
) -> float:
    """Returns the largest divergence of a rebuilt row."""
    worst, writer = 0.0, None
    with ExitStack() as stack:
        for number, chunk in enumerate(chunks):
            if tap.states is None or len(tap.states) != len(chunk.logits):
                raise _NotCompact("the engine does not show this model's final hidden states")
            if writer is None:
                head, rounding = _best_head(model, tap.states, chunk, job.threads)
                writer = stack.enter_context(_start(job.output, description, head, rows))
            states = rounding(tap.states)
            block = head.blocks[number % len(head.blocks)] if number else None
            error = _rebuilding_error(head, states, chunk, job.threads, block)
            if not error <= REPRODUCTION_KLD:
                raise _NotCompact(f"a row rebuilt from hidden states diverged by {error:.1e}")
            worst = max(worst, error)
            writer.append("states", states)
            writer.append("checksums", np.array([zlib.crc32(row.data) for row in chunk.logits]))
    return worst


def _best_head(
    model: Path, states: Floats, chunk: LogitChunk, threads: int
) -> tuple[Head, Callable[[Floats], Floats]]:
    """The first head and rounding that reproduce a few rows to well within the limit."""
    for head in possible_heads(model, threads):
        if (head.shape.vocabulary, head.shape.width) == (chunk.logits.shape[1], states.shape[1]):
            for rounding in ROUNDINGS:
                trial = rounding(states[:_TRIAL_ROWS])
                if _rebuilding_error(head, trial, chunk, threads) <= REPRODUCTION_KLD / 100:
                    return head, rounding
    raise _NotCompact("the output head does not reproduce the engine's logits")


def _rebuilding_error(
    head: Head, states: Floats, chunk: LogitChunk, threads: int, block: slice | None = None
) -> float:
    part = np.s_[: len(states), block or slice(None)]
    rebuilt = head.logits(states, [block] if block else None)
    targets = np.zeros(len(states), np.int32)
    return float(compare_rows(rebuilt[part], chunk.logits[part], targets, threads)["kld"].max())


def _start(path: Path, description: Description, head: Head, rows: int) -> ArrayWriter:
    packed = head.packed(slice(None))
    layouts: dict[str, Layout] = {
        "states": (np.float32, (rows, head.shape.width)),
        "checksums": (np.uint32, (rows,)),
        "head": (np.uint8, packed.shape),
    }
    if head.bias is not None:
        layouts["bias"] = (np.float32, head.bias.shape)
    writer = ArrayWriter(path, description.model_copy(update={"head": head.shape}), layouts)
    writer.append("head", packed)
    if head.bias is not None:
        writer.append("bias", head.bias)
    return writer
