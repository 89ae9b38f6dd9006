"""How the language of a recording is followed, for a model whose impressions are scripted."""

import asyncio

import numpy as np
import pytest
import torch

from support import oracle
from support.recordings import sound, wav
from support.stack import running_llm
from support.whisper import script_segment
from triptych_common.media import SAMPLE_RATE
from triptych_llm.serving.speech.whisper import first_impression, language_tracking, passage_listener, window_decoder
from triptych_llm.serving.speech.whisper.first_impression import Impression
from triptych_llm.serving.speech.whisper.language_tracking import LanguageHistory, choose_language


@pytest.mark.parametrize(
    ("speech_s", "de", "en", "before", "expected"),
    [
        (20, 0.9, 0.01, None, "de"),  # It does not wait.
        (3, 0.6, 0.01, None, "de"),
        (1.5, 0.99, 0.0, "en", "en"),  # Short.
        (20, 0.4, 0.01, "en", "en"),  # Noisy.
        (20, 0.8, 0.15, "en", "en"),  # An accent.
        (20, 0.8, 0.15, "fr", "de"),
        (1.5, 0.3, 0.2, "", "de"),  # The first words.
    ],
)
async def test_only_clear_speech_changes_the_language(speech_s, de, en, before, expected):
    async def language_before():
        assert before is not None
        return before

    heard = Impression(range(0), speech_s, 0.0, {"en": en, "de": de, "fr": 0.0})
    assert await choose_language(heard, language_before) == expected


async def test_a_passage_waits_for_the_last_words_before_it():
    history = LanguageHistory("fr")
    (before_first, end_first), (_, end_second), (before_third, _) = [history.add_passage() for _ in range(3)]
    waiting, cancelled = asyncio.create_task(before_third()), asyncio.create_task(before_third())
    await asyncio.sleep(0)
    cancelled.cancel()
    end_second("")
    await asyncio.sleep(0)
    assert not waiting.done()
    end_first("de")
    assert (await waiting, await before_first()) == ("de", "fr")


@pytest.fixture
def speak(monkeypatch):
    """Makes a recording with a phrase in each of these languages. Each has 1.5 s of speech, and begins on a 2 s mark.

    Within a window, the last phrase before a change seems to be in the next language, as it may to Whisper.
    """
    languages = []

    def impression(samples, own, job):
        probs = {code: own.count(code) / len(own) for code in ("en", "de")}
        return Impression(samples, job.timeline.speech_seconds(samples), 0.0, probs)

    def within(samples, languages):
        return [code for index, code in enumerate(languages) if (2 * index + 1) * SAMPLE_RATE in samples]

    async def of_window(job, window):
        return impression(window, within(window, languages), job)

    async def of_parts(job, window, parts):
        return [impression(part, within(part, languages[1:] + languages[-1:]), job) for part in parts]

    def recording(spoken):
        languages[:] = spoken.split()
        return wav(np.concatenate([np.pad(sound(0, 1.5), (0, SAMPLE_RATE // 2))] * len(languages)))

    for module in (language_tracking, passage_listener):
        monkeypatch.setattr(module, "first_impression", of_window)
    monkeypatch.setattr(language_tracking, "impressions_of_parts", of_parts)
    monkeypatch.setattr(language_tracking, "_PHRASE_SAMPLES", 3 * SAMPLE_RATE)
    script_segment(monkeypatch, [100] * 4, end_s=30)
    monkeypatch.setattr(window_decoder, "_FALLBACK_TEMPERATURES", (0.0,))
    monkeypatch.setattr(passage_listener, "_SLOWEST_TOKEN_S", np.inf)
    return recording


async def test_a_window_is_split_where_the_language_changes(tiny, speak):
    async def heard(spoken, **options):
        reply = await llm.transcribe(speak(spoken), **options)
        return [(each.start_s, each.language) for each in reply.segments], reply.finished.language

    async with running_llm(tiny("whisper")) as llm:
        assert await heard("en en en de de de en en en") == ([(0, "en"), (6, "de"), (12, "en")], "en")
        assert await heard("en en en de en en en") == ([(0, "en")], "en")
        assert await heard("en en en de de de", language="fr") == ([(0, "fr")], "fr")


async def test_a_phrases_impression_is_of_its_own_embeddings(tiny, monkeypatch):
    folder, samples, seen = tiny("whisper"), sound(0, 3), []

    async def find_change(job, window):
        seen.append(await first_impression.first_impression(job, window))
        parts = [window[:SAMPLE_RATE], window[SAMPLE_RATE:]]
        seen.extend(await first_impression.impressions_of_parts(job, window, parts))

    monkeypatch.setattr(passage_listener, "find_change", find_change)
    monkeypatch.setattr(window_decoder, "_FALLBACK_TEMPERATURES", (0.0,))
    script_segment(monkeypatch, [100] * 9, end_s=3)
    async with running_llm(folder) as llm:
        await llm.transcribe(wav(samples))
    model = oracle.model(folder)
    settings = model.generation_config
    features = oracle.processor(folder)(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    with torch.no_grad():
        embeddings = model.model.encoder(features).last_hidden_state
        for impression, own in zip(seen, (embeddings, embeddings[:, :50], embeddings[:, 50:150]), strict=True):
            start = torch.tensor([[settings.decoder_start_token_id]])
            logits = model(encoder_outputs=(own,), decoder_input_ids=start).logits[0, 0]
            ids = [settings.lang_to_id[f"<|{code}|>"] for code in impression.language_probs]
            torch.testing.assert_close(torch.tensor(list(impression.language_probs.values())), logits[ids].softmax(0))
