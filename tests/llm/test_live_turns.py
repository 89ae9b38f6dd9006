"""The parts of live transcription that need no event loop: its audio, its turns and its stable text."""

import io
import wave

import av
import numpy as np
import pytest
from scipy import signal

from support.live import RATE, pcm, silence, tones
from triptych_llm.serving.live.agreement import StableText
from triptych_llm.serving.live.audio import AudioFormat
from triptych_llm.serving.live.options import TurnDetection
from triptych_llm.serving.live.turns import TurnDetector

SPEECH = tones(range(5))  # Its last word ends at 1.9 s.


def turns(samples, **options):
    """The start and the end of each turn that has ended, in seconds."""
    detector = TurnDetector(AudioFormat("pcm_s16le", RATE), 0, TurnDetection(**options))
    data, step = pcm(samples), detector.wanted_bytes
    found = (detector.add(data[at : at + step]) for at in range(0, len(data), step))
    return [second / 2 / RATE for turn in found if turn and turn.is_over for second in (turn.start, turn.end)]


def noise(kind, seconds, level):
    clock = np.arange(round(seconds * RATE)) / RATE
    hiss = np.random.default_rng(0).normal(size=len(clock))
    samples = {
        "hiss": hiss,
        "room": signal.lfilter([1], [1, -0.99], hiss),
        "hum": sum(np.sin(2 * np.pi * 59.9 * harmonic * clock) / harmonic for harmonic in range(1, 9)),
    }[kind]
    return samples / samples.std() * level


@pytest.mark.parametrize("gain", [1, 0.004], ids=["loud", "quiet"])
def test_a_turn_has_its_padding_and_the_start_of_its_pause(gain):
    samples = gain * np.concatenate([silence(1), SPEECH, silence(1), SPEECH, silence(1)])
    assert turns(samples) == pytest.approx([0.7, 3.2, 3.7, 6.2], abs=0.03)
    assert turns(samples, prefix_padding_ms=0, silence_duration_ms=1090) == pytest.approx([1, 3.2, 4, 6.2], abs=0.03)
    assert turns(np.append(samples, silence(1)), silence_duration_ms=1200) == pytest.approx([0.7, 6.2], abs=0.03)


@pytest.mark.parametrize("kind", ["hiss", "room", "hum"])
def test_speech_is_found_in_noise_from_the_first_sample(kind):
    samples = np.concatenate([SPEECH, silence(3), SPEECH, silence(1)])
    assert turns(samples + noise(kind, 8, 0.02), prefix_padding_ms=0) == pytest.approx([0, 2.2, 5, 7.2], abs=0.05)


@pytest.mark.parametrize("kind", ["hiss", "room", "hum"])
def test_noise_that_starts_and_stops_is_no_turn(kind):
    parts = [noise(kind, 2.5, 0.1), silence(1), noise(kind, 2.5, 0.003), noise(kind, 2.5, 0.1), noise(kind, 3, 0.003)]
    assert not turns(np.concatenate(parts))


def test_noise_that_starts_as_a_speaker_stops_does_not_hold_the_turn_open():
    assert turns(np.concatenate([SPEECH, noise("hiss", 3, 0.05)]))[1] == pytest.approx(2.2, abs=0.05)


def test_clicks_neither_start_a_turn_nor_prolong_one():
    samples = np.concatenate([silence(2), SPEECH, silence(2)]) + noise("hiss", 6, 0.001)
    for start in (*range(2000, 10_000, 2100), *range(33_000, 46_000, 2100)):
        samples[start : start + 100] += 30 * noise("hiss", 100 / RATE, 0.01)
    assert turns(samples) == pytest.approx([1.7, 4.2], abs=0.03)


def test_a_higher_threshold_needs_a_louder_voice():
    samples = np.concatenate([silence(3), SPEECH / 3.5, silence(1)]) + noise("hiss", 6, 0.02)
    assert turns(samples, threshold=0.2) and not turns(samples, threshold=0.9)


@pytest.mark.parametrize("encoding", ["pcm_mulaw", "pcm_alaw"])
def test_g711_gives_the_samples_that_were_encoded(encoding):
    samples = np.linspace(-32_000, 32_000, 4000).astype(np.int16)
    codec = av.AudioCodecContext.create(encoding, "w")
    codec.sample_rate, codec.layout, codec.format = RATE, "mono", "s16"
    frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
    frame.sample_rate = RATE
    data = b"".join(map(bytes, codec.encode(frame)))
    with wave.open(io.BytesIO(AudioFormat(encoding, RATE).as_wav(data))) as file:
        np.testing.assert_allclose(np.frombuffer(file.readframes(9999), "<i2"), samples, rtol=0.04, atol=16)


@pytest.mark.parametrize(
    ("passes", "settled"),
    [
        (["ask not what"], ""),
        (["ask not what", "ask not what"], "ask not"),
        (["ask not wha", "ask not what your"], "ask not"),
        (["as not what", "ask not what your"], ""),
        (["Ask not.", "ask not, what your"], "ask not,"),
        (["ask not", "ask not what your", "ask not what you can"], "ask not what"),
        (["今天天汽", "今天天气很好"], "今天天"),
        (["สวัสดี", "สวัสดี"], "สวัส"),
    ],
)
def test_only_whole_words_that_two_passes_agree_on_are_settled(passes, settled):
    stable = StableText()
    for text in passes:
        stable.agree(text)
    assert stable.text == stable.said == settled


@pytest.mark.parametrize(("first", "second", "joined"), [("So.", "Ask", "So. Ask"), ("很好。", "今天", "很好。今天")])
def test_windows_are_joined_as_their_script_joins_words(first, second, joined):
    stable = StableText()
    stable.settle(first)
    stable.trim(len(first))
    stable.settle(second)
    assert (stable.text, stable.said) == (joined, second)
