"""Every request leaves one usage line, and a log that cannot take it says so."""

import asyncio
import re
import socket
from collections import Counter

import pytest

from support.calls import eventually, request
from support.processes import free_ports
from support.rest import CHAT, body, error_of, image, running_gateway, scrape
from support.stack import refusal, running_llm
from support.usage import Outlet, documented_bill, small_pipe
from triptych.v1 import llm_pb2
from triptych_common.telemetry import streams, usage_log
from triptych_common.telemetry.line_writer import LineWriter
from triptych_common.telemetry.metrics import Metrics
from triptych_common.telemetry.shared_file import SharedFile
from triptych_common.telemetry.usage import Attempt, Timings, Usage, UsageRecord
from triptych_gateway.middleware.refusals import CALLS
from triptych_gateway.routes import audio, generation

KEY = {"Authorization": "Bearer secret-key"}
FORMAT_1 = {
    "time": "2026-01-02T03:04:05.678+00:00",
    "request_id": "order-17",
    "trace_id": None,
    "model": "tiny",
    "call": "Generate",
    "outcome": "stop",
    "usage": {
        "prompt_tokens": 81,
        "completion_tokens": 12,
        "total_tokens": 93,
        "prompt_tokens_details": {
            "text_tokens": 17,
            "image_tokens": 64,
            "audio_tokens": 0,
            "video_tokens": 0,
            "encoder_tokens": 64,
            "cached_tokens": 0,
        },
    },
    "timings": {
        f"{stage}_ms": 1.5 for stage in ("preprocess", "encode", "queue", "prefill", "decode", "first_token", "total")
    },
}


@pytest.fixture(scope="module")
async def stack(tiny_llama, tmp_path_factory):
    """An LLM service and a gateway, each with a log of its own."""
    llm_log, gateway_log = (Outlet(tmp_path_factory.mktemp("usage") / "log") for _ in range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "usage_writer", llm_log.writer)
        async with running_llm(tiny_llama) as llm:
            patch.setattr(streams, "usage_writer", gateway_log.writer)
            async with running_gateway(llm.address, api_key=("secret-key",), max_request_size=10_000) as http:
                patch.undo()
                http.headers.update(KEY)
                yield llm, http, llm_log, gateway_log


@pytest.fixture
def new_lines(stack):
    """A function that gives the lines of both services since the test began."""
    logs = stack[2:]
    counts = [len(log.lines()) for log in logs]
    yield lambda: [line for log, count in zip(logs, counts, strict=True) for line in log.lines()[count:]]
    for log in logs:
        log.mend()


def shape(value):
    return {name: shape(each) for name, each in value.items()} if isinstance(value, dict) else type(value)


def record(outcome, tokens=0):
    return UsageRecord(Attempt("Generate", "a"), "gateway", "", outcome, Usage(tokens), Timings())


def test_every_route_that_generates_is_recorded():
    assert CALLS.keys() == {route.path for module in (generation, audio) for route in module.router.routes}


async def test_each_request_has_exactly_one_line_in_one_format(stack, new_lines):
    _, http, _, _ = stack
    cases = [
        *(
            (path, {"headers": {"Authorization": "Bearer secret-guess"}}, "gateway", "invalid_api_key")
            for path in CALLS
        ),
        *((path, {"content": "{secret"}, "gateway", "invalid_request") for path in CALLS),
        (CHAT, {"json": body("secret" * 2000)}, "gateway", "too_large"),
        (CHAT, {"json": body(image("file:///secret.png"))}, "gateway", "forbidden_url"),
        (CHAT, {"json": body(image("data:image/png;base64,secret!"))}, "gateway", "invalid_media"),
        ("/v1/completions", {"json": {"prompt": ["a", "b"], "model": "secret"}}, "gateway", "model_not_found"),
        (CHAT, {"json": body("secret", temperature=-1)}, "llm", "invalid_request"),
        (CHAT, {"json": body("secret", stream=True)}, "llm", "length"),
    ]
    expected = {}
    for path, options, source, outcome in cases:
        response = await http.post(path, **options)
        expected[response.headers["x-request-id"]] = CALLS[path], source, outcome
    await http.post("/tokenize", content="{")
    await http.get(CHAT)
    lines = new_lines()
    assert {line["request_id"]: (line["call"], line["source"], line["outcome"]) for line in lines} == expected
    assert len({line["id"] for line in lines}) == len(lines) == len(cases) and "secret" not in str(lines)
    added = {"id": str, "attempt": int, "source": str, "tenant": str, "user": str, "audio_seconds": float}
    assert all(shape(line) == shape(FORMAT_1) | added for line in lines)


async def test_a_client_that_leaves_has_one_line(stack, new_lines):
    _, http, _, _ = stack
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as uploading:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nAuthorization: {KEY['Authorization']}\r\nContent-Length: 99"
        uploading.sendall(f"{head}\r\n\r\n{{".encode())
    await eventually(new_lines)
    async with http.stream("POST", CHAT, json=body("a", max_tokens=900, stream=True)):
        pass
    await eventually(lambda: len(new_lines()) == 2)
    await http.get("/health")  # By now the gateway has heard that the replica lives.
    assert [(line["source"], line["outcome"]) for line in new_lines()] == [("llm", "abort"), ("gateway", "abort")]


async def test_a_request_that_finds_no_replica_has_a_line(tmp_path, monkeypatch):
    log = Outlet(tmp_path / "log")
    monkeypatch.setattr(streams, "usage_writer", log.writer)
    monkeypatch.setattr("triptych_common.rpc.replicas._CONNECT_WAIT_S", 0.01)
    async with running_gateway(f"127.0.0.1:{free_ports(1)[0]}") as http:
        assert error_of(await http.post(CHAT, json=body("a")), 503)
    assert [(line["outcome"], line["model"]) for line in log.lines()] == [("unavailable", "")]


async def test_a_repeated_request_id_is_billed_each_time_and_a_retry_once(stack, new_lines):
    llm, http, _, _ = stack
    for _ in range(2):
        await http.post("/v1/completions", json={"prompt": ["a", "b"], "max_tokens": 1}, headers={"X-Request-Id": "x"})
        await llm.generate(request("a", request_id="x", max_tokens=1))
    for number in (1, 2):
        await llm.generate(request("a", max_tokens=number, attempt=llm_pb2.Attempt(id="ab" * 16, number=number)))
    bill = documented_bill([*new_lines(), FORMAT_1, FORMAT_1 | {"time": "2026-01-02T03:04:06.789+00:00"}])
    assert (bill["requests"], bill["completion_tokens"]) == (6 + 1 + 2, 6 + 2 + 2 * 12)


async def test_a_bad_attempt_is_refused(stack):
    llm, *_ = stack
    for attempt, param in (({"id": "mine", "number": 1}, "attempt.id"), ({"id": "ab" * 16}, "attempt.number")):
        assert (await refusal(llm.generate(request("a", attempt=attempt)))).param == param


@pytest.mark.parametrize("service", ["llm", "gateway"])
async def test_a_full_disk_shows_and_stops_new_work_only_when_memory_is_full_too(
    stack, new_lines, service, monkeypatch
):
    llm, http, llm_log, gateway_log = stack

    async def health():
        response = await http.get("/health")
        report = response.json()
        problem = (report["llm"][0] if service == "llm" else report).get("usage_log", "")
        assert bool((await llm.info()).usage_log.problem) == (service == "llm" and bool(problem))
        return response.status_code, report["status"], "No space left on device" in problem

    log = llm_log if service == "llm" else gateway_log
    log.fill_disk()
    assert [(await http.post(CHAT, json=chat)).status_code for chat in (body("a"), {})] == [200, 400]
    await eventually(lambda: log.writer.backlog().failure)
    assert await health() == (200, "degraded", True)
    total = await scrape(http)
    assert total("usage_log_failing") == total("usage_log_waiting_lines") == 1

    monkeypatch.setattr(usage_log, "_FULL_BYTES", 1)
    assert "usage log" in error_of(await http.post(CHAT, json=body("a")), 503)["message"]
    assert await health() == (503, "unavailable", True)

    log.mend()
    assert Counter(line["outcome"] for line in new_lines()) == {"length": 1, "invalid_request": 1, "unavailable": 1}
    assert await health() == (200, "ok", False)
    assert (await http.post(CHAT, json=body("a"))).status_code == 200


async def test_an_answer_ends_only_after_its_line_is_written(stack, new_lines, monkeypatch):
    llm, _, llm_log, _ = stack
    may_write = asyncio.Event()
    loop = asyncio.get_running_loop()
    real_append = SharedFile.append

    def append(file, lines):
        asyncio.run_coroutine_threadsafe(may_write.wait(), loop).result()
        real_append(file, lines)

    monkeypatch.setattr(SharedFile, "append", append)
    monkeypatch.setattr(usage_log, "_PROMPT_WRITE_S", 60)
    answer = asyncio.ensure_future(llm.generate(request("a", max_tokens=1)))
    await eventually(lambda: llm_log.writer.backlog().lines)
    await asyncio.wait([answer], timeout=0.05)
    was_held = not answer.done()
    may_write.set()
    await answer
    assert was_held and len(new_lines()) == 1


def test_a_flood_of_refusals_pushes_out_no_tokens_and_stops_nothing(monkeypatch):
    monkeypatch.setattr(usage_log, "_TOKENLESS_BYTES", 20_000)
    monkeypatch.setattr(usage_log, "_FULL_BYTES", 80_000)
    metrics = Metrics()
    with small_pipe() as (reader, descriptor):
        log = usage_log.UsageLog(writer := LineWriter(SharedFile(descriptor)), metrics)
        for number in range(1000):
            log.write(record("invalid_request") if number % 50 else record("unavailable", tokens=1))
        log.write(record("last", tokens=1))
        log.check_room()
        outcomes = Counter()
        while "last" not in outcomes:
            outcomes.update(re.findall(r'"outcome": "(\w+)"', reader.readline().decode()))
        writer.flush(60)
    dropped = metrics.registry.get_sample_value("usage_log_dropped_lines_total")
    assert outcomes["unavailable"] == 20 and outcomes["invalid_request"] == 980 - dropped < 100


def test_keyless_requests_have_an_allowance_of_lines_for_each_hour(tmp_path, monkeypatch):
    monkeypatch.setattr(usage_log, "_KEYLESS_LINES_AN_HOUR", 3)
    outlet = Outlet(tmp_path / "log")
    log = usage_log.UsageLog(outlet.writer, Metrics())
    for now in (0, 3599, 3600):
        with monkeypatch.context() as patch:
            patch.setattr(usage_log.time, "monotonic", lambda now=now: now)
            for outcome in ["invalid_api_key", "queue_full"] * 5:
                log.write(record(outcome))
    assert Counter(line["outcome"] for line in outlet.lines()) == {"invalid_api_key": 6, "queue_full": 15}
