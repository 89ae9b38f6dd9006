"""Whisper's windows together, over real gRPC."""

import asyncio
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from support.calls import eventually, speech_messages
from support.decoders import cache_spec
from support.pictures import ROOT
from support.recordings import sound, wav
from support.stack import Lockstep, TowerGate, refusal, running_llm
from support.whisper import script_segment
from triptych_common import errors
from triptych_common.media import SAMPLE_RATE
from triptych_common.models.hub import open_checkpoint
from triptych_encoder.decoding.audio import AudioReader
from triptych_encoder.towers.whisper import WhisperTower
from triptych_llm.serving.speech.whisper import passage_listener, transcriber, window_decoder
from triptych_llm.serving.speech.whisper.first_impression import Impression
from triptych_llm.serving.speech.whisper.logits_processor import WhisperLogitsProcessor
from triptych_llm.serving.speech.whisper.passages import Window
from triptych_llm.serving.speech.whisper.vocabulary import SpeechVocabulary


def recording(num_passages):
    """Each passage is one window of 20 s and a pause."""
    return wav(np.concatenate([np.pad(sound(seed, 20), (0, SAMPLE_RATE)) for seed in range(num_passages)]))


@pytest.fixture
def brief(monkeypatch):
    """Each window is one segment, of four tokens that the model chooses."""
    script_segment(monkeypatch, [None] * 4, end_s=20)
    monkeypatch.setattr(window_decoder, "_GUESSED_WORD_LOGPROB", -np.inf)
    monkeypatch.setattr(passage_listener, "_SLOWEST_TOKEN_S", np.inf)
    monkeypatch.setattr(window_decoder, "_FALLBACK_TEMPERATURES", (0.0, 1.0))
    monkeypatch.setattr(window_decoder, "_UNLIKELY_LOGPROB", 0.0)


async def test_windows_that_are_heard_together_give_what_they_give_one_by_one(tiny, brief, monkeypatch):
    options = {"language": "de", "translate": True, "prompt": "the cat sat"}
    async with running_llm(tiny("whisper")) as llm:
        lockstep = Lockstep(monkeypatch, 1)
        together = await llm.transcribe(recording(4), **options)
        assert lockstep.widest == 3 and await llm.is_idle()
        monkeypatch.setattr(transcriber, "_MOST_AT_ONCE", 1)
        lockstep.widest = 0
        alone = await llm.transcribe(recording(4), cache_salt="fresh", **options)
    assert lockstep.widest == 1 and together.segments == alone.segments
    assert [segment.window_start_s for segment in together.segments] == [0, 20.7, 41.7, 62.7]
    assert len({segment.avg_logprob for segment in together.segments}) == 4
    usage, timings = together.finished.usage, together.finished.timings
    assert usage == alone.finished.usage
    assert usage.prompt_tokens_details.audio_tokens == 3 * 1500 and usage.completion_tokens == 4 * 6
    assert 0 < timings.prefill_ms + timings.decode_ms <= timings.total_ms


@pytest.mark.slow
async def test_the_first_words_come_first_and_a_cancel_frees_the_windows_behind_them(tiny, brief, monkeypatch):
    async with running_llm(tiny("whisper")) as llm:
        gate = TowerGate(monkeypatch, tower=WhisperTower)
        gate.let(1)
        call = llm.stub.Transcribe(iter(speech_messages(recording(12))))
        assert (await call.read()).HasField("accepted") and (await call.read()).HasField("segment")
        await eventually(lambda: llm.has_requests(8))
        await eventually(lambda: len(gate.started) == 2)
        call.cancel()
        await eventually(lambda: gate.abandoned)
        await eventually(llm.is_idle)
    assert gate.started == [1, 1]


@pytest.mark.slow
async def test_a_long_recording_leaves_half_of_the_cache_to_others(tiny, brief, monkeypatch):
    folder = tiny("whisper")
    memory = 4 * (1504 + 448) * cache_spec(folder).token_bytes(4)
    async with running_llm(folder, kv_cache_memory=memory) as llm:
        gate = TowerGate(monkeypatch, tower=WhisperTower)
        gate.let(1)
        long = asyncio.create_task(llm.transcribe(recording(6)))
        await eventually(lambda: len(gate.started) == 2)
        assert await llm.has_requests(2)
        clip = asyncio.create_task(llm.transcribe(wav(sound(9, 0.9))))
        await eventually(lambda: llm.has_requests(3))
        await eventually(lambda: none_waits(llm))
        gate.let()
        assert (await clip).segments and len((await long).segments) == 6


async def test_a_window_queues_only_once(tiny, brief, monkeypatch):
    """Its text is written by a second sequence, which must not wait behind all the windows that came meanwhile."""
    folder = tiny("whisper")
    memory = (1504 + 448) * cache_spec(folder).token_bytes(4)
    async with running_llm(folder, kv_cache_memory=memory) as llm:
        gate = TowerGate(monkeypatch, tower=WhisperTower)
        calls = []
        for seed in range(4):
            calls.append(asyncio.create_task(llm.transcribe(wav(sound(seed, 0.9)), temperature=0.1)))
            await eventually(lambda: llm.has_requests(len(calls)))
        gate.let(2)  # The second takes the cache in the moment between the first one's sequences.
        assert (await calls[0]).segments
        gate.let()
        await asyncio.gather(*calls)


async def none_waits(llm):
    return not (await llm.info()).waiting_requests


@pytest.mark.slow
async def test_a_window_that_fails_ends_the_request_after_the_text_before_it(tiny, brief, monkeypatch):
    real_decode = window_decoder.WindowDecoder.decode

    async def decode(decoder):
        if 40 * SAMPLE_RATE < decoder.window.samples.start < 50 * SAMPLE_RATE:
            raise errors.Unavailable("It broke.")
        return await real_decode(decoder)

    async def read(call):
        async for event in call:
            starts.extend([event.segment.window_start_s] if event.HasField("segment") else [])

    starts = []
    monkeypatch.setattr(window_decoder.WindowDecoder, "decode", decode)
    async with running_llm(tiny("whisper")) as llm:
        error = await refusal(read(llm.stub.Transcribe(iter(speech_messages(recording(5))))))
        await eventually(llm.is_idle)
    assert error.message == "It broke." and starts == [0, 20.7]


@pytest.mark.parametrize(
    ("stamps", "bracket", "may_end"),
    [((0, 5, 5), 0, False), ((0, 5, 5), 2, True), ((0, 9, 9), 0, True), ((0,), 0, True)],
)
def test_a_segment_that_has_begun_before_speech_must_have_words(stamps, bracket, may_end):
    vocabulary = SpeechVocabulary(3, 4, 5, 6, 7, 9, {}, suppressed=(0, 9), latest_start=None)
    rules = WhisperLogitsProcessor(vocabulary, unsaid_tick=8)
    rules.tokens = [vocabulary.first_timestamp + each for each in stamps]
    logits = torch.tensor([[bracket, 1, 0, 5, *[0.0] * 20]])
    WhisperLogitsProcessor.restrict([rules], logits)
    assert logits.argmax() == (vocabulary.end if may_end else 1)


@pytest.mark.parametrize(
    ("changes", "is_silence"),
    [
        ({}, True),
        ({"first_word": -0.5}, False),
        ({"language": 0.95}, False),
        ({"average": -0.4}, False),  # An odd name after music, to a model that knows only English.
        ({"average": -0.1, "ratio": 9, "tokens": 400}, True),
        ({"tokens": 80}, True),
        ({"tokens": 80, "has_syllables": True}, False),  # A language that the model knows badly.
        ({"tokens": 80, "no_speech": 0.02}, False),
    ],
)
def test_text_that_is_guessed_at_for_music_is_no_speech(changes, is_silence):
    music = {"first_word": -3, "language": 0.4, "average": -1.2, "ratio": 1, "tokens": 5, "no_speech": 0.3}
    case = SimpleNamespace(**music | {"has_syllables": False} | changes)
    impression = Impression(range(0), 20, case.no_speech, {"en": case.language})
    scores = 0, case.average, case.ratio, case.no_speech
    attempt = window_decoder.Attempt(*scores, "en", "", [1] * case.tokens, 1, case.first_word, impression)
    assert attempt.is_silence(Window(range(0), has_syllables=case.has_syllables)) == is_silence


@pytest.mark.slow
@pytest.mark.real_weights
@pytest.mark.parametrize("kind", ["plain", "noisy", "no pauses"])
async def test_real_speech_has_each_word_once(kind):
    clip = AudioReader((ROOT / "examples" / "jfk.flac").read_bytes()).read(0, 11 * SAMPLE_RATE)
    if kind == "no pauses":
        spoken = [(0.3, 2.2), (3.2, 4.4), (5.4, 7.6), (8.2, 10.5)]
        clip = np.concatenate([clip[round(a * SAMPLE_RATE) : round(b * SAMPLE_RATE)] for a, b in spoken])
    samples = np.tile(clip, 8) + np.random.default_rng(0).normal(0, 0.02 if kind == "noisy" else 1e-4, 8 * len(clip))
    async with running_llm(open_checkpoint("openai/whisper-tiny").folder, kv_cache_memory=256 << 20) as llm:
        reply = await llm.transcribe(wav(samples))
    words = [word.strip(",.!?") for word in reply.finished.text.lower().split()]
    assert [words.count(word) for word in ("fellow", "what", "country", "can", "do")] == [8, 16, 16, 16, 16]
    assert reply.finished.language == "en" and len(words) == pytest.approx(8 * 22, abs=2)
    assert all(a.start_s < a.end_s <= b.start_s for a, b in itertools.pairwise(reply.segments))
    assert reply.segments[-1].end_s == pytest.approx(len(samples) / SAMPLE_RATE, abs=1)
