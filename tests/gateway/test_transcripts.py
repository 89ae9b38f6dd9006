"""The audio routes, on a real Whisper."""

import re

import av
import numpy as np
import openai
import pytest
from openai.types.audio import Transcription, TranscriptionVerbose

from support import oracle
from support.pictures import ROOT
from support.recordings import wav
from support.rest import error_of, events, running_gateway
from support.stack import running_llm
from triptych_common.models.hub import open_checkpoint

ROUTE = "/v1/audio/transcriptions"
CLIP = ROOT / "examples" / "jfk.flac"
LINE = "and so my fellow americans ask not what your country can do for you ask what you can do for your country"
with av.open(CLIP) as source:
    SPEECH = np.concatenate([frame.to_ndarray()[0] for frame in source.decode(audio=0)]).astype(np.float32) / 32768

real = pytest.mark.real_weights


@pytest.fixture(scope="module")
def whisper():
    return open_checkpoint("openai/whisper-tiny").folder


@pytest.fixture(scope="module")
async def llm(whisper):
    async with running_llm(whisper, kv_cache_memory=256 << 20) as service:
        yield service


@pytest.fixture(scope="module")
async def http(llm):
    async with running_gateway(llm.address) as client:
        yield client


def words(text):
    return " ".join(re.findall(r"[a-z']+", text.lower()))


async def post(http, data, route=ROUTE, **fields):
    return await http.post(route, files={"file": ("clip", data)}, data=fields)


@real
async def test_every_path_gives_the_tokens_of_transformers_and_one_usage(llm, http, whisper):
    direct, data = await llm.transcribe(CLIP.read_bytes()), CLIP.read_bytes()
    tokens = [token for segment in direct.segments for token in segment.token_ids]
    assert tokens == oracle.whisper_tokens(whisper, SPEECH)[:-1] and words(direct.finished.text) == LINE

    whole = (await post(http, data)).json()
    *deltas, done, end = events(await post(http, data, stream="true"))
    assert "".join(event["delta"] for event in deltas) == done["text"] == whole["text"] == direct.finished.text
    assert done["usage"] == whole["usage"] and end == "[DONE]"
    usage = Transcription.model_validate(whole, strict=True).usage
    assert (usage.input_tokens, usage.output_tokens) == (1500, len(tokens))
    for response_format in ("text", "srt", "vtt", "verbose_json"):
        response = await post(http, data, response_format=response_format)
        assert [response.headers[f"x-usage-{side}-tokens"] for side in ("input", "output")] == [
            "1500",
            str(len(tokens)),
        ]
    verbose = TranscriptionVerbose.model_validate(response.json(), strict=True)
    assert (verbose.language, verbose.duration, verbose.usage.seconds) == ("english", 11, 11)


@real
async def test_sampling_fields_are_obeyed_and_usage_comes_as_the_transcript_grows(http):
    async def text(**fields):
        return words((await post(http, wav(SPEECH[:40_000]), language="en", **fields)).json()["text"])

    hot = {"temperature": 2, "top_k": 3}
    samples = [await text(**hot, seed=seed) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]
    assert await text(temperature=2, top_k=1) == await text() == "and so my fellow americans"
    assert error_of(await post(http, b"a", repetition_penalty=0), 400)["param"] == "repetition_penalty"

    fields = {"stream": True, "stream_continuous_usage_stats": True, "temperature": 1e-6, "presence_penalty": 2}
    first, *deltas, done, _ = events(await post(http, CLIP.read_bytes(), **fields, repetition_penalty=5))
    assert done["text"].count("your country") == 1  # It is spoken twice.
    assert (first["delta"], first["usage"]["input_tokens"], first["usage"]["output_tokens"]) == ("", 1500, 0)
    assert deltas[-1]["usage"] == done["usage"]


@real
async def test_the_openai_sdk(http):
    async with openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", api_key="none") as client:
        options = {"model": "tiny", "file": CLIP}
        stream = await client.audio.transcriptions.create(**options, stream=True, language="en")
        assert words([event async for event in stream][-1].text) == LINE
        detailed = await client.audio.transcriptions.create(
            **options, response_format="verbose_json", timestamp_granularities=["word"], prompt="Kennedy said:"
        )
        assert words(detailed.text) == LINE and 10 < detailed.segments[-1].end <= 11
        assert words(" ".join(each.word for each in detailed.words)) == LINE
        assert "your country" in (await client.audio.translations.create(**options)).text


@real
@pytest.mark.slow
@pytest.mark.parametrize("pauses_s", [(0, 3, 3, 3), (28, 45, 0.3)])
async def test_a_long_recording_loses_and_repeats_nothing(http, pauses_s):
    hiss = np.random.default_rng(0).normal(0, 3e-4, 45 * 16000).astype(np.float32)
    samples = np.concatenate([part for pause in pauses_s for part in (hiss[: int(pause * 16000)], SPEECH)])
    reply = (await post(http, wav(samples), response_format="verbose_json")).json()
    for phrase in ("fellow american", "what your country can do", "can do for your country"):
        assert words(reply["text"]).count(phrase) == len(pauses_s), reply["text"]
    times = [time for segment in reply["segments"] for time in (segment["start"], segment["end"])]
    assert times == sorted(times) and times[0] == pytest.approx(pauses_s[0], abs=1)
    assert times[-1] == pytest.approx(len(samples) / 16000, abs=1.5)


@real
@pytest.mark.parametrize(("offset", "level"), [(0, 0), (0, 1.5e-4), (0.2, 0), (0.2, 1.5e-4), (0, 1e-3)])
async def test_silence_and_hiss_are_empty(http, offset, level):
    reply = (await post(http, wav(np.random.default_rng(0).normal(offset, level, 32_000)))).json()
    assert (reply["text"], reply["usage"]["output_tokens"]) == ("", 0)


@real
@pytest.mark.slow
async def test_an_idle_microphone_is_empty_but_faint_speech_is_heard(http):
    hiss = np.random.default_rng(0).normal(0, 1, 48_000)
    hum = np.sin(np.arange(48_000) * (2 * np.pi * 50 / 16_000))
    click = np.where(np.arange(48_000) // 30 == 30, 0.3, 1.5e-4) * hiss
    for samples in (3e-3 * hiss, 3e-2 * hiss, 1e-2 * hum + 1e-4 * hiss, click):
        assert (await post(http, wav(samples))).json()["text"] == ""
    for samples in (3e-3 * SPEECH, 0.1 * SPEECH + 0.3):
        assert "for your country" in words((await post(http, wav(samples))).json()["text"])


@real
async def test_bad_forms(http):
    data = CLIP.read_bytes()
    for fields, param in [
        ({"response_format": "diarized_json"}, "response_format"),
        ({"temperature": "warm"}, "temperature"),
        ({"temperature": "3"}, "temperature"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        ({"include[]": "logprobs"}, "include"),
    ]:
        assert error_of(await post(http, data, **fields), 400)["param"] == param
    assert "truncated" in error_of(await post(http, data[:50_000], stream="true"), 400)["message"]
    assert error_of(await http.post(ROUTE, files={"other": data}), 400)["param"] == "file"
    assert "multipart" in error_of(await http.post(ROUTE, json={}), 400)["message"]
    for content_type in ("multipart/form-data", "multipart/form-data; boundary=x"):
        error_of(await http.post(ROUTE, content=b"--y\r\n", headers={"content-type": content_type}), 400)
