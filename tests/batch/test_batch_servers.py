"""How `triptych batch` loads a server, and what it does when that is full, down or the wrong one."""

import asyncio
import base64
import email.utils
import time

import pytest
from aiohttp import web

from support.batches import Mock, line, refusal
from support.calls import eventually
from support.pictures import noise
from support.processes import free_ports
from support.recordings import sound, wav
from support.rest import body, running_gateway
from support.stack import running_llm
from triptych_cli.batch import client, progress, window
from triptych_common.errors import StartupError


@pytest.mark.parametrize(("queue", "flags", "expected"), [(256, [], 25), (4, [], 22), (256, ["--concurrency", 3], 3)])
async def test_it_keeps_a_few_more_in_flight_than_the_server_runs(files, mock, queue, flags, expected):
    names = files.fill(60)
    mock.capacity = {"max_concurrent_requests": 20, "max_queued_requests": queue}
    mock.answer = lambda *_: eventually(lambda: mock.most_open >= expected)
    assert await files.run(mock.url, *flags) == 0
    assert files.answered() == names and mock.most_open == expected


async def test_a_server_that_does_not_tell_is_found_out_by_its_refusals(files, mock):
    names = files.fill(60)

    async def answer(*_):
        if mock.open > 5:
            return refusal(429, "queue_full", Retry_After="0.02")
        await eventually(lambda: len(mock.seen) > 6)
        return None

    mock.answer = answer
    assert await files.run(mock.url) == 0
    assert files.answered() == names and len(mock.seen) > len(names)


@pytest.mark.parametrize("status", [429, 503])
async def test_retry_after_holds_back_every_line(files, mock, monkeypatch, status):
    pauses = []
    monkeypatch.setattr(window.Window, "pause", lambda _, seconds: pauses.append(seconds))
    mock.answer = lambda *_: asyncio.sleep(0, refusal(status, Retry_After="0.03") if len(mock.seen) == 1 else None)
    names = files.fill(1)
    assert await files.run(mock.url) == 0
    assert files.answered() == names and pauses == [0.03]


async def test_a_line_that_overtook_its_media_is_sent_again_after_it(files, mock):
    """The first line's upload is slow, and the last names media that nobody sends."""
    first, *_, last = names = files.fill(5)
    stored = []

    async def answer(name, *_):
        if name == first:
            await eventually(lambda: len(mock.seen) >= len(names))
            stored.append(name)
        return None if stored and name != last else refusal(400, "media_not_cached")

    mock.answer = answer
    assert await files.run(mock.url) == 3
    assert files.answered() == names[:-1] and len(mock.seen) == 9


def test_retry_after_may_be_a_date(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    headers = ["7", email.utils.formatdate(1e9 + 90, usegmt=True), "-1", "inf", "soon", ""]
    assert list(map(client._seconds, headers)) == [7, 90, 0, None, None, None]


async def test_the_window_pauses_narrows_and_grows_back(monkeypatch):
    now = 0.0

    async def sleep(seconds):
        nonlocal now
        now += seconds

    monkeypatch.setattr(window, "monotonic", lambda: now)
    monkeypatch.setattr(window, "asyncio", type("Clocked", (), {"sleep": sleep, "Event": asyncio.Event}))
    places = window.Window(4)
    async with places.place(), places.place():
        places.pause(3)
        places.narrow(3)
    async with places.place():
        assert now == 3
    places.widen()
    assert places.limit == 2
    now = 30
    for expected in (3, 4, 4):
        places.widen()
        assert places.limit == expected


async def test_it_rides_out_a_restart(files):
    names = files.fill(30)
    mock = Mock()
    (mock.port,) = free_ports(1)
    mock.answer = lambda name, _: eventually(lambda: name < "r010")
    async with mock.running():
        run = asyncio.create_task(files.run(mock.url, "--concurrency", 4))
        await eventually(lambda: len(mock.seen) == 14)
    troubles = iter([web.Response(status=502, text="<html>"), refusal(503), refusal(404), web.Response(text="<html>")])
    mock.answer = lambda *_: asyncio.sleep(0, next(troubles, None))
    async with mock.running():
        assert await run == 0
    assert files.answered() == names


async def test_a_server_that_stays_down_stops_the_run_and_costs_no_line(files, mock):
    names = files.fill(20)
    mock.answer = lambda name, _: asyncio.sleep(0, refusal(503, "unavailable") if name >= "r005" else None)
    with pytest.raises(StartupError, match=r"answered nothing for 0.05 s .* HTTP 503: No: unavailable"):
        await files.run(mock.url, "--max-downtime", 0.05, "--concurrency", 1)
    assert [result["custom_id"] for result in files.results()] == names[:5]


async def test_a_line_that_never_gets_an_answer_is_left_for_the_next_run(files, mock, capsys):
    async def answer(name, request):
        if name == "r001":
            request.transport.abort()

    mock.answer = answer
    files.fill(3)
    with pytest.raises(StartupError, match="tries them again"):
        await files.run(mock.url, "--concurrency", 1)
    assert [result["custom_id"] for result in files.results()] == ["r000", "r002"]
    assert "line 2 is left for the next run" in capsys.readouterr().err


async def test_a_wrong_address_key_or_model_costs_no_line(files, mock, monkeypatch):
    files.write(line("a", model="gpt-4o"), "{")
    with pytest.raises(StartupError, match=r"\(connection refused\); is `triptych serve` running"):
        await files.run(f"127.0.0.1:{free_ports(1)[0]}")
    mock.key = "right"
    with pytest.raises(StartupError, match="needs an API key"):
        await files.run(mock.url)
    with pytest.raises(StartupError, match="does not accept this API key"):
        await files.run(mock.url, "--api-key", "wrong")
    monkeypatch.setenv("TRIPTYCH_API_KEY", "right")
    with pytest.raises(StartupError, match="serves mock, not 'gpt-4o'"):
        await files.run(mock.url)
    assert files.results() == []
    assert await files.run(mock.url + "/v1", "--model", "mock") == 3 and files.answered() == ["a"]


async def test_a_key_that_is_withdrawn_stops_the_run_once_open_requests_have_ended(files, mock):
    files.fill(9)

    async def answer(name, _):
        if name != "r000":
            return refusal(401, "invalid_api_key")
        await eventually(lambda: len(mock.seen) == 2 and mock.open == 1)
        return None

    mock.answer = answer
    with pytest.raises(StartupError, match="API key"):
        await files.run(mock.url, "--concurrency", 2)
    assert [result["custom_id"] for result in files.results()] == ["r000"]


def test_the_estimate_goes_by_the_lines_that_the_server_answered(monkeypatch):
    monkeypatch.setattr(progress, "monotonic", lambda: 0)
    shown = progress.Progress(10)
    monkeypatch.setattr(progress, "monotonic", lambda: 60)
    shown.count({"response": None, "error": {"line": 1, "message": "Bad."}})
    assert shown.status() == "1 of 10 done, 1 failed, 0:01:00 elapsed"
    for _ in range(3):
        shown.count({"response": {}, "error": None})
    assert shown.status() == "4 of 10 done, 1 failed, 0:01:00 elapsed, about 0:02:00 left"
    monkeypatch.setattr(progress, "monotonic", lambda: 65)
    assert shown.status().endswith("about 0:01:55 left")


@pytest.mark.parametrize("is_terminal", [False, True])
async def test_progress_is_drawn_on_a_terminal_and_is_plain_lines_elsewhere(monkeypatch, capsys, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setattr(progress, "_LOG_LINE_S", 0.001)
    printed = []
    async with progress.Progress(5).shown():
        await eventually(lambda: printed.append(capsys.readouterr().err) or "0 of 5 done" in printed[-1])
    assert ("\x1b[" in "".join(printed)) == is_terminal


@pytest.mark.slow
async def test_every_route_of_real_services_and_their_usage(files, tiny, capsys, usage_log):
    audio = {"model": "ears", "file_url": "data:audio/wav;base64," + base64.b64encode(wav(sound(0, 1))).decode()}
    files.write(
        line("chat", **body(noise(0), "a", model="tiny")),
        line("text", "/v1/completions", model="tiny", prompt="a", max_tokens=2),
        line("responses", "/v1/responses", model="tiny", input="a", max_output_tokens=2),
        line("speech", "/v1/audio/transcriptions", **audio, language="en", temperature=0, seed=None),
        line("subtitles", "/v1/audio/transcriptions", **audio, response_format="vtt", timestamp_granularities=[]),
        line("damaged", **body(b"no image", model="tiny")),
    )
    async with (
        running_llm(tiny("smolvlm")) as eyes,
        running_llm(tiny("whisper"), served_model_name=("ears",)) as ears,
        running_gateway(eyes.address, ears.address) as http,
    ):
        assert await files.run(http.base_url) == 3
    results = {result["custom_id"]: result for result in files.results()}
    assert files.answered() == ["chat", "responses", "speech", "subtitles", "text"]
    assert results["subtitles"]["response"]["body"]["text"].startswith("WEBVTT")
    assert results["damaged"]["error"]["code"] == "invalid_media" and results["damaged"]["response"]["request_id"]
    billed = [entry["usage"] for entry in usage_log()]
    summary = capsys.readouterr().out
    assert f"\n{sum(usage['prompt_tokens'] for usage in billed):,} tokens in" in summary
    assert f" {sum(usage['completion_tokens'] for usage in billed):,} out" in summary
    assert "cut off at the token limit" in summary


async def test_real_limits_refuse_a_large_line_and_the_rest_go_on(files, tiny_llama):
    names = [f"r{number}" for number in range(6)]
    files.write(line("large", **body("a" * (16 << 20))), *(line(name, **body(name)) for name in names))
    async with (
        running_llm(tiny_llama, max_num_seqs=2, max_num_queued_reqs=2) as llm,
        running_gateway(llm.address, max_request_size=1 << 20) as http,
    ):
        assert await files.run(http.base_url) == 3
    assert files.answered() == names
    assert [result["error"]["code"] for result in files.results() if result["error"]] == ["too_large"]
