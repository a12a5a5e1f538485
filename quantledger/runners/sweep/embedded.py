"""The embedded engine, decoding many sequences together as a server would."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import numpy as np

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import read_header, shard_paths
from quantledger.runners.engine import Context, Model, Tokenizer, capi, describe
from quantledger.runners.engine.model import BATCH
from quantledger.runners.sweep.streams import Burst, Demand, Stream, TokenCounter
from quantledger.schemas.engine import EngineSettings


class ModelCounter:
    def __init__(self, path: Path) -> None:
        self.tokenizer = Tokenizer(path)
        self.added = int(self.tokenizer.bos is not None)

    def count(self, text: str) -> int:
        return self.tokenizer.encode(text).size


@dataclass
class _Lane:
    tokens: list[int]
    """The prompt, and then what has been chosen."""
    fed: int
    """How many of them are in the cache."""
    stream: Stream = field(default_factory=Stream)


class Embedded:
    def __init__(self, path: Path, settings: EngineSettings, demand: Demand) -> None:
        self._path, self._settings, self._demand = path, settings, demand
        counter = ModelCounter(path)
        self._tokenizer = counter.tokenizer
        self.counter: TokenCounter | None = counter
        self.version: str | None = describe().version
        self._open, self._room = ExitStack(), ExitStack()
        self._cached: list[list[int]] = []

    def weights(self) -> list[Path]:
        return shard_paths(self._path)

    def start(self) -> None:
        model = Model(self._path, self._settings, self._demand.threads)
        self._model = self._open.enter_context(model)
        self._make_room(1)

    def stop(self) -> None:
        self._room.close()
        self._open.close()

    def mishaps(self) -> list[str]:
        metadata = read_header(self._path).metadata
        blocks = metadata.get(f"{metadata['general.architecture']}.block_count")
        offloaded = self._model.gpu_layers if capi.gpu_memory() else 0
        if isinstance(blocks, int) and 0 < offloaded <= blocks:
            return [f"only {offloaded} of {blocks + 1} layers were offloaded"]
        return []

    def run(self, prompts: Sequence[str], *, logprobs: bool = False) -> Burst:
        if len(prompts) != len(self._cached):
            self._make_room(len(prompts))
        cpu, released = time.process_time(), time.perf_counter()
        lanes = [self._lane(index, prompt) for index, prompt in enumerate(prompts)]
        while choosers := self._step(lanes):
            now = time.perf_counter() - released
            for lane in choosers:
                lane.stream.times.append(now)
        wall, cpu = time.perf_counter() - released, time.process_time() - cpu
        self._cached = [lane.tokens[: lane.fed] for lane in lanes]
        for lane in lanes:
            chosen = lane.tokens[lane.stream.prompt_tokens :]
            lane.stream.tokens = len(chosen)
            lane.stream.texts = [self._tokenizer.piece(t).decode(errors="replace") for t in chosen]
        return Burst([lane.stream for lane in lanes], wall, None, cpu)

    def _make_room(self, lanes: int) -> None:
        self._room.close()
        self._context: Context = self._room.enter_context(
            self._model.context(
                tokens=lanes * self._demand.context, sequences=lanes, outputs=lanes, batch=BATCH
            )
        )
        self._cached = [[] for _ in range(lanes)]

    def _lane(self, index: int, prompt: str) -> _Lane:
        """Like a server's slot, it keeps the start that the prompt shares with the one before."""
        tokenizer = self._tokenizer
        text = tokenizer.chat_prompt(prompt) if self._demand.chat else prompt
        if text is None:
            raise BadInput(f"{self._path} has no chat template that the engine knows.")
        tokens = tokenizer.opening(text)
        lane = _Lane(tokens, 0, Stream(prompt_tokens=len(tokens)))
        if len(tokens) + self._demand.max_tokens > self._demand.context:
            lane.stream.fault = "its prompt did not fit the context"
        pairs = zip(self._cached[index], tokens[:-1], strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        lane.fed = lane.stream.cached_tokens = self._context.forget(index, keep=shared)
        return lane

    def _step(self, lanes: list[_Lane]) -> list[_Lane]:
        """Decode until some lanes have a new token, and return those. Empty once all are done.

        A batch takes one token of each lane that is decoding, and is filled up with prompts.
        """
        while True:
            busy = [
                (index, lane)
                for index, lane in enumerate(lanes)
                if len(lane.stream.times) < self._demand.max_tokens and not lane.stream.fault
            ]
            if not busy:
                return []
            rows: list[tuple[int, int, int, bool]] = []
            choosers = []
            # Lanes start in order, so those that are decoding come before those that wait.
            for index, lane in busy:
                last = len(lane.tokens) - 1
                places = range(lane.fed, min(last + 1, lane.fed + BATCH - len(rows)))
                rows += [(lane.tokens[place], place, index, place == last) for place in places]
                lane.fed += len(places)
                if lane.fed > last:
                    choosers.append(lane)
            tokens, positions, sequences, wanted = np.array(rows, np.int32).T
            logits = self._context.decode(tokens, positions, sequences, wanted.astype(np.bool_))
            if choosers:
                for lane, token in zip(choosers, logits.argmax(axis=1).tolist(), strict=True):
                    lane.tokens.append(token)
                return choosers
