"""Opens many HTTP streams, releases them together, and notes when each piece arrives.

Before the barrier, every stream connects and sends all of its request but the last byte. The
release writes those bytes in one loop. From then on a read costs a timestamp and a call of
aiohttp's HTTP parser: no task wakes, and no event is parsed, until a stream has ended. Only a
stream that has gone quiet is searched for its last event, as a server may leave it open after that.
"""

import asyncio
import gc
import re
import resource
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import StreamWriter

TIMED_OUT = "it did not end in time"

_SETTLE_SECONDS = 0.02
"""For the server to accept the connections and read the headers before the clock starts."""
_SPARE_FILES = 64
_QUIET_SECONDS = 0.25
_FINAL = re.compile(rb'^data: ?\[DONE\]\r?\n\r?\n|"done": ?true.*\n', re.MULTILINE)
"""Generated text cannot match, since JSON escapes its line ends and quotes."""


@dataclass
class Capture:
    """One response, not parsed yet. `fault` is public, and `detail` is for the log."""

    status: int = 0
    body: bytes = b""
    times: list[float] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    """How much of the body had arrived at each of the times."""
    fault: str | None = None
    detail: str = ""

    def reads(self) -> Iterator[tuple[float, bytes]]:
        for at, start, end in zip(self.times, [0, *self.ends], self.ends, strict=False):
            if end > start:
                yield at, self.body[start:end]


@dataclass(frozen=True)
class Captured:
    captures: list[Capture]
    wall_seconds: float
    cpu_seconds: float


@dataclass(frozen=True)
class Client:
    headers: Mapping[str, str]
    proxy: bool
    timeout: float
    most_bytes: int
    """In one response."""

    def post_together(self, url: str, bodies: Sequence[bytes]) -> Captured:
        _allow_files(len(bodies) + _SPARE_FILES)
        gc.disable()  # a collection would show as a pause of the server's
        try:
            return asyncio.run(self._post_together(url, bodies))
        finally:
            gc.enable()

    async def _post_together(self, url: str, bodies: Sequence[bytes]) -> Captured:
        buffer = memoryview(bytearray(1 << 16))
        lines = [_Line(buffer, self.most_bytes, self.timeout) for _ in bodies]
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={**self.headers, "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(),  # ours covers `wait_eof` too
            trust_env=self.proxy,
            read_bufsize=self.most_bytes,
        ) as session:
            posts = asyncio.gather(
                *(line.post(session, url, body) for line, body in zip(lines, bodies, strict=True))
            )
            await asyncio.wait([line.at_barrier for line in lines])
            await asyncio.sleep(_SETTLE_SECONDS)
            cpu, released = time.thread_time(), time.perf_counter()
            for line in lines:
                line.release(released)
            sent = time.perf_counter()
            await posts
            wall, cpu = (
                max(sent, *(line.ended for line in lines)) - released,
                time.thread_time() - cpu,
            )
        return Captured([line.capture for line in lines], wall, cpu)


class _Line(asyncio.BufferedProtocol):
    """One connection. It stands between the socket and aiohttp, and reads the clock."""

    _inner: asyncio.Protocol

    def __init__(self, buffer: memoryview, most_bytes: int, timeout: float) -> None:
        self.capture, self._timeout = Capture(), timeout
        self.at_barrier: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._buffer, self._room = buffer, most_bytes
        self._transport: asyncio.Transport | None = None
        self._content: aiohttp.StreamReader | None = None
        self._released = self._read_at = self.ended = 0.0
        self._body, self._left_open = bytearray(), False

    async def post(self, session: aiohttp.ClientSession, url: str, body: bytes) -> None:
        capture, self._last_byte = self.capture, body[-1:]
        try:
            held = _HeldBody(body, self)
            async with (
                asyncio.timeout(self._timeout) as deadline,
                session.post(url, data=held, allow_redirects=False) as response,
            ):
                capture.status, self._content = response.status, response.content
                capture.times.append(self._read_at)
                capture.ends.append(response.content.total_bytes)
                self._watch(response.content, deadline, 0)
                try:
                    await response.content.wait_eof()
                finally:
                    self._timer.cancel()
                self._body += await response.read()
        except TimeoutError:
            capture.fault = None if self._left_open else TIMED_OUT
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            cut = "the connection was cut" if self._transport else "it could not connect"
            capture.fault, capture.detail = capture.fault or cut, str(error)
        finally:
            capture.body = bytes(self._body)
            self.ended = self._released + self._read_at if self._left_open else time.perf_counter()
            if not self.at_barrier.done():
                self.at_barrier.set_result(None)

    def _watch(self, content: aiohttp.StreamReader, deadline: asyncio.Timeout, reads: int) -> None:
        if reads == len(self.capture.times) and not (content.exception() or deadline.expired()):
            start = max(self._body.rfind(b"\n") - len(b"data: [DONE]\r\n"), 0)
            self._body += content.read_nowait()
            if _FINAL.search(self._body, start):
                self._left_open = True
                deadline.reschedule(0)
        self._timer = asyncio.get_running_loop().call_later(
            _QUIET_SECONDS, self._watch, content, deadline, len(self.capture.times)
        )

    def hold(self, transport: asyncio.Transport) -> None:
        self._transport, self._inner = transport, cast(asyncio.Protocol, transport.get_protocol())
        transport.set_protocol(self)
        self.at_barrier.set_result(None)

    def release(self, now: float) -> None:
        self._released = now
        if self._transport and not self._transport.is_closing():
            self._transport.write(self._last_byte)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._read_at = time.perf_counter() - self._released
        self._room -= nbytes
        if self._room < 0 and self._transport:
            self.capture.fault = "it sent far more than its tokens could fill"
            return self._transport.abort()
        self._inner.data_received(self._buffer[:nbytes].tobytes())
        if self._content is not None:
            self.capture.times.append(self._read_at)
            self.capture.ends.append(self._content.total_bytes)
        return None

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)


class _HeldBody(aiohttp.Payload):
    def __init__(self, body: bytes, line: _Line) -> None:
        super().__init__(body, content_type="application/json")
        self._size, self._line = len(body), line

    async def write(self, writer: AbstractStreamWriter) -> None:
        await writer.write(self._value[:-1])
        if transport := cast(StreamWriter, writer).transport:
            self._line.hold(transport)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> Any:
        return self._value.decode(encoding, errors)


def _allow_files(count: int) -> None:
    """macOS starts a process with room for 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
