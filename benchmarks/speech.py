"""Times transcription through a running stack against transformers' `generate` in this process.

    triptych serve openai/whisper-tiny &
    python benchmarks/speech.py openai/whisper-tiny [--clip examples/jfk.flac] [--url http://127.0.0.1:8000]

They take turns on one clip, on eight at once, and on a long recording: the clip over and over for three minutes. Each
turn's audio has fresh, inaudible noise, so that no cache helps. Both are told the language. transformers is given
decoded samples, and for clips writes no timestamps, which is its fastest way. A ratio counts only if the words agree.
"""

import argparse
import io
import time
import wave
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import transformers

from triptych_common.media import SAMPLE_RATE
from triptych_common.models.families.audio import WINDOW_SAMPLES
from triptych_encoder.decoding.audio import AudioReader, Samples

LONG_SAMPLES = 180 * SAMPLE_RATE

Transcribe = Callable[[list[Samples]], list[str]]


def as_wav(samples: Samples) -> bytes:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return buffer.getvalue()


def served(url: str) -> Transcribe:
    client = httpx.Client(base_url=url, timeout=600, trust_env=False)

    def post(samples: Samples) -> str:
        reply = client.post("/v1/audio/transcriptions", files={"file": as_wav(samples)}, data={"language": "en"})
        return reply.raise_for_status().json()["text"]

    def transcribe(recordings: list[Samples]) -> list[str]:
        with ThreadPoolExecutor(len(recordings)) as callers:
            return list(callers.map(post, recordings))

    return transcribe


def in_process(name: str) -> Transcribe:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype="float32")
    processor = transformers.WhisperProcessor.from_pretrained(name)

    def transcribe(recordings: list[Samples]) -> list[str]:
        is_long = len(recordings[0]) > WINDOW_SAMPLES
        inputs = processor(recordings, sampling_rate=SAMPLE_RATE, truncation=not is_long, return_tensors="pt")
        tokens = model.generate(inputs.input_features, language="en", return_timestamps=is_long)
        return processor.batch_decode(tokens, skip_special_tokens=True)

    return transcribe


def race(title: str, racers: Mapping[str, Transcribe], recordings: list[Samples], turns: int) -> None:
    """Prints the second racer's time over the first's."""
    rng = np.random.default_rng()
    seconds: dict[str, list[float]] = {name: [] for name in racers}
    words = {}
    for _ in range(turns):
        fresh = [each + rng.normal(0, 1e-4, len(each)).astype(np.float32) for each in recordings]
        for name, transcribe in racers.items():
            time.sleep(0.2)  # The other one's threads go to sleep.
            started = time.perf_counter()
            texts = transcribe(fresh)
            seconds[name].append(time.perf_counter() - started)
            words[name] = sum(len(text.split()) for text in texts)
    ratios = [theirs / ours for ours, theirs in zip(*seconds.values(), strict=True)]
    figures = ", ".join(f"{name} {median(seconds[name]):.2f} s ({words[name]} words)" for name in racers)
    print(f"{title}: {figures}, ratio {median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--clip", type=Path, default=Path(__file__).parents[1] / "examples" / "jfk.flac")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--turns", type=int, default=3, help="A single clip gets three times as many.")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    racers = {"Triptych": served(arguments.url), "transformers": in_process(arguments.model)}
    clip = AudioReader(arguments.clip.read_bytes()).read(0, WINDOW_SAMPLES)
    for transcribe in racers.values():  # A first call is slower.
        transcribe([clip])
    repeats = LONG_SAMPLES // len(clip)
    race("1 clip", racers, [clip], 3 * arguments.turns)
    race("8 clips at once", racers, [clip] * 8, arguments.turns)
    race(f"{repeats} clips as one recording", racers, [np.tile(clip, repeats)], arguments.turns)


if __name__ == "__main__":
    main()
