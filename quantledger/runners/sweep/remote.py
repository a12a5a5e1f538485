"""An engine behind HTTP. It is either someone else's, or a `Server` that we start."""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx2

from quantledger.errors import BadInput, QuantledgerError, StageFailed
from quantledger.runners.sweep.client import TIMED_OUT, Client
from quantledger.runners.sweep.dialects import Dialect, Ollama, OpenAi, parse
from quantledger.runners.sweep.host import Placement
from quantledger.runners.sweep.streams import Burst, Demand, TokenCounter
from quantledger.schemas.speed import Api

_BYTES_PER_TOKEN = 16 * 1024
"""Far more than any honest event takes, with its logprobs."""
_LONGEST_VERSION = 60
_LOGGED_CHARACTERS = 500


@dataclass(frozen=True)
class Access:
    api: Api
    served_model: str | None
    key_variable: str
    proxy: bool


class Remote:
    """A server at a URL. Nothing is known of what it runs."""

    version: str | None = None
    _dialect: Dialect

    def __init__(
        self,
        url: str,
        access: Access,
        demand: Demand,
        counter: TokenCounter | None,
        placement: Placement,
    ) -> None:
        self.url, self.access, self.demand, self.counter = url, access, demand, counter
        self._placement, self._key = placement, os.environ.get(access.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise BadInput(f"{access.key_variable} holds characters that a key cannot have.")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        most_bytes = (demand.max_tokens + 64) * _BYTES_PER_TOKEN
        self._client = Client(headers, access.proxy, demand.timeout, most_bytes)
        self._control = httpx2.Client(
            headers=headers,
            trust_env=access.proxy,
            timeout=demand.timeout,
            # llama-server's router may close a connection that it offered to keep.
            limits=httpx2.Limits(max_keepalive_connections=0),
        )

    def weights(self) -> list[Path]:
        return []

    def start(self) -> None:
        deadline = time.monotonic() + self.demand.timeout
        try:
            while self._answer("/health").status_code == 503 and self.access.api == "llama-server":
                if time.monotonic() > deadline:
                    raise StageFailed(f"{self.url} was still loading when the time ran out.")
                time.sleep(0.1)
            self._introduce(self.access.served_model or self._only_model())
        except httpx2.RequestError as error:
            raise BadInput(f"{self.url} cannot be reached: {self._redact(str(error))}.") from None

    def stop(self) -> None:
        pass

    def mishaps(self) -> list[str]:
        return []

    def run(self, prompts: Sequence[str], *, logprobs: bool = False) -> Burst:
        bodies = [json.dumps(self._dialect.body(prompt, logprobs)).encode() for prompt in prompts]
        before = self._cpu_seconds()
        with self._placement.as_client():
            captured = self._client.post_together(self.url + self._dialect.path, bodies)
        after = self._cpu_seconds()
        streams = [parse(self._dialect, capture) for capture in captured.captures]
        if failed := next((each for each in captured.captures if each.detail), None):
            end = self._redact(failed.body.decode(errors="replace"))[-_LOGGED_CHARACTERS:]
            print(
                f"A stream failed: {self._redact(failed.detail)}; it ended: {end!r}",
                file=sys.stderr,
            )
        return Burst(
            streams,
            captured.wall_seconds,
            captured.cpu_seconds,
            None if before is None or after is None else max(after - before, 0),
            timed_out=any(stream.fault == TIMED_OUT for stream in streams),
        )

    def _redact(self, text: str) -> str:
        """For all that a server said, and before it is cut short, which could leave half a key."""
        return text.replace(self._key, "<key>") if self._key else text

    def _cpu_seconds(self) -> float | None:
        return None

    def _introduce(self, model: str | None) -> None:
        """Learn what the server says of itself, and have it load the model if it is lazy."""
        self._dialect, version = OpenAi(self.demand, model), None
        if self.access.api == "ollama":
            self._dialect = Ollama(self.demand, model)
            version = self._ask("/api/version").get("version")
            self._require_loaded(self._answer("/api/generate", self._dialect.loading()))
        elif self.access.api == "llama-server":
            version = self._ask("/props").get("build_info")
            # A router needs the name here too, and loads that model to answer.
            tokenize = partial(self._tokenize, model)
            if tokenize("", False) is not None and self.counter is None:
                self.counter = _ServerCounter(tokenize)
        self.version = (
            self._redact(version)[:_LONGEST_VERSION] if isinstance(version, str) else None
        )

    def _require_loaded(self, answer: httpx2.Response) -> None:
        if not answer.is_success:
            raise self._failure(f"cannot load the model: {self._redact(answer.text)[:200]!r}")

    def _failure(self, what: str) -> QuantledgerError:
        return BadInput(f"{self.url} {what}.")

    def _tokenize(self, model: str | None, text: str, special: bool) -> list[Any] | None:
        body = {"model": model or "", "content": text, "add_special": special}
        tokens = self._ask("/tokenize", body).get("tokens")
        return tokens if isinstance(tokens, list) else None

    def _only_model(self) -> str | None:
        path, key, name = (
            ("/api/tags", "models", "name")
            if self.access.api == "ollama"
            else ("/v1/models", "data", "id")
        )
        listed = self._ask(path).get(key)
        entries = listed if isinstance(listed, list) else []
        names = [str(entry[name]) for entry in entries if isinstance(entry, dict) and name in entry]
        if len(names) > 1:
            raise BadInput(
                f"{self.url} has {len(names)} models. Choose one with `served_model`"
                f" (--served-model): {self._redact(', '.join(names[:10]))}."
            )
        return names[0] if names else None

    def _answer(self, path: str, body: object = None) -> httpx2.Response:
        answer = self._control.request(
            "GET" if body is None else "POST", self.url + path, json=body
        )
        if answer.status_code == 401:
            raise BadInput(f"{self.url} wants a valid API key in {self.access.key_variable}.")
        return answer

    def _ask(self, path: str, body: object = None) -> dict[str, Any]:
        """Empty if the server has no such thing."""
        answer = self._answer(path, body)
        try:
            document = answer.json() if answer.is_success else None
        except ValueError:
            return {}
        return document if isinstance(document, dict) else {}


class _ServerCounter:
    """llama-server's own tokenizer, so that it can be checked without the embedded engine."""

    def __init__(self, tokenize: Callable[[str, bool], list[Any] | None]) -> None:
        self._tokenize = tokenize
        self.added = self.count("a", special=True) - self.count("a")

    def count(self, text: str, *, special: bool = False) -> int:
        with suppress(httpx2.RequestError):
            if (tokens := self._tokenize(text, special)) is not None:
                return len(tokens)
        raise StageFailed("llama-server no longer answers /tokenize.")
