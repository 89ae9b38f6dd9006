"""Transcription over real gRPC, on a tiny random Whisper."""

import asyncio

import numpy as np
import pytest
import torch
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from support import oracle
from support.calls import eventually, request, speech_messages
from support.decoders import cache_spec
from support.recordings import sound, wav
from support.stack import Lockstep, TowerGate, refusal, running_llm
from support.whisper import record_windows
from triptych.v1 import llm_pb2
from triptych_common import errors
from triptych_common.media import SAMPLE_RATE
from triptych_encoder.towers.whisper import WhisperTower
from triptych_llm.serving.speech.whisper import window_decoder
from triptych_llm.serving.speech.whisper.vocabulary import SpeechVocabulary


@pytest.fixture
def folder(tiny):
    return tiny("whisper")


@pytest.fixture
def windows(monkeypatch):
    """Each window's logits, by its processor. Random weights are never likely, so only the greedy attempt is made."""
    monkeypatch.setattr(window_decoder, "_FALLBACK_TEMPERATURES", (0.0,))
    return record_windows(monkeypatch)


def check_window(folder, samples, rules, logits, hint=(), task="transcribe"):
    settings = oracle.model(folder).generation_config
    language = settings.lang_to_id[f"<|{rules.language}|>"]
    opening = [*hint, settings.decoder_start_token_id, language, settings.task_to_id[task]]
    expected = oracle.whisper_logits(folder, samples, [*opening, *rules.tokens])[len(opening) - 1 :]
    torch.testing.assert_close(torch.stack(logits), expected[: len(logits)], atol=1e-3, rtol=0)
    prompted = {"prompt_ids": torch.tensor(hint)} if hint else {}
    greedy = oracle.whisper_tokens(folder, samples, language=rules.language, task=task, max_new_tokens=60, **prompted)
    assert [*rules.tokens, settings.eos_token_id][: len(greedy)] == greedy
    return language


async def test_a_window_matches_transformers_and_hits_the_prefix_cache(folder, windows, monkeypatch):
    samples, prompt = sound(0, 0.9), "the cat sat <|0.00|> on the <|endoftext|> mat " * 2
    async with running_llm(folder, max_num_batched_tokens=200) as llm:
        first = await llm.transcribe(wav(samples))
        monkeypatch.setattr("triptych_llm.encoder.session.MediaSession.fetch", None)  # It needs no embeddings.
        second = await llm.transcribe(wav(samples), language="German", translate=True, prompt=prompt)
    plain, *_ = windows.items()
    assert check_window(folder, samples, *plain) == oracle.whisper_language(folder, samples)
    as_controls = oracle.processor(folder).tokenizer.encode(" " + prompt.strip(), add_special_tokens=False)
    usage = second.finished.usage.prompt_tokens_details
    assert (
        usage.audio_tokens == 1500
        and usage.text_tokens > len(as_controls) + 2 * 15
        and second.finished.language == "de"
    )
    assert first.finished.language == plain[0].language and first.accepted.duration_s == 0.9
    assert first.finished.usage.completion_tokens == sum(len(segment.token_ids) for segment in first.segments)


async def test_a_prompt_and_the_task_reach_the_decoder(folder, windows):
    samples, hint = sound(0, 0.9), oracle.processor(folder).get_prompt_ids("the cat sat on the mat").tolist()
    async with running_llm(folder, max_num_batched_tokens=301) as llm:
        reply = await llm.transcribe(wav(samples), language="es-MX", translate=True, prompt="the cat sat on the mat")
    assert len(next(iter(windows)).tokens) == 10  # The opening, without the prompt.
    check_window(folder, samples, *list(windows.items())[1], hint, "translate")
    assert reply.finished.usage.prompt_tokens == 1500 + len(hint) - 1


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.slow
async def test_requests_share_steps_and_survive_preemption(folder, windows, caching, monkeypatch):
    clips = {"en": sound(0, 0.5), "de": sound(1, 0.9)}
    blocks = 2 * (94 + 1) + 1  # Both windows, and hardly any of their text.
    memory = blocks * 16 * cache_spec(folder).token_bytes(4)
    async with running_llm(folder, kv_cache_memory=memory, enable_prefix_caching=caching) as llm:
        lockstep = Lockstep(monkeypatch, 2)
        await asyncio.gather(*(llm.transcribe(wav(clip), language=code) for code, clip in clips.items()))
        assert await llm.is_idle()
    assert lockstep.widest == 2 and lockstep.preemptions and len(windows) == 2
    for rules, logits in windows.items():
        check_window(folder, clips[rules.language], rules, logits)


async def test_later_windows_hear_their_own_samples(folder, windows):
    samples = np.concatenate([np.zeros(40 * SAMPLE_RATE, np.float32), sound(0, 0.5)])
    async with running_llm(folder) as llm:
        reply = await llm.transcribe(wav(samples))
    ((rules, logits),) = windows.items()
    check_window(folder, samples[round(39.7 * SAMPLE_RATE) :], rules, logits)
    assert reply.finished.usage.prompt_tokens == 3000 and all(
        39.7 <= s.start_s <= s.end_s <= 40.5 for s in reply.segments
    )


@pytest.mark.slow  # Every attempt runs to the end of the context.
async def test_an_unlikely_window_is_tried_again_and_repeatably(folder):
    async with running_llm(folder) as llm:
        first, second = [await llm.transcribe(wav(sound(0, 0.9))) for _ in range(2)]
        chosen = await llm.transcribe(wav(sound(0, 0.9)), temperature=0.7)
    assert first.segments == second.segments and first.finished.usage == second.finished.usage
    assert first.finished.timings.decode_ms > 0 and {segment.temperature for segment in chosen.segments} == {0.7}


async def test_cancelling_stops_both_services(folder, monkeypatch):
    async with running_llm(folder) as llm:
        gate = TowerGate(monkeypatch, tower=WhisperTower)
        call = llm.stub.Transcribe(iter(speech_messages(wav(sound(0, 1)))))
        await eventually(lambda: gate.started)
        call.cancel()
        await eventually(lambda: gate.abandoned)
        await eventually(llm.is_idle)


async def test_bad_requests(folder, tiny_llama):
    clip = wav(sound(0, 1))
    async with running_llm(folder, {"max_media_duration": 40}, max_request_size=3 << 20, max_mm_tokens=1500) as llm:
        for call, kind, param in [
            (llm.transcribe(b""), errors.InvalidMedia, "file"),
            (llm.transcribe(clip[: len(clip) // 2]), errors.InvalidMedia, "file"),
            (llm.transcribe(wav(sound(0, 41))), errors.TooLarge, "file"),
            (llm.transcribe(bytes(4 << 20)), errors.TooLarge, "file"),
            (llm.transcribe(wav(sound(0, 31))), errors.MediaBudgetExceeded, "file"),
            (llm.transcribe(clip, language="klingon"), errors.InvalidRequest, "language"),
            (llm.transcribe(clip, temperature=float("nan")), errors.InvalidRequest, "temperature"),
            (llm.transcribe(clip, model="other"), errors.ModelNotFound, "model"),
            (llm.stub.Transcribe(iter([llm_pb2.TranscribeRequest(data=clip)])).read(), errors.InvalidRequest, None),
            (llm.generate(request("Hello")), errors.Unsupported, "model"),
        ]:
            error = await refusal(call)
            assert (type(error), error.param) == (kind, param), error.message
        assert (await llm.info()).transcribes and await llm.is_idle()
    async with running_llm(tiny_llama) as llm:
        assert "does not transcribe" in (await refusal(llm.transcribe(clip))).message


def language_code(text, known=LANGUAGES):
    return SpeechVocabulary(0, 0, 0, 0, 0, 0, dict.fromkeys(known, 0), (), None).language_code(text)


@pytest.mark.parametrize(
    ("code", "spellings"),
    {
        "": ["", " ", "auto", "AUTO", "und"],
        "en": ["EN", "en-US", "en_GB.UTF-8", " English ", "English (US)", "eng", "eng_Latn"],
        "de": ["deu", "GER"],
        "ar": ["ara", "arb", "arz"],
        "ro": ["mo", "rum"],
        "zh": ["zh-Hant-TW", "Mandarin", "cmn-Hans-CN", "zho", "chi", "Chinese (Simplified)"],
        "no": ["nb", "nb-NO", "no_NO", "nob", "nor"],
        "nn": ["nn-NO", "Nynorsk"],
        "he": ["iw", "iw-IL"],
        "id": ["in"],
        "jw": ["jv", "jw", "jav"],
        "tl": ["fil-PH", "tl", "tgl", "Filipino"],
        "ht": ["Haitian Creole"],
        "yue": ["yue-HK", "Cantonese"],
    }.items(),
)
def test_a_language_has_many_spellings(code, spellings):
    assert {language_code(each) for each in spellings} == {code}


def test_a_model_without_cantonese_takes_it_as_chinese():
    assert language_code("yue-HK", ["en", "zh"]) == language_code("Cantonese", ["en", "zh"]) == "zh"


def test_each_of_whispers_codes_and_names_stands_for_itself():
    assert all(language_code(code) == language_code(name) == code for code, name in LANGUAGES.items())


@pytest.mark.parametrize(
    "text", ["klingon", "zu", "xx-US", "12", "en,de", "日本語", "-de", "a" * 5000], ids=lambda t: t[:8]
)
def test_an_unknown_language_is_refused(text):
    with pytest.raises(errors.InvalidRequest, match="use auto or one of en zh"):
        language_code(text)


def test_an_english_model_takes_only_english():
    assert {language_code(text, ()) for text in ("", "auto", "en-GB", "English")} == {"en"}
    with pytest.raises(errors.Unsupported, match="only English"):
        language_code("de", ())
