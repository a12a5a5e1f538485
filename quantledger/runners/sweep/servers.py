"""Servers that we start on a free loopback port, wait for, and stop.

They are children of the stage, so the watchdog counts their memory and lets none outlive it.
"""

import json
import os
import re
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import httpx2
import psutil

from quantledger.errors import BadInput, StageFailed
from quantledger.formats import files
from quantledger.formats.gguf_header import shard_paths
from quantledger.runners import MAX_SEQUENCES
from quantledger.runners.sweep.dialects import OpenAi
from quantledger.runners.sweep.host import Placement
from quantledger.runners.sweep.remote import Access, Remote
from quantledger.runners.sweep.server_log import ServerLog
from quantledger.runners.sweep.streams import Demand, TokenCounter
from quantledger.schemas.program import Program

HOST = "127.0.0.1"

_STOP_SECONDS = 10


@dataclass(frozen=True)
class Launch:
    program: Program
    model: Path
    sha256: str
    folder: Path
    """Empty, and this server's own."""


class Server(Remote):
    """Any OpenAI-compatible server, from a command with placeholders."""

    _ready_path = "/v1/models"

    def __init__(
        self,
        launch: Launch,
        access: Access,
        demand: Demand,
        counter: TokenCounter | None,
        placement: Placement,
    ) -> None:
        super().__init__("", access, demand, counter, placement)
        self.launch = launch
        self._process: subprocess.Popen[bytes] | None = None

    def weights(self) -> list[Path]:
        model = self.launch.model
        if model.is_dir():
            return [path for path in model.rglob("*") if path.is_file()]
        return shard_paths(model) if model.suffix == ".gguf" else [model]

    def start(self) -> None:
        with socket.socket() as free:
            free.bind((HOST, 0))
            self._port = free.getsockname()[1]
        self.url, self._log = f"http://{HOST}:{self._port}", ServerLog(self._redact)
        try:
            argv, env = self._command()
            self._process = subprocess.Popen(
                argv,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=self._log.sink,
                stderr=self._log.sink,
            )
        except OSError as error:
            self._log.close()
            name = self.launch.program.argv[0]
            raise BadInput(f"{name} cannot be started: {error.strerror}.") from None
        try:
            self._wait_until_ready(self._process)
            self._load()
        except httpx2.RequestError as error:
            raise self._failure(f"stopped answering ({error})") from None
        self._log.catch_up()
        self._loads_seen = self._log.loads

    def stop(self) -> None:
        if self._process is None:
            return
        tree = self._tree()
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        for member in tree:  # a worker that stayed would take memory from the next engine
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self._process.wait()
        self._process = None
        self._log.close()

    def mishaps(self) -> list[str]:
        self._log.catch_up()
        before, self._loads_seen = self._loads_seen, self._log.loads
        found = [self._log.partial_offload] if self._log.partial_offload else []
        if self._loads_seen > before:
            when = "a model again" if before else "its model during a scored run"
            found.append(f"the engine loaded {when}")
        return found

    def _command(self) -> tuple[list[str], dict[str, str]]:
        program = self.launch.program
        env = {name: self._fill(value) for name, value in program.env.items()}
        return list(map(self._fill, program.argv)), env

    def _fill(self, text: str) -> str:
        values = {
            "model": self.launch.model,
            "port": self._port,
            "streams": self.demand.streams,
            "context": self.demand.context,
            "threads": self.demand.threads,
        }
        return re.sub(r"\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), text)

    def _load(self) -> None:
        # Unnamed, a server uses the model that it was started on. Its list may hold others.
        model = self.access.served_model and self._fill(self.access.served_model)
        self._introduce(model)
        self._log.catch_up()
        if not self._log.loads:  # some load on the first request, which must not be a timed one
            brief = OpenAi(replace(self.demand, max_tokens=1), model)
            body = json.dumps(brief.body("Hello", logprobs=False)).encode()
            self._client.post_together(self.url + brief.path, [body])

    def _wait_until_ready(self, process: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + self.demand.timeout
        while process.poll() is None:
            with suppress(httpx2.RequestError):
                if self._answer(self._ready_path).is_success:
                    return
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready within {self.demand.timeout:g} s")
            time.sleep(0.02)
        raise self._failure(f"exited with status {process.returncode} before it was ready")

    def _failure(self, what: str) -> StageFailed:
        """No measured prompt has been sent yet, so the log can be shown."""
        shown = "".join(f"\n    {line}" for line in self._log.last_lines())
        return StageFailed(f"{self.launch.program.argv[0]} {self._redact(what)}.{shown}")

    def _tree(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            if self._process and self._process.poll() is None:
                root = psutil.Process(self._process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def _cpu_seconds(self) -> float:
        seconds = 0.0
        for member in self._tree():
            with suppress(psutil.NoSuchProcess):
                seconds += sum(member.cpu_times()[:4])
        return seconds


class LlamaServer(Server):
    _ready_path = "/health"

    def _command(self) -> tuple[list[str], dict[str, str]]:
        (program, *extra), env = super()._command()
        demand = self.demand
        slots = min(demand.streams, MAX_SEQUENCES)  # further streams wait their turn
        # The last of a repeated option wins: the user's can change the first few, but not the rest.
        tunable = ["-np", slots, "-c", slots * demand.context, "-t", demand.threads]
        if self._has_trace_level:
            tunable += ["-lv", 4]
        fixed = ["-m", self.launch.model, "--host", HOST, "--port", self._port, "--offline"]
        # No prompt comes twice, so a cache of old ones would only fill 8 GiB of memory.
        env = {"LLAMA_ARG_CACHE_RAM": "0"} | env
        return [program, *map(str, [*tunable, *extra, *fixed])], env

    @cached_property
    def _has_trace_level(self) -> bool:
        """Newer builds name the offloaded layers only at level 4, where older ones log tokens."""
        program = self.launch.program
        asked = [program.argv[0], "--help"]
        shown = subprocess.run(asked, env=os.environ | program.env, capture_output=True)
        return b"4: trace" in shown.stdout

    def _load(self) -> None:
        if self._ask("/props").get("model_path") != str(self.launch.model):
            raise self._failure("serves another model than the one that it was given")
        self._introduce(None)


class OllamaServer(Server):
    """It has a home and a model store of its own, so the user's Ollama is left alone."""

    _ready_path = "/api/version"
    _NAME = "measured"

    def weights(self) -> list[Path]:
        blob = self.launch.folder / "models" / "blobs" / f"sha256-{self.launch.sha256}"
        if not blob.exists():  # not a link, through which Ollama would change the original's times
            blob.parent.mkdir(parents=True)
            files.copy(self.launch.model, blob)
        return [blob]

    def _command(self) -> tuple[list[str], dict[str, str]]:
        (program, *extra), env = super()._command()
        fixed = {
            "HOME": str(self.launch.folder),
            "OLLAMA_MODELS": str(self.launch.folder / "models"),
            "OLLAMA_HOST": f"{HOST}:{self._port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NOPRUNE": "1",
            "OLLAMA_KEEP_ALIVE": "-1",
        }
        tunable = {"OLLAMA_NUM_PARALLEL": str(self.demand.streams)}
        return [program, "serve", *extra], tunable | env | fixed

    def _load(self) -> None:
        self.weights()
        creation = {
            "model": self._NAME,
            "files": {"model.gguf": f"sha256:{self.launch.sha256}"},
            "parameters": {"num_thread": self.demand.threads},
            "stream": False,
        }
        self._require_loaded(self._answer("/api/create", creation))
        self._introduce(self._NAME)
