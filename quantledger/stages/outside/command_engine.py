"""Runs a command engine on one window at a time, and reads the logits that it dumps."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.token_ids import Tokens
from quantledger.formats.vocabulary import vocabulary
from quantledger.formats.windows import Window, WindowSet
from quantledger.schemas.outside import PLACEHOLDER, CommandEngine
from quantledger.stages.base import Job
from quantledger.stages.measuring.faults import require_usable
from quantledger.stages.measuring.forward import LogitChunk, rows_at_once
from quantledger.stages.outside.alignment import Alignment
from quantledger.stages.outside.running import Ran, run_program

_STORED_AS = {"float32": "<f4", "float16": "<f2", "bfloat16": "<u2", "float64": "<f8"}


@dataclass(frozen=True)
class _Call:
    """What the engine is told, and where the scored rows then lie in its dump."""

    n_prompt: int
    rows: int
    first_scored_row: int


class EngineRunner:
    def __init__(self, engine: CommandEngine, job: Job, model: str, window_set: WindowSet) -> None:
        self._engine, self._job, self._window_set = engine, job, window_set
        self._model = job.paths[model]
        self._dump = job.scratch.absolute() / "logits.bin"
        self._dtype = np.dtype(_STORED_AS[engine.dump.dtype])
        self._name = Path(engine.argv[0]).name
        self._longest = max(window.length for window in window_set.windows)
        self.vocabulary_size = len(vocabulary(self._model))
        self.alignment = Alignment()

        window_set.require_vocabulary(self._model)
        window_set.require_predictions()
        if (highest := window_set.tokens.max()) >= self.vocabulary_size:
            raise BadInput(
                f"Token id {highest} is outside the vocabulary of {self._model}, "
                f"which has {self.vocabulary_size} tokens"
            )
        hashed = {member.name for member in job.artifacts[model].members}
        for suffix in engine.side:
            side = Path(f"{self._model}{suffix}")
            if side.exists() and side.name not in hashed:
                raise BadInput(
                    f"{self._name} reads {side}, which no digest covers. "
                    f'Declare it with side = ["{suffix}"] in the table of "{model}".'
                )

    def run(self, window: Window, tokens: Tokens) -> Ran:
        call = self._call(window)
        ids = self._dump.with_name("tokens.txt")
        ids.write_text(" ".join(map(str, tokens.tolist())) + "\n", encoding="ascii")
        self._dump.unlink(missing_ok=True)
        values = {
            "model": self._model,
            "tokens": ids,
            "logits": self._dump,
            "ctx": self._longest,
            "n_prompt": call.n_prompt,
            "n_gen": window.length - call.n_prompt,
            "threads": self._job.threads,
        }

        def filled(text: str) -> str:
            return PLACEHOLDER.sub(lambda found: str(values[found[1]]), text)

        program = self._engine.declared()
        argv, env = map(filled, program.argv), {k: filled(v) for k, v in program.env.items()}
        ran = run_program(program.model_copy(update={"argv": list(argv), "env": env}))
        if "logits" in self._engine.placeholders:
            self._require_size(window, call.rows)
        return ran

    def logits(self) -> Iterator[LogitChunk]:
        at_once = rows_at_once(self.vocabulary_size)
        for number, (window, tokens) in enumerate(self._window_set, 1):
            self.run(window, tokens)
            predicted, first = window.predicted, self._call(window).first_scored_row
            for done in range(0, len(predicted), at_once):
                logits = self._read(first + done, min(at_once, len(predicted) - done))
                chunk = LogitChunk(window, tokens, predicted.start + done, logits)
                place = f"{self._name} on {self._model}, {chunk.place}"
                require_usable(logits, place, chunk.position, StageFailed)
                self.alignment.add(chunk)
                yield chunk
            if self._engine.dump.check_alignment:
                self.alignment.require_aligned(self._name, self._engine.dump)
            self._job.progress(number, len(self._window_set.windows))

    def _call(self, window: Window) -> _Call:
        first, scored = window.predicted.start, len(window.predicted)
        match self._engine.dump.first_row:
            case "last-prompt":
                return _Call(first, scored, 0)
            case "first-generated":
                # Its prompt ends a token early, so that the same tokens are scored.
                return _Call(first - 1, scored + 1, 0)
            case "start":
                return _Call(first, window.length, first - 1)

    def _require_size(self, window: Window, rows: int) -> None:
        if not self._dump.is_file():
            raise StageFailed(f"{self._name} wrote no logits for the window {window.name}.")
        layout, size = self._engine.dump, self._dump.stat().st_size
        row_bytes = self.vocabulary_size * self._dtype.itemsize
        if size != (expected := layout.header_bytes + rows * row_bytes):
            whole, rest = divmod(size - layout.header_bytes, row_bytes)
            raise StageFailed(
                f"{self._name} wrote {size:,} bytes of logits for the window {window.name}: "
                f"{whole:,} rows and {rest:,} bytes. With {layout.header_bytes} bytes of header, "
                f"{rows:,} rows of {self.vocabulary_size:,} {layout.dtype} values take "
                f"{expected:,}. If its layout is another, say so in the engine's `dump`."
            )

    def _read(self, first: int, rows: int) -> NDArray[np.float32]:
        layout, width = self._engine.dump, self.vocabulary_size
        offset = layout.header_bytes + first * width * self._dtype.itemsize
        values = np.fromfile(self._dump, self._dtype, rows * width, offset=offset)
        if layout.dtype == "bfloat16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(rows, width)
