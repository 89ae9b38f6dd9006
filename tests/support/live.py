"""Speech whose words are tones, a transcriber that hears them without a model, and the calls of TranscribeLive."""

import asyncio
import io
import wave

import numpy as np

from triptych.v1 import llm_pb2 as pb
from triptych_common.media import Modality
from triptych_llm.serving.speech.events import Scores, Segment, Started, Transcript, Word
from triptych_llm.usage import Timings, Usage

RATE = 8000
WORD_S, GAP_S = 0.3, 0.1
_LOWEST_HZ, _STEP_HZ = 400, 10


def tones(numbers):
    """The word `w7` is the tone number 7."""
    clock = np.arange(round(WORD_S * RATE)) / RATE
    words = [0.2 * np.cos(2 * np.pi * (_LOWEST_HZ + _STEP_HZ * number) * clock) for number in numbers]
    return np.concatenate([part for word in words for part in (word, silence(GAP_S))])


def text_of(numbers):
    return " ".join(f"w{number}" for number in numbers)


def silence(seconds):
    return np.zeros(round(seconds * RATE))


def pcm(*parts):
    return (np.concatenate(parts).clip(-1, 1) * 32767).round().astype("<i2").tobytes()


class ToneTranscriber:
    """Mishears a tone that is cut short, as a model does a word. It refuses a `said` that the audio does not have."""

    def __init__(self):
        self.requests = []  # Those with sound.
        self.may_answer = lambda request: True
        self.language_of = lambda request, seconds: "en"
        self.num_cancelled = 0

    async def transcribe(self, request, stats=None):
        with wave.open(io.BytesIO(request.audio.data)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        usage = Usage(0, {Modality.AUDIO: 1500})
        yield Started(usage, len(samples) / RATE)
        assert len(samples) <= 30 * RATE
        if words := _words_in(samples):
            self.requests.append(request)
        text = "".join(word.text for word in words)
        assert text.lstrip().startswith(request.said)
        try:
            while not self.may_answer(request):
                await asyncio.sleep(0.001)
        except asyncio.CancelledError:
            self.num_cancelled += 1
            raise
        language = self.language_of(request, len(samples) / RATE)
        yield Segment(0, 0, text, (), 0, Scores(0, 0, 0, 0), usage, language, words if request.word_times else ())
        yield Transcript(text.strip(), language, usage, Timings())


def _words_in(samples):
    loud = np.flatnonzero(np.abs(samples) > 1000)
    words = []
    for own in np.split(loud, np.flatnonzero(np.diff(loud) > GAP_S * RATE / 2) + 1) if len(loud) else ():
        hertz = np.abs(np.fft.rfft(samples[own[0] : own[-1]], RATE)).argmax()
        is_whole = own[-1] - own[0] > 0.98 * WORD_S * RATE
        text = f" w{round((hertz - _LOWEST_HZ) / _STEP_HZ)}" if is_whole else " cut"
        words.append(Word(text, own[0] / RATE, own[-1] / RATE))
    return words


def options(finds_turns=True, sample_rate=RATE, encoding=None, **transcription):
    detection = {} if finds_turns else None
    chosen = pb.LiveOptions(
        transcription=transcription, sample_rate=sample_rate, encoding=encoding, turn_detection=detection
    )
    return pb.TranscribeLiveRequest(options=chosen)


def audio(data):
    return pb.TranscribeLiveRequest(audio=data)


COMMIT = pb.TranscribeLiveRequest(commit={})
CLEAR = pb.TranscribeLiveRequest(clear={})


async def hear(llm, *messages, metadata=()):
    """All the events of a call that is sent these messages, and then closed."""
    return [event async for event in llm.stub.TranscribeLive(iter(messages), metadata=metadata)]


async def read_until(call, kind):
    """The next events, of which only the last has that kind."""
    events = [await call.read()]
    while not events[-1].HasField(kind):
        events.append(await call.read())
    return events


def of_kind(events, kind):
    return [getattr(event, kind) for event in events if event.HasField(kind)]
