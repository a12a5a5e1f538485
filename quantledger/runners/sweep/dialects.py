"""The two streaming protocols: what is sent, and how a captured response is read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import httpx2
from msgspec import DecodeError, Struct, field
from msgspec.json import Decoder

from quantledger.runners.sweep.client import Capture
from quantledger.runners.sweep.streams import Demand, Stream
from quantledger.schemas.base import JsonObject

_NO_FINAL_EVENT = "it ended with no final event"
_NO_USAGE = "it reported no usage"
_ERROR_EVENT = "it sent an error after HTTP 200"


class _Failed(Exception):
    """Its text becomes the stream's fault."""


class Dialect(Protocol):
    @property
    def path(self) -> str: ...

    def body(self, prompt: str, logprobs: bool) -> JsonObject: ...

    def read(self, capture: Capture, stream: Stream) -> None: ...


def parse(dialect: Dialect, capture: Capture) -> Stream:
    stream = Stream(fault=capture.fault)
    if stream.fault:
        return stream
    try:
        if capture.status != 200:
            raise _Failed(f"HTTP {capture.status}")
        dialect.read(capture, stream)
        if not stream.texts:
            raise _Failed("it held no text")
    except (_Failed, DecodeError, UnicodeDecodeError, httpx2.SSEError) as error:
        stream.fault = str(error) if isinstance(error, _Failed) else "an event was malformed"
        capture.detail = str(error)
    return stream


class _Piece(Struct):
    token: str = ""


class _Message(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None

    def text(self) -> str:
        thought = self.reasoning or self.reasoning_content or self.thinking
        return (thought or "") + (self.content or "")


class _Logprobs(Struct):
    content: list[_Piece] | None = None
    tokens: list[str | int] | None = None


class _Choice(_Message):
    completion: str | None = field(default=None, name="text")
    delta: _Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(Struct):
    """llama-server's. Its `tokens_cached` is not a count of cache hits."""

    cache_n: int | None = None
    prompt_n: int | None = None
    predicted_per_second: float | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None
    object: str | None = None


_decode_event = Decoder(_Event).decode


@dataclass(frozen=True)
class OpenAi:
    demand: Demand
    model: str | None

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.demand.chat else "/v1/completions"

    def body(self, prompt: str, logprobs: bool) -> JsonObject:
        # No `seed`: greedy decoding needs none, and mlx_lm.server stops batching when given one.
        body: JsonObject = {
            "max_tokens": self.demand.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.model:
            body["model"] = self.model
        if logprobs:
            body["logprobs"] = True if self.demand.chat else 1
        return body | ({"messages": _chat(prompt)} if self.demand.chat else {"prompt": prompt})

    def read(self, capture: Capture, stream: Stream) -> None:
        usage, timings, finished = _Usage(), _Timings(), False
        for at, data in _events(capture):
            if data == "[DONE]":
                finished = True
                break
            event = _decode_event(data)
            if event.error or event.object == "error":
                raise _Failed(_ERROR_EVENT)
            for choice in event.choices or ():
                if text := (choice.delta or choice).text() + (choice.completion or ""):
                    stream.texts.append(text)
                    stream.times.append(at)
                if listed := choice.logprobs:
                    pieces = [piece.token for piece in listed.content or ()]
                    stream.pieces += pieces or map(str, listed.tokens or ())
                if choice.finish_reason:
                    if choice.finish_reason in ("error", "abort"):
                        raise _Failed(_ERROR_EVENT)
                    finished = True
            usage, timings = event.usage or usage, event.timings or timings
        if not finished:
            raise _Failed(_NO_FINAL_EVENT)
        stream.tokens, stream.prompt_tokens = _counts(usage.completion_tokens, usage.prompt_tokens)
        stream.server_rate = timings.predicted_per_second
        if timings.cache_n is not None and timings.prompt_n is not None:
            stream.cached_tokens = timings.cache_n
            stream.prompt_tokens = timings.cache_n + timings.prompt_n
        elif usage.prompt_tokens_details:
            stream.cached_tokens = usage.prompt_tokens_details.cached_tokens or 0


def _events(capture: Capture) -> Iterator[tuple[float, str]]:
    """Each event's data, with the time of the read that completed it."""
    now = 0.0

    def replay() -> Iterator[bytes]:
        nonlocal now
        for now, data in capture.reads():  # noqa: B007
            yield data

    response = httpx2.Response(
        200,
        headers={"Content-Type": "text/event-stream"},
        content=replay(),
        request=httpx2.Request("POST", "/"),
        default_encoding="utf-8-sig",
    )
    for event in httpx2.EventSource(response):
        if event.event == "error":
            raise _Failed(_ERROR_EVENT)
        if event.data and event.event == "message":
            yield now, event.data


class _OllamaLine(Struct):
    response: str = ""
    thinking: str = ""
    message: _Message | None = None
    logprobs: list[_Piece] | None = None
    done: bool = False
    prompt_eval_count: int | None = None
    prompt_eval_cached_count: int = 0
    eval_count: int | None = None
    eval_duration: float = 0
    error: Any = None


_OLLAMA_MOST_REPEATS = 30
_decode_lines = Decoder(_OllamaLine).decode_lines


@dataclass(frozen=True)
class Ollama:
    demand: Demand
    model: str | None

    @property
    def path(self) -> str:
        return "/api/chat" if self.demand.chat else "/api/generate"

    def loading(self) -> JsonObject:
        """With no prompt, this loads the model. Other options would make Ollama load it again."""
        options: JsonObject = {
            "num_ctx": self.demand.context,
            "num_predict": self.demand.max_tokens,
            "temperature": 0,
            "repeat_penalty": 1,
        }
        return {"model": self.model, "options": options, "truncate": False, "shift": False}

    def body(self, prompt: str, logprobs: bool) -> JsonObject:
        body = self.loading() | {"stream": True, "logprobs": logprobs}
        if self.demand.chat:
            return body | {"messages": _chat(prompt)}
        return body | {"prompt": prompt, "raw": True}

    def read(self, capture: Capture, stream: Stream) -> None:
        last, pending = _OllamaLine(), b""
        reads = [*capture.reads(), (capture.times[-1], b"\n")]
        for at, data in reads:
            whole, _, pending = (pending + data).rpartition(b"\n")
            for last in _decode_lines(whole):
                if last.error:
                    raise _cut_short(stream, _ERROR_EVENT)
                if text := last.message.text() if last.message else last.thinking + last.response:
                    stream.texts.append(text)
                    stream.times.append(at)
                stream.pieces += [piece.token for piece in last.logprobs or ()]
        if not last.done:
            raise _cut_short(stream, _NO_FINAL_EVENT)
        stream.tokens, stream.prompt_tokens = _counts(last.eval_count, last.prompt_eval_count)
        stream.cached_tokens = last.prompt_eval_cached_count
        if last.eval_duration > 0:
            stream.server_rate = stream.tokens / last.eval_duration * 1e9


def _cut_short(stream: Stream, otherwise: str) -> _Failed:
    """Ollama drops a stream that repeats itself: some versions with an error, some in silence."""
    end = [text.strip() for text in stream.texts[-_OLLAMA_MOST_REPEATS:]]
    if len(end) == _OLLAMA_MOST_REPEATS and len(set(end)) == 1:
        return _Failed("the model kept repeating one token, at which Ollama stops")
    return _Failed(otherwise)


def _chat(prompt: str) -> Any:
    return [{"role": "user", "content": prompt}]


def _counts(tokens: int | None, prompt_tokens: int | None) -> tuple[int, int]:
    if not (tokens and prompt_tokens and 0 < tokens < 1 << 32 and 0 < prompt_tokens < 1 << 32):
        raise _Failed(_NO_USAGE)
    return tokens, prompt_tokens
