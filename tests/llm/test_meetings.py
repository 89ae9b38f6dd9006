"""What recordings of meetings have besides one clear voice, with the real whisper-tiny."""

import shutil
import subprocess

import numpy as np
import pytest
from scipy.signal import lfilter

from support.pictures import ROOT
from support.recordings import wav
from support.stack import running_llm
from triptych_common.media import SAMPLE_RATE
from triptych_common.models.hub import open_checkpoint
from triptych_encoder.decoding.audio import AudioReader

pytestmark = [pytest.mark.slow, pytest.mark.real_weights]


@pytest.fixture(scope="module")
async def llm():
    async with running_llm(open_checkpoint("openai/whisper-tiny").folder, kv_cache_memory=256 << 20) as llm:
        yield llm


@pytest.fixture(scope="module")
def speech():
    return AudioReader((ROOT / "examples" / "jfk.flac").read_bytes()).read(0, 11 * SAMPLE_RATE)


def background(kind, seconds):
    rng = np.random.default_rng(7)
    time = np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
    pitch = 196 * 2 ** (rng.choice([0, 3, 5, 7, 10], 3 * seconds) / 12)[(3 * time).astype(int)]
    samples = {
        "hiss": rng.normal(size=len(time)),
        "rumble": lfilter([1], [1, -0.99], rng.normal(size=len(time))),
        "hum": sum(np.sin(2 * np.pi * 60 * number * time) / number for number in range(1, 8)),
        "music": sum(np.sin(2 * np.pi * number * pitch * time) / number for number in (1, 2, 3)) * (1.2 - 3 * time % 1),
    }[kind]
    return 0.05 * samples / samples.std()


@pytest.mark.parametrize("kind", ["hiss", "rumble", "hum", "music"])
async def test_a_background_alone_has_no_words(llm, kind):
    for options in ({}, {"language": "en", "prompt": "Minutes of the meeting."}):
        assert (await llm.transcribe(wav(background(kind, 12)), **options)).finished.text == ""


@pytest.mark.parametrize("kind", ["rumble", "music"])
async def test_segments_and_words_wait_for_the_speech(llm, speech, kind):
    recording = wav(np.concatenate([background(kind, 12), speech, background(kind, 4)]))
    plain, timed = [await llm.transcribe(recording, word_times=each) for each in (None, "WORD_TIMES_ALIGNED")]
    for reply in (plain, timed):
        assert reply.segments[0].start_s == pytest.approx(12.3, abs=0.6)
        assert reply.segments[-1].end_s == pytest.approx(22.5, abs=0.6)
    ends = {word.text.strip(" ,."): word.end_s - 12 for segment in timed.segments for word in segment.words}
    assert plain.finished.text == timed.finished.text
    assert [ends["fellow"], ends["Americans"], ends["not"]] == pytest.approx([1.6, 2.15, 4.3], abs=0.2)  # By loudness.


@pytest.mark.parametrize("prompt", ["And so my fellow Americans", "And so, my fellow Americans, ask not what your"])
async def test_a_prompt_that_repeats_the_first_words_does_not_hide_them(llm, speech, prompt):
    text = (await llm.transcribe(wav(speech), prompt=prompt)).finished.text.replace(",", "").lower()
    assert text.startswith("and so my fellow americans ask not") and text.count("fellow") == 1


def spoken(text, language):
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    data = subprocess.run(["espeak-ng", "-v", language, "--stdout", text], capture_output=True, check=True).stdout
    return AudioReader(data).read(0, 30 * SAMPLE_RATE)


async def test_hotwords_choose_a_spelling_and_count_as_text(llm):
    recording = wav(spoken("Please send the report to Jon Smyth before Friday.", "en-us"))
    plain, hinted = [await llm.transcribe(recording, hotwords=each) for each in ("", "Jon Smythe")]
    assert "Jon Smythe" in hinted.finished.text and "Jon Smythe" not in plain.finished.text
    assert hinted.finished.usage.prompt_tokens > plain.finished.usage.prompt_tokens


async def test_each_language_is_written_in_itself(llm, speech):
    sentence = (
        "Guten Morgen, meine Damen und Herren. Heute sprechen wir über den Haushalt des nächsten Jahres. "
        "Wir haben nicht genug Geld für die neue Schule, und deshalb müssen wir noch ein Jahr warten."
    )
    reply = await llm.transcribe(wav(np.concatenate([speech, np.zeros(SAMPLE_RATE), spoken(sentence, "de")])))
    texts = {code: "".join(each.text for each in reply.segments if each.language == code) for code in ("en", "de")}
    assert "fellow Americans" in texts["en"] and "sprechen wir" in texts["de"] and "country" not in texts["de"]
