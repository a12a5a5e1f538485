import asyncio

from aiohttp import TCPConnector

from quantledger.runners.sweep.client import Client
from tests.scripted_server import honest, serving

BODY = b'{"prompt": "one", "max_tokens": 2}'


def test_no_request_is_whole_until_the_slowest_stream_has_connected(monkeypatch):
    connect, delays = TCPConnector.connect, iter([0, 0.3, 0])

    async def slowly(*arguments, **named):
        await asyncio.sleep(next(delays))
        return await connect(*arguments, **named)

    monkeypatch.setattr(TCPConnector, "connect", slowly)
    with serving(honest) as server:
        client = Client({}, proxy=False, timeout=60, most_bytes=1 << 20)
        captured = client.post_together(f"{server.url}/v1/completions", [BODY] * 3)
    assert server.requests[0].open_connections == 3
    for capture in captured.captures:
        reads = list(capture.reads())
        assert b"".join(data for _, data in reads) == capture.body != b""
        assert 0.02 <= reads[0][0] <= captured.wall_seconds
