"""Who may open a session at /v1/realtime, and what it may hold."""

import asyncio
import contextlib
import json
import logging

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from websockets.exceptions import ConnectionClosed, InvalidStatus

from support.calls import eventually
from support.processes import free_ports
from support.realtime import BY_HAND, LETTER_BYTES, scripted_llm, session_with, spoken
from support.rest import error_of, running_gateway, scrape
from triptych_common.telemetry import tracing
from triptych_gateway import connection, server, websocket
from triptych_gateway.routes import realtime_session
from triptych_gateway.upstream.live import outbox

KEY = {"Authorization": "Bearer sesame"}
SITE = "https://site.example"


@pytest.fixture(autouse=True)
def prompt_checks(monkeypatch):
    monkeypatch.setattr(realtime_session, "_CHECK_S", 0.02)


@pytest.fixture(scope="module")
async def llm():
    async with scripted_llm() as service:
        yield service


@pytest.fixture(scope="module")
async def http(llm):
    settings = {"api_key": ("first", "sesame"), "allowed_origins": (SITE,), "root_path": "/llm"}
    async with scripted_llm("chat") as chat, running_gateway(llm.address, chat.address, **settings) as client:
        yield client


async def refusal(http, *arguments, **options):
    """The status and the error with which a handshake is refused."""
    with pytest.raises(InvalidStatus) as refused:
        async with session_with(http, *arguments, **options):
            pass
    response = refused.value.response
    assert response.headers["x-request-id"]
    return response.status_code, json.loads(response.body)["error"]["code"]


async def test_the_key_is_in_a_header_or_a_subprotocol_and_never_in_the_log(http, llm, caplog):
    caplog.set_level(logging.DEBUG, "uvicorn.error")
    in_browser = {"subprotocols": ["realtime", "openai-insecure-api-key.sesame"]}
    for options, subprotocol in [({"additional_headers": KEY}, None), (in_browser, "realtime")]:
        async with session_with(http, **options) as client:
            await client.say("private ")
            assert await client.transcript() == "private" and client.websocket.subprotocol == subprotocol
            assert llm.calls[-1].tenant == "key-2"
    assert "WebSocket" in caplog.text and "sesame" not in caplog.text and "private" not in caplog.text


async def test_a_refused_handshake_gets_the_usual_error_and_a_usage_line(http, usage_log):
    keyed = {"additional_headers": KEY}
    refusals = [
        await refusal(http),
        await refusal(http, subprotocols=["realtime", "openai-insecure-api-key.wrong"]),
        await refusal(http, origin="https://elsewhere.example", **keyed),
        await refusal(http, "model=unknown", **keyed),
        await refusal(http, "model=chat", **keyed),
        await refusal(http, "intent=conversation", **keyed),
        await refusal(http, "call_id=1", **keyed),
    ]
    assert refusals == [
        *[(401, "invalid_api_key")] * 2,
        (403, "forbidden"),
        (404, "model_not_found"),
        *[(400, "unsupported")] * 3,
    ]
    lines = [(line["call"], line["outcome"], line["tenant"]) for line in usage_log() if line["outcome"] != "abort"]
    assert lines == [("Transcribe", code, "" if status in (401, 403) else "key-2") for status, code in refusals]


async def test_without_a_replica_the_handshake_is_refused():
    async with running_gateway(f"127.0.0.1:{free_ports(1)[0]}") as http:
        assert await refusal(http) == (503, "unavailable")


async def test_a_gateway_that_drains_takes_no_new_session(llm, monkeypatch):
    apps, create_app = [], server.create_app
    monkeypatch.setattr(server, "create_app", lambda *arguments: apps.append(create_app(*arguments)) or apps[0])
    async with running_gateway(llm.address) as http:
        apps[0].state.draining = True
        assert await refusal(http) == (503, "unavailable")


async def test_a_session_that_reaches_no_replica_has_a_usage_line(http, usage_log):
    async with session_with(http, additional_headers=KEY | {"X-Request-Id": "lost"}) as client:
        await client.update({"user": "ann"}, transcription={"model": "unknown"})

    def lines():
        return [(line["outcome"], line["user"]) for line in usage_log() if line["request_id"] == "lost"]

    await eventually(lines)
    assert lines() == [("model_not_found", "ann")]


async def test_own_and_allowed_pages_connect_with_or_without_the_root_path(http):
    proxied = KEY | {"X-Forwarded-Host": "public.example", "X-Request-Id": "mine"}
    for path, origin in [("", str(http.base_url)), ("/llm", SITE), ("/llm", "https://public.example")]:
        async with session_with(http, path=f"{path}/v1/realtime", origin=origin, additional_headers=proxied) as client:
            assert client.websocket.response.headers["x-request-id"] == "mine"
            assert (await scrape(http))("realtime_sessions_open") >= 1

    async def all_are_counted():
        total = await scrape(http)
        return not total("realtime_sessions_open") and total("http_requests_total", route="/v1/realtime", status="101")

    await eventually(all_are_counted)


async def test_a_session_is_one_span_of_its_callers_trace(llm, monkeypatch):
    provider, spans = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(
        tracing, "exporting", lambda *_: contextlib.nullcontext(tracing.Tracer(provider.get_tracer("")))
    )
    parent = {"traceparent": f"00-{7:032x}-{1:016x}-01"}
    async with running_gateway(llm.address) as http, session_with(http, additional_headers=parent):
        pass
    (span,) = spans.get_finished_spans()
    assert (span.name, span.context.trace_id) == ("GET /v1/realtime", 7)


async def test_other_requests_are_not_upgraded(http):
    assert "WebSocket" in error_of(await http.get("/v1/realtime", headers=KEY), 426)["message"]
    assert await refusal(http, path="/v1/other", additional_headers=KEY) == (404, "not_found")
    for protocol in ("h2c", "websocket"):
        upgrade = KEY | {"Connection": "Upgrade", "Upgrade": protocol}
        assert (await http.get("/ping", headers=upgrade)).json() == {"status": "ok"}
        error_of(await http.post("/v1/realtime", headers=upgrade), 405)


@pytest.mark.slow
async def test_a_revoked_key_ends_its_session_after_the_open_item(llm, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("acme: sesame")
    async with (
        running_gateway(llm.address, api_key_file=str(keys)) as http,
        session_with(http, additional_headers=KEY) as client,
    ):
        await client.say("Last")
        await client.until("delta")
        keys.write_text("{}")
        assert await client.transcript() == "Last" and llm.calls[-1].tenant == "acme"
        assert await client.ending() == ("invalid_api_key", 1008)


async def test_a_session_times_out_unless_its_client_pings_or_is_owed_text(llm, monkeypatch):
    """The sessions have a clock that the test sets."""
    now_s = 0.0
    monkeypatch.setattr(
        realtime_session, "time", clock := type("Clock", (), {"monotonic": staticmethod(lambda: now_s)})
    )
    monkeypatch.setattr(websocket, "time", clock)
    monkeypatch.setattr(llm, "answers", asyncio.Event())
    async with running_gateway(llm.address) as http, contextlib.AsyncExitStack() as stack:
        waiting, pinging, stalled = [await stack.enter_async_context(session_with(http)) for _ in range(3)]
        await waiting.say("slow ")
        await waiting.until("committed")
        await stalled.say("Cut")
        await stalled.until("delta")
        await stalled.update()
        now_s = 50.0
        await (await pinging.websocket.ping())
        now_s = 100.0
        await stalled.until("committed")
        llm.answers.set()
        assert await stalled.transcript() == "Cut" and await stalled.ending() == ("stalled", 1008)
        assert await waiting.transcript() == "slow"
        for client in (waiting, pinging):
            assert (await client.update())["type"] == "session.updated"


async def test_no_timer_of_the_http_connection_outlives_the_upgrade(http, monkeypatch):
    upgraded = []
    upgrade = connection.BoundedConnection.handle_websocket_upgrade
    monkeypatch.setattr(
        connection.BoundedConnection, "handle_websocket_upgrade", lambda self: (upgraded.append(self), upgrade(self))
    )
    async with session_with(http, additional_headers=KEY):
        assert [(each._timer, each.timeout_keep_alive_task) for each in upgraded] == [(None, None)]


@pytest.mark.slow
async def test_an_append_may_have_15_mib_and_a_larger_message_ends_the_session(http):
    async with session_with(http, additional_headers=KEY) as client:
        await client.append(bytes((15 << 20) // LETTER_BYTES * LETTER_BYTES - 3 * LETTER_BYTES) + spoken("hi "))
        assert await client.transcript() == "hi"
        with pytest.raises(ConnectionClosed):
            await client.append(bytes(16 << 20))
            await client.next()
        assert client.websocket.close_code == 1009


async def test_a_message_of_endless_frames_ends_the_session(http, monkeypatch):
    monkeypatch.setattr(websocket, "_MAX_FRAMES", 5)
    async with session_with(http, additional_headers=KEY) as client:
        await client.websocket.send(['{"type":', "", "", '"input_audio_buffer.clear"}'])
        await client.until("cleared")
        with pytest.raises(ConnectionClosed):
            await client.websocket.send([""] * 6)
            await client.next()
        assert client.websocket.close_code == 1009


async def test_held_audio_is_bounded_and_charged_until_its_item_ends(llm, monkeypatch):
    monkeypatch.setattr(outbox, "_MAX_KEPT_BYTES", 8 * LETTER_BYTES)
    async with (
        running_gateway(llm.address, max_queued_bytes=10 * LETTER_BYTES) as http,
        session_with(http) as first,
        session_with(http) as second,
    ):
        await first.update(**BY_HAND)
        await first.say("a" * 20)
        await first.update()
        await second.append(spoken("abc "), event_id="too much")
        error = (await second.until("error"))["error"]
        assert (error["code"], error["event_id"]) == ("queue_full", "too much")
        await second.say("a ")
        assert await second.transcript() == "a"
        await first.send("input_audio_buffer.commit")
        assert await first.transcript() == "a" * 20
        await first.say("a")
        for _ in range(3):  # Silence is not held either.
            await second.say("    abc ")
            assert await second.transcript() == "abc"


@pytest.mark.slow
async def test_a_client_that_is_ahead_is_slowed_and_loses_nothing(llm, monkeypatch):
    monkeypatch.setattr(llm, "reads", asyncio.Event())
    piece, num_pieces = spoken(" " * 200), 0
    async with running_gateway(llm.address) as http, session_with(http) as client:

        async def send_all():
            nonlocal num_pieces
            while not llm.reads.is_set() and num_pieces < 60:
                await client.append(piece)
                num_pieces += 1

        sending = asyncio.create_task(send_all())
        earlier = None
        while earlier != (earlier := num_pieces):
            await asyncio.sleep(0.2)
        assert not sending.done()
        llm.reads.set()
        await sending
        await client.say("end ")
        assert await client.transcript() == "end"
        assert client.story()[0] == f"1 speech_started {num_pieces * 20_000}"
