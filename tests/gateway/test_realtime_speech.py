"""/v1/realtime with the `openai` SDK, on a real Whisper."""

import asyncio
import base64
import contextlib
import re
import sys

import av
import openai
import pytest

from support.pictures import ROOT
from support.processes import run
from support.realtime import BY_HAND, session_with
from support.rest import running_gateway
from support.stack import running_encoder, running_llm
from support.usage import documented_bill
from triptych_common.models.hub import open_checkpoint
from triptych_common.rpc.replicas import Route

pytestmark = [pytest.mark.real_weights, pytest.mark.slow]

CLIP = ROOT / "examples" / "jfk.flac"


def recorded(codec, rate):
    """The clip's samples in that codec, with no header."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.sample_rate, encoder.format, encoder.layout = rate, "s16", "mono"
    with av.open(CLIP) as source:
        frames = [*source.decode(audio=0), None]
        return b"".join(bytes(packet) for frame in frames for packet in encoder.encode(frame))


def is_the_line(text):
    heard = " ".join(re.findall(r"[a-z']+", text.lower()))
    return "my fellow americans" in heard and heard.endswith("do for your country")


@pytest.fixture(scope="module")
async def start_llm():
    folder = open_checkpoint("openai/whisper-tiny").folder
    async with running_encoder(folder) as encoder:
        yield lambda: running_llm(folder, encoder=(encoder,), kv_cache_memory=256 << 20, drain_timeout=60)


@pytest.fixture(scope="module")
async def llm(start_llm):
    async with start_llm() as service:
        yield service


@pytest.fixture(scope="module")
async def http(llm):
    async with running_gateway(llm.address) as client:
        yield client


async def test_the_example_prints_each_turn(http, tmp_path):
    (audio := tmp_path / "speech.pcm").write_bytes(recorded("pcm_s16le", 24_000))
    command = [sys.executable, ROOT / "examples" / "openai_realtime.py", http.base_url.join("/v1")]
    with audio.open("rb") as stdin:
        printed = await asyncio.to_thread(run, command, stdin=stdin, check=True)
    assert is_the_line(printed.stdout) and len(printed.stdout.splitlines()) > 1


async def test_a_committed_item_of_g711_has_the_usage_of_a_file_and_one_line(http, usage_log):
    audio_input = BY_HAND | {"format": {"type": "audio/pcmu"}, "transcription": {"language": "en"}}
    async with openai.AsyncOpenAI(base_url=str(http.base_url.join("/v1")), api_key="none") as sdk:
        async with sdk.realtime.connect(model="tiny") as session:
            await session.session.update(session={"type": "transcription", "audio": {"input": audio_input}})
            await session.input_audio_buffer.append(audio=base64.b64encode(recorded("pcm_mulaw", 8000)).decode())
            await session.input_audio_buffer.commit()
            item = await anext(event async for event in session if event.type.endswith(("completed", "error")))
        (line,) = usage_log()
        file = await sdk.audio.transcriptions.create(model="tiny", file=CLIP, language="en")
    assert is_the_line(item.transcript) and item.usage.input_tokens == file.usage.input_tokens
    assert item.usage.output_tokens == pytest.approx(file.usage.output_tokens, abs=6)  # Its segments may differ.
    assert (line["usage"]["total_tokens"], line["audio_seconds"]) == (item.usage.total_tokens, pytest.approx(11, 0.01))


async def test_a_session_outlives_its_replica_and_its_audio_is_billed_once(start_llm, llm, usage_log, monkeypatch):
    async def first_that_serves(route):
        await route._replicas.settled()
        return route._untried()[0]

    monkeypatch.setattr(Route, "next", first_that_serves)
    audio, half = recorded("pcm_s16le", 24_000) + bytes(96_000), 6 * 48_000
    async with contextlib.AsyncExitStack() as stack:
        leaving = await stack.enter_async_context(start_llm())
        async with running_gateway(leaving.address, llm.address) as http, session_with(http) as client:
            await client.append(audio[:half])
            await client.until("speech_started")
            await stack.aclose()
            await client.append(audio[half:])
            items = []
            while not is_the_line(" ".join(item["transcript"] for item in items)):
                items.append(await client.until("completed"))
    times = [event[name] for event in client.seen for name in ("audio_start_ms", "audio_end_ms") if name in event]
    assert times == sorted(times) and 10_000 < times[-1] < 12_000
    bill = await asyncio.to_thread(documented_bill, usage_log())
    assert bill["prompt_tokens"] == sum(item["usage"]["input_tokens"] for item in items)
    assert bill["completion_tokens"] == sum(item["usage"]["output_tokens"] for item in items)
