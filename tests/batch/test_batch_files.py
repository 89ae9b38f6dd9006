"""What `triptych batch` reads and writes, and how it resumes."""

import asyncio
import errno
import json
import os
import signal
import subprocess
import tracemalloc

import pytest

from support.batches import USAGE, line, refusal
from support.calls import eventually
from support.processes import TRIPTYCH, started
from triptych_common.errors import StartupError


async def test_results_have_openais_shape_and_totals_cover_earlier_runs(files, mock, capsys):
    files.fill(2)
    assert await files.run(mock.url) == 0
    result = next(result for result in files.results() if result["custom_id"] == "r000")
    assert result.pop("id").startswith("batch_req_")
    response = {"status_code": 200, "request_id": "", "body": {"for": "r000", "usage": USAGE}}
    assert result == {"custom_id": "r000", "response": response, "error": None}

    capsys.readouterr()
    names = files.fill(3)
    assert await files.run(mock.url) == 0
    assert sorted(mock.seen) == files.answered() == names
    assert capsys.readouterr().out == "3 requests: 3 succeeded, 0 failed\n30 tokens in (18 text, 12 image), 6 out\n"


async def test_each_bad_line_gets_one_error_however_often_it_is_run(files, mock, capsys):
    async def answer(name, _):
        return {"refused": refusal(400, "invalid_media\x1b[2J"), "overflows": refusal(500, "internal_error")}.get(name)

    mock.answer = answer
    cases = [
        ("{not JSON", None, "invalid_json_line"),
        ("{not JSON", None, "invalid_json_line"),
        ("[" * 100_000, None, "invalid_json_line"),
        ("[1]", None, "invalid_json_line"),
        (line(7), None, "invalid_custom_id"),
        ('{"url": "/v1/completions"}', None, "invalid_custom_id"),
        (line("good"), None, "duplicate_custom_id"),
        (line("elsewhere", url="//example.com/"), "elsewhere", "invalid_url"),
        (line("get").replace("POST", "GET"), "get", "invalid_method"),
        ('{"custom_id": "empty", "url": "/v1/completions"}', "empty", "invalid_request"),
        (line("streams", stream=True), "streams", "invalid_request"),
        (line("mute", url="/v1/audio/transcriptions"), "mute", "invalid_request"),
        (line("other", model="other"), "other", "model_not_found"),
        (line("refused"), "refused", "invalid_media\x1b[2J"),
        (line("overflows"), "overflows", "internal_error"),
    ]
    files.write(line("good"), *(text for text, _, _ in cases))
    assert await files.run(mock.url) == 3
    errors = sorted(
        (each["error"]["line"], each["custom_id"], each["error"]["code"]) for each in files.results() if each["error"]
    )
    assert errors == [(number, name, code) for number, (_, name, code) in enumerate(cases, 2)]
    assert sorted(mock.seen) == ["good", "other", *["overflows"] * 3, "refused"]
    assert "line 8: Line 1 has the `custom_id` 'good' too." in capsys.readouterr().err

    before = files.output.read_bytes()
    files.write("", line("good"), line("new"), *(text for text, _, _ in reversed(cases)))
    assert await files.run(mock.url) == 3
    assert files.output.read_bytes().startswith(before) and len(files.results()) == len(cases) + 2
    assert mock.seen[6:] == ["new"]


async def test_a_servers_message_cannot_steer_the_terminal(files, mock, capsys):
    mock.answer = lambda *_: asyncio.sleep(0, refusal(400, "\x1b[2J[bold]"))
    files.fill(1)
    assert await files.run(mock.url) == 3
    assert capsys.readouterr().err == "line 1: No: [2J[bold].\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n  \n"])
async def test_a_file_is_read_as_editors_save_it(files, mock, ending):
    names = ["a\u2028b", "é"]
    lines = [json.dumps(json.loads(line(name)), ensure_ascii=False) for name in names]
    opening = ending if ending == "\r\n" else ""  # A blank first line.
    files.input.write_bytes((opening + ending.join(lines)).encode("utf-8-sig"))
    assert await files.run(mock.url) == 0
    assert sorted(mock.seen) == files.answered() == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "has no requests"),
        (line("a").encode("utf-16"), "Line 1: The text is not UTF-8"),
        (f"[{line('a')}]".encode(), "jq -c"),
        (json.dumps(json.loads(line("a")), indent=2).encode(), "Each line must be one JSON object"),
    ],
)
async def test_a_file_of_another_kind_is_refused_whole(files, mock, content, message):
    files.input.write_bytes(content)
    with pytest.raises(StartupError, match=message):
        await files.run(mock.url)
    assert not files.output.exists()


async def test_input_may_be_a_pipe(files, mock):
    os.mkfifo(files.input)
    names, status = await asyncio.gather(asyncio.to_thread(files.fill, 3), files.run(mock.url))
    assert status == 0 and files.answered() == names


async def test_an_output_cut_anywhere_is_completed(files, mock):
    names = files.fill(2)
    await files.run(mock.url, "--concurrency", 1)
    whole = files.output.read_bytes()
    first = whole.index(b"\n")
    for size in (1, 9, 30, first - 1, first, first + 1, first + 2, len(whole) - 2, len(whole) - 1):
        files.output.write_bytes(whole[:size])
        mock.seen.clear()
        assert await files.run(mock.url, "--concurrency", 1) == 0
        assert files.output.read_bytes() == whole
        assert mock.seen == names[(size >= first) + (size >= len(whole) - 1) :]


async def test_a_full_disk_leaves_only_whole_results(files, mock, monkeypatch):
    names = files.fill(4)
    real_write = os.write
    room_bytes = 400

    def write(descriptor, data):
        nonlocal room_bytes
        if not os.path.samestat(os.fstat(descriptor), files.output.stat()):
            return real_write(descriptor, data)
        if not room_bytes:
            room_bytes = 10_000  # Something else has freed some.
            raise OSError(errno.ENOSPC, "No space left on device")
        room_bytes -= (written := real_write(descriptor, data[:room_bytes]))
        return written

    files.output.touch()
    monkeypatch.setattr(os, "write", write)
    with pytest.raises(StartupError, match="No space left"):
        await files.run(mock.url)
    assert 0 < len(files.results()) < 4
    assert await files.run(mock.url) == 0 and files.answered() == names


@pytest.mark.parametrize("content", [b"notes", b"notes\n", b'{"id": 1}', line("r000").encode(), b"\xff\x00\n{"])
async def test_an_output_that_holds_something_else_is_left_alone(files, mock, content):
    files.fill(1)
    files.output.write_bytes(content)
    with pytest.raises(StartupError, match=r"line 1 of .* is not a batch's result"):
        await files.run(mock.url)
    assert files.output.read_bytes() == content and not mock.seen


async def test_the_output_may_not_be_the_input_under_another_name(files, mock):
    files.fill(1)
    files.output.hardlink_to(files.input)
    with pytest.raises(StartupError, match="is the input"):
        await files.run(mock.url)
    assert files.input.read_text() == line("r000") + "\n"


async def test_a_second_run_on_one_output_is_refused(files, mock):
    names = files.fill(3)
    go = asyncio.Event()

    async def answer(*_):
        await go.wait()

    mock.answer = answer
    first = asyncio.create_task(files.run(mock.url))
    await eventually(lambda: mock.seen)
    try:
        with pytest.raises(StartupError, match="another `triptych batch` is writing"):
            await files.run(mock.url)
    finally:
        go.set()
    assert await first == 0 and sorted(mock.seen) == files.answered() == names


@pytest.mark.parametrize("which", ["input", "output"])
async def test_a_file_that_changes_during_the_run_stops_it(files, mock, which):
    files.fill(2)

    async def answer(*_):
        files.write(line("r000"), line("evil")) if which == "input" else files.output.unlink()

    mock.answer = answer
    with pytest.raises(StartupError, match="during the run"):
        await files.run(mock.url, "--concurrency", 1)
    assert mock.seen == ["r000"]


async def test_a_line_that_changed_since_its_result_is_pointed_out(files, mock, capsys):
    files.fill(2)
    await files.run(mock.url)
    files.write(line("r000"), line("r001", temperature=1))
    assert await files.run(mock.url) == 0
    assert "1 of them, first that of line 2, came from another text" in capsys.readouterr().err
    assert len(mock.seen) == 2


async def test_bodies_in_flight_are_not_held_in_memory(files, mock):
    count, size = 48, 1 << 20
    files.write(*(line(f"r{number}", file="A" * size) for number in range(count)))
    held_bytes = []

    async def answer(*_):
        await eventually(lambda: len(mock.seen) == count)
        held_bytes.append(tracemalloc.get_traced_memory()[0])

    mock.answer = answer
    tracemalloc.start()
    try:
        assert await files.run(mock.url) == 0
    finally:
        tracemalloc.stop()
    assert mock.most_open == count and held_bytes[0] < count * size / 4


@pytest.mark.slow
async def test_killed_again_and_again_it_gives_each_line_one_result(files, mock):
    names = files.fill(300)
    command = [*TRIPTYCH, *files.arguments(mock.url, "--concurrency", 8)]
    for number, stop_at, status in ((signal.SIGKILL, 50, -9), (signal.SIGINT, 120, 130), (signal.SIGKILL, 200, -9)):

        async def answer(*_, stop_at=stop_at):
            if len(mock.seen) > stop_at + 4:
                await asyncio.Event().wait()

        mock.answer = answer
        with started(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            await eventually(lambda stop_at=stop_at: len(mock.seen) >= stop_at)
            process.send_signal(number)
            printed, log = await asyncio.to_thread(process.communicate)
        assert process.returncode == status and "Traceback" not in log
        assert ("still to do" in printed) == (number == signal.SIGINT)
    mock.answer = lambda *_: asyncio.sleep(0)
    assert await files.run(mock.url) == 0
    assert files.answered() == names and len(mock.seen) <= len(names) + 3 * 8
