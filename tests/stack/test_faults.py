"""Two encoders, two LLM services and a gateway as real processes, which are killed, frozen, drained and flooded."""

import asyncio
import itertools
import json
import signal
import socket
import uuid
from collections import Counter

import grpc
import httpx
import pytest

from support.calls import eventually, read_reply, request
from support.cluster import caller_of, close_gates, holder, running_cluster
from support.pictures import noise
from support.processes import free_ports
from support.recordings import sound, wav
from support.rest import CHAT, body, error_of, events, scrape
from support.usage import documented_bill
from triptych_common.rpc import channels

pytestmark = pytest.mark.slow

SEQS = 4
QUEUE = 4
TILES = 7  # Of each `new_image`.
LOSSES = pytest.mark.parametrize("loss", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])

_seeds = itertools.count(100)  # Beyond the seeds that tests name, whose images an encoder may have cached.


@pytest.fixture(scope="module")
async def processes(tiny_vlm, tmp_path_factory):
    flags = {
        "encoder": ["--encoder-batch-memory", 1],  # One tile at a time.
        "llm": ["--peer-timeout", 6, "--max-num-seqs", SEQS, "--max-num-queued-reqs", QUEUE],
        "gateway": ["--peer-timeout", 6],
    }
    async with running_cluster(tiny_vlm, tmp_path_factory.mktemp("logs"), 2, **flags) as cluster:
        yield cluster


@pytest.fixture
async def cluster(processes):
    """Whatever a test does, nothing stays held, and no service logs a traceback."""
    await processes.mend()
    yield processes
    await processes.mend()
    await eventually(processes.is_idle)
    for service in processes.services:
        log = service.log.read_text()
        service.log.write_text("")
        assert "Traceback" not in log, log


def new_image():
    return noise(next(_seeds))


def ask(cluster, *parts, **fields):
    return asyncio.ensure_future(cluster.http.post(CHAT, json=body(*parts, **fields)))


def text_of(response):
    assert response.status_code == 200, response.text
    if response.headers["content-type"] == "application/json":
        return response.json()["choices"][0]["message"]["content"]
    *chunks, done = events(response)
    assert done == "[DONE]"
    return "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])


async def afresh(cluster, *parts, **fields):
    """The answer that no prefix cache has a part in."""
    return await ask(cluster, *parts, cache_salt=uuid.uuid4().hex, **fields)


async def open_stream(cluster, *parts, **fields):
    """Returns once the request is accepted."""
    chat = cluster.http.build_request("POST", CHAT, json=body(*parts, stream=True, **fields))
    return await cluster.http.send(chat, stream=True)


async def first_text(lines):
    async for line in lines:
        if line and json.loads(line[6:])["choices"][0]["delta"].get("content"):
            return


async def last_event(lines):
    rest = [line async for line in lines if line]
    assert "data: [DONE]" not in rest
    return json.loads(rest[-1][6:])


@LOSSES
async def test_the_rows_that_a_lost_encoder_owed_come_from_the_other(cluster, loss):
    image = new_image()
    delivered = sum(llm.gates["rows"].passed for llm in cluster.llms)
    close_gates(cluster.encoders, "tower", after=2)
    asked = ask(cluster, image, "?", max_tokens=30)
    lost = await holder(cluster.encoders, "tower")
    (other,) = [each.gates["tower"] for each in cluster.encoders if each is not lost]
    before = other.passed
    await eventually(lambda: sum(llm.gates["rows"].passed for llm in cluster.llms) == delivered + 2)
    lost.signal(loss)
    resumed = await asked
    assert other.passed - before == TILES - 2
    await cluster.until("degraded")
    whole = await afresh(cluster, image, "?", max_tokens=30)
    assert (text_of(resumed), resumed.json()["usage"]) == (text_of(whole), whole.json()["usage"])


@LOSSES
async def test_with_no_encoder_left_media_gets_a_503_and_text_an_answer(cluster, loss):
    close_gates(cluster.encoders, "tower")
    asked = ask(cluster, new_image())
    await eventually(lambda: any(each.gates["tower"].holds for each in cluster.encoders))
    for encoder in cluster.encoders:
        encoder.signal(loss)
    assert "encoder" in error_of(await asked, 503)["message"]
    later = await ask(cluster, new_image(), stream=True)
    assert error_of(later, 503)["code"] == "unavailable" and later.headers["retry-after"]
    assert text_of(await ask(cluster, "a", max_tokens=30))
    health = await cluster.health()
    assert (health["status"], [each["serving"] for each in health["encoder"]]) == ("degraded", [False, False])


@LOSSES
async def test_a_lost_llm_service_costs_only_the_answers_that_had_begun(cluster, loss):
    chat = {"max_tokens": 300, "cache_salt": uuid.uuid4().hex}  # One conversation, so one replica.
    close_gates(cluster.llms, "step", after=5)
    unstreamed = ask(cluster, "a", **chat)
    lost = await holder(cluster.llms, "step")
    begun = (await open_stream(cluster, "a", **chat)).aiter_lines()
    lost.gates["step"].close(after=40)
    await first_text(begun)
    await eventually(lambda: lost.gates["step"].holds)
    silent = await open_stream(cluster, "a", **chat)
    lost.signal(loss)

    assert (await last_event(begun))["error"]["code"] == "unavailable"
    await silent.aread()
    whole = await afresh(cluster, "a", max_tokens=300)
    assert text_of(await unstreamed) == text_of(silent) == text_of(whole)
    assert (await unstreamed).json()["usage"]["completion_tokens"] == 300


def post(cluster, path, fields, name, stream=False):
    """Sends a request whose id is `name`. With `stream` it is done once the response starts."""
    sent = cluster.http.build_request("POST", path, json=fields, headers={"X-Request-Id": name})
    return asyncio.ensure_future(cluster.http.send(sent, stream=stream))


async def only_line(cluster, name):
    await eventually(lambda: cluster.usage_lines(name))
    (line,) = cluster.usage_lines(name)
    return line


async def growth_of(cluster, metric):
    """Gives a function that says whether the metric has grown by so much since now."""
    before = (await scrape(cluster.http))(metric)

    async def has_grown(amount):
        return (await scrape(cluster.http))(metric) - before >= amount

    return has_grown


async def read_until_tokens(lines, count):
    """The usage of the chunk with which a stream reaches that many tokens."""
    async for line in lines:
        if line and (usage := json.loads(line[6:])["usage"])["completion_tokens"] == count:
            return usage
    raise AssertionError("The stream ended first.")


def counted_chat(*parts, **fields):
    """A stream with a chunk, and the usage so far, for every token."""
    options = {"stream": True, "stream_options": {"continuous_usage_stats": True}, "logprobs": True}
    return body(*parts, max_tokens=300, **options, **fields)


async def test_the_gateway_bills_exactly_what_a_killed_replica_delivered(cluster):
    image = new_image()
    await ask(cluster, image, "?")  # For a hit in the prefix cache.
    close_gates(cluster.llms, "step", after=20)
    lines = (await post(cluster, CHAT, counted_chat(image, "?"), "killed", stream=True)).aiter_lines()
    delivered = await read_until_tokens(lines, 20)
    (await holder(cluster.llms, "step")).kill()
    assert (await last_event(lines))["error"]["code"] == "unavailable"
    line = await only_line(cluster, "killed")
    assert (line["source"], line["model"], line["outcome"], line["attempt"]) == ("gateway", "tiny", "unavailable", 1)
    assert line["usage"] == delivered
    assert all(delivered["prompt_tokens_details"][f"{kind}_tokens"] for kind in ("text", "image", "cached"))


async def test_every_route_is_billed_when_the_last_replica_is_killed(cluster):
    last, other = cluster.llms
    other.kill()
    last.gates["step"].close()
    whole = post(cluster, CHAT, body("a", max_tokens=300), "whole")
    await eventually(lambda: last.gates["step"].holds)
    long = {"ignore_eos": True, "temperature": 0, "stream": True}
    streams = [
        await post(cluster, "/v1/responses", long | {"input": "b"}, "responses", stream=True),
        await post(cluster, "/v1/completions", long | {"prompt": ["c", "d"], "max_tokens": 300}, "list", stream=True),
    ]
    assert [stream.status_code for stream in streams] == [200, 200]
    generated = await growth_of(cluster, "generation_tokens_total")
    last.gates["step"].close(after=10)  # The first step is the first request's alone.
    await eventually(lambda: generated(10 + 3 * 9))
    last.kill()
    assert error_of(await whole, 503) and all([b"error" in await stream.aread() for stream in streams])
    await eventually(lambda: len(cluster.gateway.usage_lines()) >= 4)
    lines = cluster.gateway.usage_lines()
    counts = {line["request_id"]: line["usage"]["completion_tokens"] for line in lines}
    assert counts == {"whole": 10, "responses": 9, "list": 9, "list-1": 0}  # A list is read a prompt at a time.
    assert len({line["id"] for line in lines}) == 4 and all(line["usage"]["prompt_tokens"] for line in lines)


async def test_a_killed_transcription_is_billed_for_its_audio_and_the_segments_sent(tiny, tmp_path):
    async with running_cluster(tiny("whisper"), tmp_path) as cluster:
        (llm,) = cluster.llms
        form = {"data": {"temperature": "0.1", "stream": "true"}, "files": {"file": ("a.wav", wav(sound(0, 299)))}}
        async with cluster.http.stream("POST", "/v1/audio/transcriptions", **form) as response:
            lines = response.aiter_lines()
            assert "transcript.text.delta" in await anext(lines)
            llm.gates["step"].close()
            await eventually(lambda: llm.gates["step"].holds)
            generated = (await scrape(cluster.http))("generation_tokens_total")
            llm.kill()
            assert (await last_event(lines))["error"]["code"] == "unavailable"
        line = await only_line(cluster, response.headers["x-request-id"])
    assert (line["call"], line["usage"]["prompt_tokens_details"]["audio_tokens"]) == ("Transcribe", 15_000)
    assert line["usage"]["completion_tokens"] == generated > 0


async def test_a_client_that_gives_up_on_a_frozen_replica_is_still_billed(cluster):
    close_gates(cluster.llms, "step", after=5)
    response = await post(cluster, CHAT, counted_chat("a"), "impatient", stream=True)
    delivered = await read_until_tokens(lines := response.aiter_lines(), 5)
    lost = await holder(cluster.llms, "step")
    lost.signal(signal.SIGSTOP)
    await lines.aclose()
    await response.aclose()
    line = await only_line(cluster, "impatient")
    assert (line["source"], line["outcome"], line["usage"]) == ("gateway", "abort", delivered)
    lost.kill()


async def test_a_request_with_several_lines_is_billed_once(cluster):
    salt = uuid.uuid4().hex  # One conversation, so one replica.
    close_gates(cluster.llms, "step", after=5)
    lines = (await post(cluster, CHAT, counted_chat("a", cache_salt=salt), "twice-cut", stream=True)).aiter_lines()
    delivered = await read_until_tokens(lines, 5)
    lost = await holder(cluster.llms, "step")
    accepted = await growth_of(cluster, "prompt_tokens_total")
    retried = post(cluster, CHAT, body("a", cache_salt=salt), "twice-retried")
    await eventually(lambda: accepted(delivered["prompt_tokens"]))
    lost.signal(signal.SIGSTOP)
    answered = (await retried).json()["usage"]
    await last_event(lines)
    lost.resume()  # It now writes lines of its own.
    await eventually(lambda: len(cluster.usage_lines("twice")) == 4)
    logged = cluster.usage_lines("twice")
    assert sorted((line["request_id"], line["attempt"], line["source"]) for line in logged) == [
        *(("twice-cut", 1, source) for source in ("gateway", "llm")),
        *(("twice-retried", attempt, "llm") for attempt in (1, 2)),
    ]
    totals = {name: delivered[name] + answered[name] for name in ("prompt_tokens", "completion_tokens")}
    assert documented_bill(logged) == {"requests": 2} | totals


async def test_services_start_in_any_order(cluster):
    for service in cluster.services:
        service.kill()
    cluster.gateway.start()
    await cluster.until("unavailable")
    assert error_of(await ask(cluster, "a", model="tiny"), 503)
    cluster.llms[1].start()
    await cluster.until("degraded")
    assert text_of(await ask(cluster, "a", max_tokens=30)) and error_of(await ask(cluster, new_image()), 503)
    await cluster.mend()
    assert (await ask(cluster, new_image())).status_code == 200


async def test_an_llm_service_drains(cluster):
    (health_port,) = free_ports(1)
    leaving, other = cluster.llms
    other.kill()
    leaving.kill()
    leaving.start("--health-port", health_port)
    await leaving.until_serving()
    await cluster.until("degraded")
    assert channels.is_serving(f"127.0.0.1:{health_port}")
    leaving.gates["step"].close(after=3)
    open_request = await open_stream(cluster, "a", max_tokens=40)
    await cluster.mend(but=leaving)

    leaving.signal(signal.SIGTERM)
    await eventually(lambda: not channels.is_serving(f"127.0.0.1:{health_port}"))
    await cluster.until("degraded")
    elsewhere = await ask(cluster, "a", max_tokens=40)
    assert leaving.lives
    leaving.gates["step"].open()
    await open_request.aread()
    assert text_of(open_request) == text_of(elsewhere) != "" and await leaving.exit_status() == 0


async def test_the_gateway_turns_unready_and_then_drains(cluster):
    cluster.gateway.kill()
    cluster.gateway.start("--drain-delay", 5)
    await cluster.until("ok")
    close_gates(cluster.llms, "step", after=3)
    open_request = await open_stream(cluster, "a", max_tokens=40)
    cluster.gateway.signal(signal.SIGTERM)
    while "connection" not in (probe := await cluster.http.get("/health")).headers:
        pass
    assert (probe.status_code, probe.json()["status"], probe.headers["connection"]) == (503, "draining", "close")
    late = await open_stream(cluster, "a", max_tokens=40)
    await cluster.until("no answer")
    for llm in cluster.llms:
        llm.resume()
    await asyncio.gather(open_request.aread(), late.aread())
    assert text_of(open_request) == text_of(late) != "" and await cluster.gateway.exit_status() == 0


async def test_an_answer_that_outlasts_the_drain_ends_with_an_error_event(cluster):
    cluster.gateway.kill()
    cluster.gateway.start("--drain-timeout", 0.2)
    await cluster.until("ok")
    close_gates(cluster.llms, "step", after=3)
    lines = (await open_stream(cluster, "a", max_tokens=40)).aiter_lines()
    cluster.gateway.signal(signal.SIGTERM)
    assert (await last_event(lines))["error"]["code"] == "unavailable"
    assert await cluster.gateway.exit_status() == 0


async def test_a_rolling_restart_under_load_loses_no_request(cluster):
    prompts = [["a"], [new_image()], ["b", new_image()]]
    answers = Counter()
    rolling = True

    async def client(parts):
        expected = text_of(await ask(cluster, *parts, max_tokens=20))
        for stream in itertools.takewhile(lambda _: rolling, itertools.cycle((False, True))):
            assert text_of(await afresh(cluster, *parts, max_tokens=20, stream=stream)) == expected
            answers[parts[0]] += 1

    async with asyncio.TaskGroup() as clients:
        for parts in prompts:
            clients.create_task(client(parts))
        for service in (*cluster.encoders, *cluster.llms):
            answers.clear()
            await eventually(lambda: len(answers) == len(prompts))
            service.signal(signal.SIGTERM)
            assert await service.exit_status() == 0
            await cluster.mend()
        rolling = False


async def test_in_a_burst_each_request_gets_an_answer_or_a_429(cluster):
    capacity = len(cluster.llms) * (SEQS + QUEUE)
    close_gates(cluster.llms, "step")
    burst = [ask(cluster, f"{i}", *[noise(i % 5)] * (i % 2), stream=i % 3 == 0) for i in range(10 * capacity)]
    while sum(each.done() for each in burst) < len(burst) - capacity:
        assert (await cluster.health())["status"] == "ok"
    await cluster.mend()
    responses = await asyncio.gather(*burst)
    for response in responses:
        if response.status_code == 429:
            assert error_of(response, 429)["code"] == "queue_full" and response.headers["retry-after"]
        else:
            text_of(response)
    assert 2 * QUEUE <= sum(each.status_code == 200 for each in responses) <= capacity


async def test_a_reader_that_stalls_holds_no_blocks_and_delays_nobody(cluster):
    async with caller_of(cluster.llms[0]) as llm:
        unread = llm.stub.Generate(request("a", max_tokens=600))
        first = await unread.read()
        stalled = await open_stream(cluster, "a", max_tokens=600)
        prompt = await ask(cluster, "a", max_tokens=600)
        await eventually(llm.is_idle)
        rest = []
        while not (event := await unread.read()).HasField("finished"):
            rest.append(event.delta.text)
    await stalled.aread()
    assert first.HasField("accepted") and "".join(rest) == text_of(stalled) == text_of(prompt)


async def test_a_disconnect_at_any_stage_leaves_nothing_behind(cluster):
    aborts = (await scrape(cluster.http))("request_success_total", finished_reason="abort")

    async def open_requests(count):
        async def counted():
            return (await scrape(cluster.http))("http_requests_open") == count

        await eventually(counted)

    with socket.create_connection(("127.0.0.1", cluster.gateway.port)) as uploading:
        uploading.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: 999\r\n\r\n{{".encode())
        await open_requests(1)
    await open_requests(0)

    stages = [(cluster.encoders, "tower", 0), (cluster.encoders, "tower", 3), (cluster.llms, "step", 0)]
    stages += [(cluster.llms, "step", 30)]
    for (services, gate, after), stream in itertools.product(stages, (False, True)):
        close_gates(services, gate, after)
        asked = ask(cluster, new_image(), stream=stream, max_tokens=500)
        await holder(services, gate)
        asked.cancel()
        aborts += 1

        async def recorded(count=aborts):
            return (await scrape(cluster.http))("request_success_total", finished_reason="abort") == count

        await eventually(recorded)
        await cluster.mend()
        await eventually(cluster.is_idle)


async def test_a_killed_gateway_frees_what_its_requests_held(cluster):
    close_gates(cluster.encoders, "tower")
    asked = ask(cluster, new_image())
    await holder(cluster.encoders, "tower")
    cluster.gateway.kill()
    with pytest.raises(httpx.TransportError):
        await asked
    for service in cluster.llms:
        async with caller_of(service) as llm:
            await eventually(llm.is_idle)


async def test_a_deadline_frees_what_its_request_held(cluster):
    close_gates(cluster.encoders, "tower")
    async with caller_of(cluster.llms[0]) as llm:
        with pytest.raises(grpc.aio.AioRpcError) as failure:
            await read_reply(llm.stub.Generate(request(new_image()), timeout=1))
        assert failure.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        await eventually(llm.is_idle)


async def test_rows_for_a_cancelled_request_reach_nobody_else(cluster):
    service = cluster.llms[0]
    mine, theirs = new_image(), new_image()
    async with caller_of(service) as llm:
        expected = [(await llm.generate(request(image, cache_salt="first"))).tokens for image in (mine, theirs)]
        service.gates["rows"].close(after=1)
        cancelled = llm.stub.Generate(request(theirs))
        await eventually(lambda: service.gates["rows"].holds)
        cancelled.cancel()
        later = [asyncio.ensure_future(llm.generate(request(image))) for image in (mine, theirs)]
        await eventually(lambda: '"abort"' in service.log.read_text())
        service.gates["rows"].open()
        assert [(await each).tokens for each in later] == expected and expected[0] != expected[1]
