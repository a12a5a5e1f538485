"""A loopback server whose streams, and their timing, follow a script.

A script takes a request and yields bytes to send, seconds to wait, or CUT to drop the connection.
Every word is a token. As a program it serves `honest` streams: scripted_server.py PORT [MODEL].
"""

import asyncio
import json
import re
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

CUT = object()
DONE = b"data: [DONE]\n\n"


@dataclass
class Request:
    path: str
    headers: dict
    body: dict
    arrived: float
    open_connections: int
    sent: list = field(default_factory=list)
    """When each piece of the answer was written."""

    @property
    def prompt(self):
        return self.body.get("prompt") or self.body["messages"][-1]["content"]

    @property
    def tokens(self):
        return self.body.get("max_tokens") or self.body["options"]["num_predict"]


@dataclass
class Status:
    code: int
    body: object
    header: bytes = b"Content-Type: application/json"


def event(**fields):
    known = {"id": "cmpl-0123456789abcdef", "created": 1700000000, "model": "scripted"}
    return b"data: %s\n\n" % json.dumps(known | fields, ensure_ascii=False).encode()


def text(piece, chat=False, **more):
    content = {"delta": {"content": piece}} if chat else {"text": piece}
    return event(choices=[{"index": 0, "finish_reason": None} | content | more])


def ending(request, **usage):
    counts = {"prompt_tokens": len(request.prompt.split()), "completion_tokens": request.tokens}
    finish = event(choices=[{"index": 0, "text": "", "finish_reason": "length"}])
    return finish + event(choices=[], usage=counts | usage) + DONE


def honest(request, first=0.02, gap=0.004, **usage):
    token = text(" word", chat="messages" in request.body)
    yield first
    for index in range(usage.get("completion_tokens", request.tokens)):
        if index:
            yield gap
        yield token
    yield ending(request, **usage)


class Server:
    def __init__(self, script=honest, documents=None):
        self.script, self.requests, self.connections = script, [], set()
        self.documents = {"/v1/models": {"data": [{"id": "scripted"}]}} | (documents or {})

    async def listen(self, port=0):
        loop = asyncio.get_running_loop()
        listener = await loop.create_server(lambda: _Talk(self), "127.0.0.1", port, backlog=2048)
        self.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        return listener


class _Talk(asyncio.BufferedProtocol):
    _buffer = memoryview(bytearray(1 << 16))

    def __init__(self, server):
        self.server, self.received, self.loop = server, b"", asyncio.get_running_loop()

    def connection_made(self, transport):
        self.transport = transport
        self.server.connections.add(transport)

    def connection_lost(self, error):
        self.server.connections.discard(self.transport)

    def get_buffer(self, hint):
        return self._buffer

    def buffer_updated(self, size):
        now = time.monotonic()
        self.received += self._buffer[:size]
        head, whole, body = self.received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if whole and len(body) >= (int(length[1]) if length else 0):
            self.received = b""
            # After the other reads, so that the time of each arrival is true.
            self.loop.call_soon(self._answer, head, body, now, len(self.server.connections))

    def _answer(self, head, body, now, connections):
        start, *lines = head.decode().split("\r\n")
        method, path, _ = start.split()
        headers = {name.lower(): value for name, value in (x.split(": ", 1) for x in lines)}
        request = Request(path, headers, json.loads(body or "{}"), now, connections)
        self.last = headers.get("connection") == "close"
        if path in self.server.documents:
            answer = self.server.documents[path]
        elif path == "/api/generate" and "prompt" not in request.body:
            answer = {"done": True, "done_reason": "load"}
        elif method == "POST" and path.endswith(("completions", "generate", "chat")):
            self.server.requests.append(request)
            answer = self.server.script(request)
        else:
            answer = Status(404, {})
        if isinstance(answer, dict | bytes):
            answer = Status(200, answer)
        if isinstance(answer, Status):
            raw = (
                answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
            )
            head = b"HTTP/1.1 %d X\r\n%s\r\nContent-Length: %d\r\n\r\n"
            self._end(head % (answer.code, answer.header, len(raw)) + raw)
        else:
            self.transport.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
                b"Transfer-Encoding: chunked\r\n\r\n"
            )
            self._play(request, iter(answer), now)

    def _play(self, request, steps, due):
        for step in steps:
            if self.transport.is_closing() or step is CUT:
                return self.transport.close()
            if not isinstance(step, bytes):
                return self.loop.call_at(due + step, self._play, request, steps, due + step)
            request.sent.append(time.monotonic())
            self.transport.write(b"%x\r\n%s\r\n" % (len(step), step))
        return self._end(b"0\r\n\r\n")

    def _end(self, data):
        self.transport.write(data)
        if self.last:
            self.transport.close()


@contextmanager
def serving(script=honest, documents=None):
    server, loop = Server(script, documents), asyncio.new_event_loop()
    listener = loop.run_until_complete(server.listen())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield server
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        listener.close()
        for transport in list(server.connections):
            transport.abort()
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()


async def _main(port, model=None):
    """A MODEL file's lines go to the log: the first at the start, and the rest with each stream.

    A line that starts with a number and a colon goes only with the stream of that number.
    """
    with open(model or "/dev/null") as file:  # noqa: PTH123
        start, *later = file.read().splitlines() or [""]
    print(start, flush=True)

    def script(request):
        number = f"{len(server.requests)}:"
        print(*(x for x in later if x.startswith(number) or not x[:1].isdigit()), flush=True)
        return honest(request)

    server = Server(script)
    await (await server.listen(int(port))).serve_forever()


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
