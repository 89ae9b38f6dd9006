"""Times transcription through a running stack against transformers' `generate` in this process.

    triptych serve openai/whisper-tiny &
    python benchmarks/speech.py openai/whisper-tiny [--clip examples/jfk.flac] [--url http://127.0.0.1:8000]

They take turns. Each turn's clip has fresh, inaudible noise, so that no cache helps. Both are told the language.
transformers is given decoded samples and writes no timestamps, which is its fastest way for a short clip.
"""

import argparse
import io
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import transformers

from triptych_common.media import SAMPLE_RATE
from triptych_common.models.families.audio import WINDOW_SAMPLES
from triptych_encoder.decoding.audio import AudioReader, Samples

TURNS = 9


def as_wav(samples: Samples) -> bytes:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return buffer.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--clip", type=Path, default=Path(__file__).parents[1] / "examples" / "jfk.flac")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(arguments.model, dtype="float32")
    processor = transformers.WhisperProcessor.from_pretrained(arguments.model)
    clip, rng = AudioReader(arguments.clip.read_bytes()).read(0, WINDOW_SAMPLES), np.random.default_rng()
    client = httpx.Client(base_url=arguments.url, timeout=600, trust_env=False)

    def post(samples: Samples) -> str:
        reply = client.post("/v1/audio/transcriptions", files={"file": as_wav(samples)}, data={"language": "en"})
        return reply.raise_for_status().json()["text"]

    def ours(clips: list[Samples]) -> str:
        with ThreadPoolExecutor(len(clips)) as callers:
            return list(callers.map(post, clips)).pop()

    def theirs(clips: list[Samples]) -> str:
        features = processor(clips, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
        return processor.batch_decode(model.generate(features, language="en"), skip_special_tokens=True)[0].strip()

    for count in (1, 8):
        seconds, texts = {ours: [], theirs: []}, {}
        for _ in range(1 + TURNS):
            clips = [clip + rng.normal(0, 1e-4, len(clip)).astype(np.float32) for _ in range(count)]
            for transcribe, times in seconds.items():
                time.sleep(0.2)  # The other one's threads go to sleep.
                started, texts[transcribe] = time.perf_counter(), transcribe(clips)
                times.append(time.perf_counter() - started)
        served, plain = (times[1:] for times in seconds.values())
        ratios = [b / a for a, b in zip(served, plain, strict=True)]
        print(
            f"{count} at once: Triptych {median(served):.3f} s, transformers {median(plain):.3f} s,"
            f" ratio {median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"
        )
    print(*texts.values(), sep="\n")


if __name__ == "__main__":
    main()
