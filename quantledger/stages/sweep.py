"""Speed at several concurrency levels and prompt lengths, of models on engines."""

import os
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import read_shards
from quantledger.runners import MAX_SEQUENCES
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Strings
from quantledger.schemas.program import Program
from quantledger.schemas.speed import SweepMetrics
from quantledger.stages.base import Ancestry, Job, Stage
from quantledger.stages.sweeping.engines import EngineTable

MOST_STREAMS = 1024
MOST_TOKENS = 1 << 20


def _listed(value: object) -> object:
    return [value] if isinstance(value, int) else value


def _ascending(values: list[int]) -> list[int]:
    return sorted(set(values))


_Series = Annotated[
    list[int],
    Field(min_length=1, max_length=32),
    BeforeValidator(_listed),
    AfterValidator(_ascending),
]


class Sweep(Stage):
    kind = kinds.SWEEP
    version = 1
    timed = True

    models: Annotated[Strings, Relation.CANDIDATE] = []
    names: Strings = []
    """What the figures call the models. By default, their names in the plan."""
    engines: list[EngineTable] = Field([EngineTable.model_construct()], min_length=1)
    tokenizer: Annotated[str | None, Relation.DATA] = None
    """A GGUF to count with, for a URL or for a model that is not a GGUF."""
    levels: _Series = [1, 2, 4]
    prompt_tokens: _Series = [256]
    max_tokens: int = Field(128, ge=2, le=MOST_TOKENS)
    runs: int | None = Field(None, ge=1, le=100)
    warm_up: bool = True
    chat: bool = False
    shared_prefix: int = Field(0, ge=0, le=MOST_TOKENS)
    page_cache: Literal["warm", "cold"] = "warm"
    run_timeout: float = Field(600, gt=0)
    max_celsius: float | None = None
    max_watts: float | None = None

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        ours = [engine for engine in self.engines if not engine.url]
        most = MAX_SEQUENCES if self._embedded else MOST_STREAMS
        labels = Counter(engine.label for engine in self.engines) + Counter(self.models)
        if self.levels[0] < 1 or self.levels[-1] > most:
            raise ValueError(f"each of `levels` must be from 1 to {most}")
        if self.prompt_tokens[0] < 32 or self.prompt_tokens[-1] > MOST_TOKENS:
            raise ValueError(f"each of `prompt_tokens` must be from 32 to {MOST_TOKENS}")
        if ours and not self.models:
            raise ValueError(f'the engine "{ours[0].label}" needs `models` to run')
        if self.models and not ours:
            raise ValueError("a server at a URL cannot be given `models`; see `tokenizer`")
        if max(labels.values()) > 1:
            raise ValueError(f'"{labels.most_common(1)[0][0]}" is listed twice')
        if self.names and len(set(self.names)) != len(self.models):
            raise ValueError("give each model a name of its own")
        if self.page_cache == "cold" and (self.shared_prefix or len(ours) < len(self.engines)):
            raise ValueError("a cold run restarts its engine, so it takes no URL or shared prefix")
        return self

    @property
    def _embedded(self) -> bool:
        return any(engine.api == "embedded" for engine in self.engines)

    @property
    def uses_engine(self) -> bool:  # type: ignore[override]
        return self._embedded

    def scored_runs(self, level: int) -> int:
        return self.runs or (10 if level <= 2 else 3)

    def steps(self, name: str, ancestry: Ancestry) -> dict[str, Stage]:
        # The metrics name the models, so the names belong in the key beside the digests.
        return {name: self.model_copy(update={"names": self.names or self.models})}

    def programs(self) -> list[Program]:
        return [program for engine in self.engines if (program := engine.program())]

    def check(self, paths: Mapping[str, Path]) -> None:
        for program in self.programs():
            search = program.env.get("PATH", os.environ.get("PATH"))
            if program.on_path and not shutil.which(program.on_path, path=search):
                raise BadInput(f"{program.on_path} is not installed, or is not in PATH.")
        apis = {engine.api for engine in self.engines if not engine.url}
        if apis == {"openai"}:
            return  # only such a server can take a model that is not a GGUF
        for model in [paths[name] for name in self.models if name in paths]:
            shards = read_shards(model)
            if "ollama" in apis and len(shards) > 1:
                raise BadInput(f"{model} is split into shards, which Ollama cannot load.")

    def run(self, job: Job) -> SweepMetrics:
        from quantledger.stages.sweeping.schedule import measure

        return measure(self, job)


KIND = Sweep
