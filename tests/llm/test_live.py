"""TranscribeLive over real gRPC: on tiny random models, on a transcriber of tones, and on whisper-tiny."""

import asyncio
import contextlib
import re
import subprocess
import sys

import av
import grpc
import numpy as np
import pytest

from support import oracle
from support.adapters import lora_modules, write_adapter
from support.calls import eventually
from support.live import (
    CLEAR,
    COMMIT,
    RATE,
    ToneTranscriber,
    audio,
    hear,
    of_kind,
    options,
    pcm,
    read_until,
    silence,
    text_of,
    tones,
)
from support.pictures import ROOT
from support.stack import refusal, running_llm
from support.whisper import script_segment
from triptych.v1 import llm_pb2 as pb
from triptych.v1 import llm_pb2_grpc
from triptych_common import errors
from triptych_common.models.hub import open_checkpoint
from triptych_common.rpc import channels
from triptych_llm.serving.live.audio import AudioFormat
from triptych_llm.serving.speech.chat import window_length
from triptych_llm.serving.speech.whisper import word_alignment
from triptych_llm.serving.speech.whisper.transcriber import Transcriber

WORDS = pcm(tones(range(3)))


@pytest.fixture
def transcriber(monkeypatch):
    hearing = ToneTranscriber()
    monkeypatch.setattr(Transcriber, "transcribe", lambda _, request, stats: hearing.transcribe(request))
    return hearing


@pytest.fixture(scope="module")
async def llm(tiny):
    limits = {"max_num_seqs": 1, "max_num_queued_reqs": 1, "max_queued_bytes": 400_000, "max_request_size": 300_000}
    async with running_llm(tiny("whisper"), **limits) as service:
        yield service


async def opened(llm, *messages):
    call = llm.stub.TranscribeLive()
    for message in messages:
        await call.write(message)
    return call


async def metric(llm, name):
    text = (await llm.stub.Metrics(pb.LlmServiceMetricsRequest())).text
    return float(re.search(rf"^{name}{{.*}} (.*)$", text, re.MULTILINE)[1])


async def holds_nothing(llm):
    return not await metric(llm, "queued_bytes")


@pytest.mark.parametrize(
    ("family", "seconds", "fields"),
    [
        ("whisper", 0.8, {"prompt": "the cat", "hotwords": "mat", "temperature": 0.1}),
        pytest.param("whisper", 30.0001, {"temperature": 0.1}, marks=pytest.mark.slow),
        pytest.param("qwen3-asr", 29.3, {"prompt": "the cat", "language": "de"}, marks=pytest.mark.slow),
        pytest.param("voxtral", 2.3, {}, marks=pytest.mark.slow),
    ],
)
async def test_an_item_is_counted_and_logged_like_a_file(tiny, family, seconds, fields, usage_log, monkeypatch):
    monkeypatch.setattr(window_length, "_TEXT_TOKENS_PER_S", 1)
    data = pcm(tones(range(2)), silence(30))[: 2 * round(seconds * RATE)]
    async with running_llm(tiny(family)) as llm:
        events = await hear(llm, options(False, request_id="r", user="ann", **fields), audio(data))
        counted = [await metric(llm, name) for name in ("prompt_tokens_total", "generation_tokens_total")]
        file = await llm.transcribe(AudioFormat("pcm_s16le", RATE).as_wav(data), request_id="r", user="ann", **fields)
    (started,), (committed,), (completed,) = (of_kind(events, kind) for kind in ("started", "committed", "completed"))
    usage = completed.transcript.usage
    assert usage.prompt_tokens_details == committed.usage.prompt_tokens_details
    assert usage.prompt_tokens_details == file.accepted.usage.prompt_tokens_details
    assert completed.duration_s == file.accepted.duration_s and counted == [
        usage.prompt_tokens,
        usage.completion_tokens,
    ]
    assert "".join(each.text for each in of_kind(events, "partial")) == completed.transcript.text
    live_line, file_line = usage_log()
    assert live_line["id"] == started.usage_id and live_line["usage"]["total_tokens"] == usage.total_tokens
    same = ("request_id", "call", "model", "user", "audio_seconds", "attempt")
    assert list(live_line) == list(file_line) and all(live_line[name] == file_line[name] for name in same)


@pytest.mark.parametrize(
    ("first", "kind", "param"),
    [
        (audio(WORDS), errors.InvalidRequest, None),
        (options(model="other"), errors.ModelNotFound, "model"),
        (options(language="Elvish"), errors.InvalidRequest, "language"),
        (options(sample_rate=4000), errors.InvalidRequest, "sample_rate"),
        (options(encoding=9), errors.InvalidRequest, "encoding"),
        ({"options": {"turn_detection": {"threshold": 2}}}, errors.InvalidRequest, "turn_detection.threshold"),
    ],
)
async def test_bad_options_fail_the_call_at_first_and_are_refused_later(llm, first, kind, param, usage_log):
    first = pb.TranscribeLiveRequest(**first) if isinstance(first, dict) else first
    error = await refusal(hear(llm, first))
    assert (type(error), error.param) == (kind, param)
    if first.HasField("options"):
        assert [line["outcome"] for line in usage_log()] == [kind.code]
        _, refused, accepted = await hear(llm, options(), first, options())
        assert (refused.refused.code, refused.refused.param) == (kind.code, param) and accepted.HasField("accepted")


@pytest.mark.slow
async def test_an_item_is_held_to_the_encoders_duration_though_none_sees_it_whole(tiny, transcriber):
    async with running_llm(tiny("whisper"), {"max_media_duration": 40}) as llm:
        events = await hear(llm, options(False), audio(pcm(silence(41))), COMMIT, audio(WORDS))
    assert "--max-media-duration" in of_kind(events, "failed")[0].message and len(of_kind(events, "completed")) == 1


@pytest.mark.slow
async def test_a_model_that_writes_to_the_end_of_its_context_still_completes_a_long_item(tiny, monkeypatch):
    """Bytes that are no text come back as three tokens each, so they could not all be forced on the next pass."""
    lone_byte = oracle.tokenizer(tiny("whisper")).encode("é", add_special_tokens=False)[0]
    space_and_letter = oracle.tokenizer(tiny("whisper")).encode(" x", add_special_tokens=False)
    script_segment(monkeypatch, [*space_and_letter, *[lone_byte] * 300], end_s=28)
    real_first_ticks = word_alignment.first_ticks
    monkeypatch.setattr(word_alignment, "first_ticks", lambda scores: real_first_ticks(scores) * 0 + 1150)
    async with running_llm(tiny("whisper")) as llm:
        events = await hear(llm, options(False, temperature=0.1), audio(pcm(tones([1] * 75))))
    assert of_kind(events, "completed")[0].transcript.text.count("x") == 2


@pytest.mark.parametrize("family", ["whisper", pytest.param("qwen3-asr", marks=pytest.mark.slow)])
async def test_live_audio_fills_no_cache(tiny, family, monkeypatch):
    """So a file with the same samples is encoded again, though only once."""
    monkeypatch.setattr(window_length, "_TEXT_TOKENS_PER_S", 1)
    script_segment(monkeypatch, [100] * 4, end_s=1)
    data = pcm(tones(range(8)))
    async with running_llm(tiny(family)) as llm:
        await hear(llm, options(False, temperature=0.1), audio(data))
        file = AudioFormat("pcm_s16le", RATE).as_wav(data)
        replies = [await llm.transcribe(file, temperature=0.1) for _ in range(2)]
    assert [reply.finished.timings.encode_ms > 0 for reply in replies] == [True, False]


async def test_a_caller_that_never_stops_writing_learns_the_cause(llm):
    async def write():
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await call.write(audio(WORDS))

    call = await opened(llm, options(language="Elvish"))
    writing = asyncio.create_task(write())
    assert (await call.read()).ended.param == "language"
    call.cancel()
    await asyncio.gather(writing, return_exceptions=True)


async def test_g711_has_a_byte_for_each_sample_at_8_khz(llm, transcriber):
    events = await hear(llm, options(False, 0, "AUDIO_ENCODING_G711_ULAW"), audio(b"\xff" * 4001))
    assert of_kind(events, "completed")[0].duration_s == 4001 / 8000 and events[-1].progress.settled_bytes == 4001


async def test_items_that_are_cleared_or_cut_off_get_their_lines(llm, transcriber, usage_log):
    transcriber.may_answer = lambda _: False
    call = await opened(llm, options(False), audio(WORDS), CLEAR, audio(WORDS), COMMIT, audio(WORDS))
    started = [(await read_until(call, "started"))[-1].started for _ in range(3)]
    call.cancel()
    await eventually(lambda: holds_nothing(llm))
    billed = {line["id"]: line["usage"]["prompt_tokens"] for line in usage_log()}
    assert [billed[each.usage_id] for each in started] == [0, 1500, 0]
    assert [line["outcome"] for line in usage_log()] == ["abort"] * 3


async def test_only_open_items_take_places_in_the_queue(llm, transcriber, usage_log):
    calls = [await opened(llm, options(False)) for _ in range(3)]
    for call in calls:
        await call.write(audio(WORDS))
        await read_until(call, "started")
    for call in calls:
        await call.write(COMMIT)
    assert (await read_until(calls[2], "failed"))[-1].failed.code == "queue_full"
    for call in calls[:2]:
        await read_until(call, "completed")
    await calls[2].write(audio(WORDS))
    await calls[2].done_writing()
    assert (await read_until(calls[2], "completed"))[-1].completed.transcript.text == "w0 w1 w2"
    assert [line["outcome"] for line in usage_log()] == ["queue_full", "stop", "stop", "stop"]
    for call in calls:
        call.cancel()
    await eventually(lambda: holds_nothing(llm))


async def test_sessions_share_the_queued_bytes_and_an_item_has_a_files_size(llm, transcriber):
    long = audio(pcm(silence(16)))
    first = await opened(llm, options(False), long)
    await read_until(first, "started")
    second = await opened(llm, options(False), audio(WORDS), long)
    events = await read_until(second, "ended")
    assert events[-1].ended.code == "queue_full" and of_kind(events, "completed")[0].transcript.text == "w0 w1 w2"
    await second.done_writing()
    assert isinstance(await refusal(second.read()), errors.QueueFull)
    for message in (long, COMMIT):
        await first.write(message)
    assert "--max-request-size" in (await read_until(first, "failed"))[-1].failed.message
    assert await holds_nothing(llm)
    first.cancel()


@pytest.mark.slow
async def test_an_item_has_a_files_budget_of_tokens(tiny, transcriber):
    async with running_llm(tiny("whisper"), max_mm_tokens=1500) as llm:
        events = await hear(llm, options(False), audio(pcm(silence(30.1))), COMMIT, audio(pcm(silence(30))))
    assert [each.code for each in of_kind(events, "failed")] == ["media_budget_exceeded"]
    assert [each.duration_s for each in of_kind(events, "completed")] == [30]


@pytest.mark.slow
async def test_a_silent_caller_gets_its_text_and_then_an_error(tiny, transcriber):
    async with running_llm(tiny("whisper"), live_idle_timeout=2) as llm:

        async def messages():
            yield options()
            yield audio(WORDS)
            await asyncio.Event().wait()

        call = llm.stub.TranscribeLive(messages())
        events = []
        with pytest.raises(grpc.aio.AioRpcError, match="--live-idle-timeout"):
            async for event in call:
                events.append(event)
    assert of_kind(events, "completed")[0].transcript.text == "w0 w1 w2" and events[-1].ended.code == "stalled"


async def test_a_service_that_stops_answers_the_turn_and_says_how_far_it_got(tiny, transcriber):
    async with contextlib.AsyncExitStack() as service:
        llm = await service.enter_async_context(running_llm(tiny("whisper"), drain_timeout=60))
        async with channels.open_channel(llm.address) as channel:
            llm.stub = llm_pb2_grpc.LlmServiceStub(channel)
            idle, speaking = await opened(llm, options()), await opened(llm, options(), audio(WORDS))
            await idle.read()
            await read_until(speaking, "started")
            stopping = asyncio.create_task(service.aclose())
            assert (await idle.read()).ended.code == "unavailable"
            await speaking.write(audio(pcm(tones([3]), silence(1), tones(range(4, 40)))))
            events = await read_until(speaking, "ended")
            for call in (idle, speaking):
                await call.done_writing()
                assert isinstance(await refusal(call.read()), errors.Unavailable)
            await stopping
    assert [each.transcript.text for each in of_kind(events, "completed")] == [text_of(range(4))]
    assert 1.5 <= events[-2].progress.settled_s <= 2.6


@pytest.mark.slow
async def test_a_session_has_its_tenant_and_its_adapter(tiny, transcriber, tmp_path, usage_log):
    (keys := tmp_path / "keys.yaml").write_text("ann: key-of-ann\nbob: key-of-bob\n")
    modules = lora_modules(tuned=write_adapter(tiny("whisper"), tmp_path / "tuned"))
    async with running_llm(tiny("whisper"), api_key_file=str(keys), lora_modules=modules) as llm:
        assert isinstance(await refusal(hear(llm)), errors.InvalidApiKey)
        for tenant, model, other in (("ann", "tuned", "tiny"), ("bob", "tiny", "tuned")):
            messages = options(model=model), options(model=other), audio(WORDS)
            events = await hear(llm, *messages, metadata=[("authorization", f"Bearer key-of-{tenant}")])
            assert events[0].accepted.model == model and events[1].refused.param == "model"
    assert [(line["tenant"], line["model"]) for line in usage_log()] == [("ann", "tuned"), ("bob", "tiny")]
    passes = {(each.tenant, each.lora.number, each.cache_salt) for each in transcriber.requests}
    (*of_ann, anns_salt), (*of_bob, bobs_salt) = sorted(passes)
    assert (of_ann, of_bob) == (["ann", 1], ["bob", 0]) and anns_salt != bobs_salt


def jfk(rate):
    with av.open(ROOT / "examples" / "jfk.flac") as file:
        resampler = av.AudioResampler("s16", "mono", rate)
        frames = [each for frame in file.decode(audio=0) for each in resampler.resample(frame)]
    return np.concatenate([each.to_ndarray()[0] for each in frames]).tobytes()


@pytest.mark.slow
@pytest.mark.real_weights
async def test_whisper_tiny_hears_turns_a_long_item_and_no_words_in_noise():
    burst = np.random.default_rng(0).normal(0, 0.1, 8000)
    async with running_llm(open_checkpoint("openai/whisper-tiny").folder, kv_cache_memory=256 << 20) as llm:
        long = await hear(llm, options(False, 24_000, word_times="WORD_TIMES_ALIGNED"), audio(jfk(24_000) * 4))
        noise = await hear(llm, options(), audio(pcm(silence(1), burst, silence(1))))
        command = [sys.executable, ROOT / "examples" / "grpc_live.py", llm.address]
        example = await asyncio.to_thread(subprocess.run, command, input=jfk(16_000), capture_output=True, check=True)
    first, *_, last = example.stdout.decode().lower().splitlines()
    assert "my fellow americans" in first and "ask what you can do for your country" in last
    (completed,) = of_kind(long, "completed")
    spoken = re.findall(r"\w+", completed.transcript.text.lower())
    assert spoken == spoken[:22] * 4 and spoken[2:5] == ["my", "fellow", "americans"]
    ends_s = [word.end_s for word in completed.words if "fellow" in word.text]
    assert ends_s == pytest.approx([1.56, 12.56, 23.56, 34.56], abs=0.3)
    assert [each.transcript.text for each in of_kind(noise, "completed")] == [""]
