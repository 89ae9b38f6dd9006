"""What a connection may send, with or without a key."""

import asyncio
import contextlib
import json
import logging

import pytest

from support.processes import free_ports
from support.rest import CHAT, error_of, running_gateway
from triptych_gateway import connection

KEY = {"Authorization": "Bearer one"}
PING = b"GET /ping HTTP/1.1\r\nHost: a\r\n\r\n"
CHUNKED = b"POST /ping HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
MAX_HEAD_BYTES = 65_536


def gateway_with(**settings):
    return running_gateway(f"127.0.0.1:{free_ports(1)[0]}", api_key=("one",), **settings)


@pytest.fixture(scope="module")
async def gateway():
    async with gateway_with(max_queued_bytes=1000, client_timeout=600) as http:
        yield http


@pytest.fixture(scope="module")
async def impatient():
    async with gateway_with(client_timeout=0.1) as http:
        yield http


@contextlib.asynccontextmanager
async def connected(http, sent=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", http.base_url.port)
    writer.write(sent)
    try:
        async with asyncio.timeout(30):
            yield reader, writer
    finally:
        writer.transport.abort()


async def reply(reader):
    """The status and JSON of the next response."""
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    size_bytes = int(head.partition("content-length: ")[2].split()[0])
    return int(head.split()[1]), json.loads(await reader.readexactly(size_bytes))


async def bytes_taken(writer, piece, most_bytes, pause_s=0):
    """Sends the piece again and again, and returns how much had gone when the gateway hung up."""
    sent_bytes = 0
    with pytest.raises(ConnectionError):
        while sent_bytes < most_bytes:
            writer.write(piece)
            await writer.drain()
            await asyncio.sleep(pause_s)
            sent_bytes += len(piece)
    return sent_bytes


@pytest.mark.parametrize(
    ("target", "status"),
    [("POST /ping", 200), ("GET /version", 200), ("PUT /", 405), ("POST /nowhere", 401), (f"POST {CHAT}", 401)],
)
async def test_an_unfinished_body_without_a_key_holds_nothing(gateway, target, status):
    sent = f"{target} HTTP/1.1\r\nContent-Length: 6000\r\n\r\n".encode() + b" " * 5000
    async with connected(gateway, sent) as (reader, writer):
        assert (await reply(reader))[0] == status
        assert error_of(await gateway.post(CHAT, json={}, headers=KEY), 400)["param"] == "messages"
        writer.write(b" " * 1000 + PING)
        assert (await reply(reader))[0] == 200


async def test_a_head_at_the_limit_is_served_each_time_and_its_body_does_not_count(gateway):
    def request(head_bytes):
        return b"POST /ping HTTP/1.1\r\nContent-Length: 200000\r\nCookie: ".ljust(head_bytes - 4, b"a") + b"\r\n\r\n"

    async with connected(gateway) as (reader, writer):
        for _ in range(3):
            writer.write(request(MAX_HEAD_BYTES) + bytes(200_000))
            assert (await reply(reader))[0] == 200
    async with connected(gateway, request(MAX_HEAD_BYTES + 1) + bytes(200_000)) as (reader, _):
        status, refusal = await reply(reader)
        assert (status, refusal["error"]["code"]) == (431, "too_large") and "65,536" in refusal["error"]["message"]
        assert await reader.read() == b""


@pytest.mark.parametrize(
    ("opening", "piece"),
    [
        (b"GET /ping?", b"a"),
        (b"GET /ping HTTP/1.1\r\nCookie: ", b"a"),
        (b"GET /ping HTTP/1.1\r\n", b"a: b\r\n"),
        (PING + b"GET /ping HTTP/1.1\r\n", b"a"),
        (b"", b"\r\n"),
        (CHUNKED + b"0\r\nTrailer: ", b"a"),
        (CHUNKED, b"1\r\na\r\n"),
    ],
    ids=["line", "value", "many headers", "second request", "empty lines", "trailer", "tiny chunks"],
)
async def test_endless_input_is_not_read(gateway, opening, piece):
    async with connected(gateway, opening) as (_, writer):
        assert await bytes_taken(writer, piece * 50_000, 30 << 20)


async def test_pipelined_requests_are_answered_up_to_a_limit(gateway, monkeypatch):
    monkeypatch.setattr(connection, "_MAX_PIPELINED_REQUESTS", 3)
    async with connected(gateway) as (reader, writer):
        for count in (4, 5):
            writer.write(PING * count)
            assert [(await reply(reader))[0] for _ in range(count)] == [200] * count
        assert await reader.read() == b""


@pytest.mark.parametrize(
    ("sent", "statuses"),
    [
        (b"", []),
        (b"GET /pi", [408]),
        (PING + b"GET /ping HTTP/1.1\r\nHost", [200, 408]),
        (f"POST {CHAT} HTTP/1.1\r\nContent-Length: 9\r\n\r\n{{".encode(), [401]),
    ],
    ids=["nothing", "first line", "second request", "refused body"],
)
async def test_a_client_that_stalls_is_dropped(impatient, sent, statuses):
    async with connected(impatient, sent) as (reader, _):
        assert [(await reply(reader))[0] for _ in statuses] == statuses
        assert await reader.read() == b""


@pytest.mark.parametrize("opening", [PING[:-2], b"POST /ping HTTP/1.1\r\nContent-Length: 9999\r\n\r\n"])
async def test_a_client_that_trickles_is_dropped(impatient, opening):
    async with connected(impatient, opening) as (_, writer):
        assert await bytes_taken(writer, b"a", 1000, pause_s=0.01)


async def test_an_idle_connection_outlives_the_timeout(impatient):
    async with connected(impatient, PING) as (reader, writer):
        await reply(reader)
        async with connected(impatient) as (silent, _):
            await silent.read()
        writer.write(PING)
        assert (await reply(reader))[0] == 200


async def test_the_access_log_is_not_on_standard_output(capfd, caplog):
    async with gateway_with(uvicorn_log_level="info") as http:
        await http.get("/ping")
    for name in ("error", "access", "asgi"):
        logging.getLogger(f"uvicorn.{name}").setLevel(logging.WARNING)
    assert "GET /ping" in caplog.text and capfd.readouterr().out == ""
