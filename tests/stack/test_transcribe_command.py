"""`triptych transcribe`, against a gateway with a scripted LLM service."""

import asyncio
import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.pictures import ROOT
from support.processes import TRIPTYCH, free_ports, run, started
from support.rest import running_gateway
from support.transcripts import NOT_AUDIO, scripted_llm, spoken
from triptych.v1 import llm_pb2 as pb
from triptych_cli import flags, main, transcribe
from triptych_cli.transcribe.settings import TranscribeSettings
from triptych_common.errors import StartupError, Unavailable, Unsupported

SEGMENTS = (spoken("Good morning.", 24.4), spoken("Schöne Grüße.", 74.4, language="de"))
TEXT = "Good morning. Schöne Grüße.\n"
KEY = "the-key"


@pytest.fixture(scope="module")
async def service():
    async with scripted_llm() as llm:
        yield llm


@pytest.fixture(scope="module")
async def http(service):
    async with running_gateway(service.address, api_key=(KEY,), max_request_size=1 << 20) as client:
        yield client


@pytest.fixture
def llm(service):
    return service.play(*SEGMENTS)


@pytest.fixture(autouse=True)
def folder(http, llm, tmp_path, monkeypatch):
    """The working directory, with talk.wav in it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRIPTYCH_URL", str(http.base_url))
    monkeypatch.setenv("TRIPTYCH_API_KEY", KEY)
    record("talk.wav")


def record(*names, data=b"speech"):
    for path in map(Path, names):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


async def command(*words):
    """Returns the exit status."""

    def status():
        try:
            return transcribe.run(main.parse(["transcribe", *words])) or 0
        except SystemExit as end:
            return end.code

    return await asyncio.to_thread(status)


async def test_one_recording_goes_to_standard_output_and_the_flags_to_the_model(llm, capfd):
    options = ("--language", "de", "--prompt", "Hallo.", "--hotwords", "Anna Berg", "--model", "scripted")
    assert await command("talk.wav", "--translate", *options) == 0
    assert capfd.readouterr() == (TEXT, "") and files() == ["talk.wav"]
    ((sent, data),) = llm.requests
    assert (sent.language, sent.prompt, sent.hotwords, sent.model) == options[1::2]
    assert sent.translate and data == b"speech" and sent.word_times == pb.WORD_TIMES_UNSPECIFIED


@pytest.mark.parametrize(("extension", "response_format"), [("txt", "text"), ("srt", "srt"), ("VTT", "vtt")])
async def test_a_file_has_the_body_of_the_format_that_its_name_gives(http, extension, response_format):
    assert await command("talk.wav", "-o", f"new/out.{extension}") == 0
    form = {"files": {"file": b"speech"}, "data": {"response_format": response_format}}
    body = await http.post("/v1/audio/transcriptions", headers={"Authorization": f"Bearer {KEY}"}, **form)
    assert Path(f"new/out.{extension}").read_bytes() == body.content


async def test_word_times_are_json_of_any_length(llm, capfd):
    llm.play(*(spoken("word " * 100, 30 * number) for number in range(150)))
    assert await command("talk.wav", "--word-times") == 0
    transcript = json.loads(capfd.readouterr().out)
    assert len(transcript["words"]) == 15_000 and transcript["words"][1] == {"word": "word", "start": 0.3, "end": 0.6}


async def test_several_recordings_get_a_file_each_even_with_one_stem():
    record("talk.mp3", "sub/other.wav")
    assert await command("talk.wav", "talk.mp3", "sub/other.wav", "sub/../talk.wav") == 0
    assert await command("sub/other.wav", "-d", "out", "--format", "srt") == 0
    written = [name for name in files() if name.endswith(("txt", "srt"))]
    assert written == ["out/other.srt", "sub/other.txt", "talk.mp3.txt", "talk.wav.txt"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("talk.wav sub/talk.wav -d out", "which is that of talk.wav"),
        ("talk.wav -o ./talk.wav --overwrite", "which is a recording"),
        ("talk.wav other.wav -o out.txt", "--output-dir"),
        ("talk.wav --word-times -o out.srt", "needs the format json"),
    ],
)
async def test_outputs_that_make_no_sense_are_refused_at_once(llm, words, cause):
    with pytest.raises(flags.UsageError, match=cause):
        await command(*words.split())
    assert not llm.requests


async def test_a_bad_recording_does_not_stop_the_rest(llm, capfd):
    record("notes.wav", data=NOT_AUDIO)
    record("long.wav", data=bytes(30 << 20))
    record("done.wav", "done.txt", "sub/blocked.wav")
    Path("sub/blocked.txt").mkdir()
    names = ("absent.wav", "sub", "notes.wav", "long.wav", "done.wav", "sub/blocked.wav", "talk.wav")
    assert await command(*names) == 3
    assert capfd.readouterr().err.splitlines() == [
        "triptych: absent.wav: cannot read it: No such file or directory",
        "triptych: sub: it is not a regular file",
        "triptych: notes.wav: The file is not audio.",
        "triptych: long.wav: The body is over 1,048,576 bytes (--max-request-size).",
        "triptych: done.wav: done.txt exists; --overwrite replaces it",
        "triptych: sub/blocked.wav: sub/blocked.txt is not a regular file",
        "wrote talk.txt",
        "triptych: 6 of 7 recordings failed",
    ]
    assert [Path(name).read_text() for name in files() if name.endswith("txt")] == ["speech", TEXT]
    assert len(llm.requests) == 2


async def test_only_a_whole_transcript_replaces_an_old_one(llm, capfd):
    record("talk.txt", data=b"old")
    llm.play(SEGMENTS[0], Unavailable("The model is gone."))
    assert await command("talk.wav", "-d", ".", "--overwrite") == 3
    assert "talk.wav: The model is gone." in capfd.readouterr().err and Path("talk.txt").read_text() == "old"
    llm.play()
    assert await command("talk.wav", "-d", ".", "--overwrite") == 0
    assert "no speech was found" in capfd.readouterr().err and Path("talk.txt").read_text() == "\n"
    assert files() == ["talk.txt", "talk.wav"]


async def test_what_would_fail_for_every_recording_stops_the_run(llm, monkeypatch):
    async def refused(*words):
        with pytest.raises(StartupError) as failure:
            await command("talk.wav", "absent.wav", *words)
        return str(failure.value)

    assert "is `triptych serve` running?" in await refused("--url", f"127.0.0.1:{free_ports(1)[0]}")
    assert "does not accept this API key" in await refused("--api-key", "wrong")
    assert "lists no model" in await refused("--url", f"{os.environ['TRIPTYCH_URL']}/elsewhere")
    assert "transcribes with scripted, not" in await refused("--model", "other")
    llm.refusal = Unsupported("There is no such language.", "language")
    assert await refused("--language", "xx") == "There is no such language."
    async with scripted_llm(transcribes=False) as other, running_gateway(other.address) as gateway:
        assert "serves no model that transcribes" in await refused("--url", str(gateway.base_url))


@pytest.mark.slow
async def test_on_a_terminal_the_bar_follows_the_recording_and_ctrl_c_leaves_nothing(llm):
    record("[red]a.wav")
    llm.play(SEGMENTS[0], go_on := asyncio.Event(), SEGMENTS[1], asyncio.Event())
    screen, terminal = pty.openpty()
    words = [*TRIPTYCH, "transcribe", "[red]a.wav", "talk.wav"]

    def wait_for(pattern):
        shown = b""
        while not re.search(pattern, shown):
            shown += os.read(screen, 1 << 16)

    with started(words, stdin=subprocess.DEVNULL, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        await asyncio.to_thread(wait_for, rb"1/2 \[red]a.wav.*0:00:25 of 0:01:40")
        go_on.set()
        await asyncio.to_thread(wait_for, rb"0:01:15 of 0:01:40")
        process.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(process.wait) == 130
    os.close(screen)
    await llm.hung_up.wait()
    assert files() == ["[red]a.wav", "talk.wav"]


@pytest.mark.slow
async def test_it_loads_no_model_library():
    ran = await asyncio.to_thread(run, [sys.executable, "-X", "importtime", *TRIPTYCH[1:], "transcribe", "talk.wav"])
    assert ran.stdout == TEXT and not re.search(r"\| +(torch|grpc|librosa|numba)$", ran.stderr, re.MULTILINE)


def test_the_manual_lists_every_flag():
    page = (ROOT / "docs" / "transcribe.md").read_text()
    assert all(f"`{flags.flag(field.name)}`" in page for field in flags.fields_of(TranscribeSettings))
