"""Pairs each model with each engine, and makes the engine that will run it."""

import importlib.util
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from quantledger.formats.gguf_header import is_gguf
from quantledger.runners.sweep.host import Placement
from quantledger.runners.sweep.remote import Access, Remote
from quantledger.runners.sweep.servers import Launch, LlamaServer, OllamaServer, Server
from quantledger.runners.sweep.streams import Demand, Engine, TokenCounter
from quantledger.stages.base import Job
from quantledger.stages.sweeping.engines import EngineTable

if TYPE_CHECKING:
    from quantledger.stages.sweep import Sweep

_SERVERS = {"llama-server": LlamaServer, "ollama": OllamaServer, "openai": Server}


@dataclass(frozen=True)
class Contestant:
    name: str
    table: EngineTable
    model: str | None
    sha256: str | None
    engine: Engine


def contestants(sweep: "Sweep", job: Job, demand: Demand, placement: Placement) -> list[Contestant]:
    found = []
    given = _counter(job.paths[sweep.tokenizer]) if sweep.tokenizer else None
    for table in sweep.engines:
        access = Access(table.api, table.served_model, table.api_key_env, table.proxy)
        if table.url:
            remote = Remote(table.url, access, demand, given, placement)
            found.append(Contestant(table.label, table, None, None, remote))
            continue
        for model, called in zip(sweep.models, sweep.names or sweep.models, strict=True):
            path, sha256 = job.paths[model], job.artifacts[model].sha256
            engine: Engine
            if program := table.program():
                launch = Launch(program, path, sha256, Path(tempfile.mkdtemp(dir=job.scratch)))
                counter = _counter(path) if _can_count_with(path) else given
                engine = _SERVERS[table.api](launch, access, demand, counter, placement)
            else:
                from quantledger.runners.sweep.embedded import Embedded

                engine = Embedded(path, table.settings(), demand)
            name = called if len(sweep.engines) == 1 else f"{called}@{table.label}"
            found.append(Contestant(name, table, called, sha256, engine))
    return found


def _can_count_with(model: Path) -> bool:
    return model.is_file() and is_gguf(model) and importlib.util.find_spec("llama_cpp") is not None


def _counter(model: Path) -> TokenCounter:
    from quantledger.runners.sweep.embedded import ModelCounter

    return ModelCounter(model)
