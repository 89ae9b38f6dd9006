"""Compares transcripts of real speech with faster-whisper's: word error rate, word times, and what those times cost.

    triptych serve openai/whisper-base &
    ct2-transformers-converter --model openai/whisper-base --output_dir ct2 --copy_files tokenizer.json
    python benchmarks/meetings.py ct2 [--url http://127.0.0.1:8000]

It needs `faster-whisper`, `httpx` and `jiwer`, but not Triptych, so it can have an environment of its own. The speech
is five readings from Debian's pocketsphinx-testdata and examples/jfk.flac: each alone, and all six in a row, five times
over. Both are greedy, are told the language, and are not shown earlier text. Fresh, inaudible noise keeps caches out.
"""

import argparse
import io
import re
import time
import wave
from pathlib import Path
from statistics import median

import httpx
import jiwer
import numpy as np
from faster_whisper import WhisperModel, decode_audio

RATE = 16_000
READINGS = Path("/usr/share/pocketsphinx/test/data/librivox")
JFK = Path(__file__).parent.parent / "examples" / "jfk.flac"
JFK_TEXT = "and so my fellow americans ask not what your country can do for you ask what you can do for your country"

TimedWords = list[tuple[str, float]]  # Each with its end.


def clips() -> list[tuple[np.ndarray, str]]:
    """The samples of each, and what is said."""
    lines = re.findall(r"<s> (.*) </s> \((.*)\)", (READINGS / "transcription").read_text())
    files = [(READINGS / f"{name}.wav", text) for text, name in lines]
    return [(decode_audio(str(file)), text) for file, text in [*files, (JFK, JFK_TEXT)]]


def fresh_wav(samples: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        noisy = samples + np.random.default_rng().normal(0, 1e-4, len(samples))
        file.writeframes((noisy.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return buffer.getvalue()


def plain(text: str) -> str:
    return " ".join(re.findall(r"[a-z0-9']+", text.lower().replace("mr.", "mister")))


def transcribe(http: httpx.Client, wav: bytes, granularity: str) -> dict:
    form = {"language": "en", "response_format": "verbose_json", "timestamp_granularities[]": granularity}
    return http.post("/v1/audio/transcriptions", files={"file": wav}, data=form).raise_for_status().json()


def peers_words(peer: WhisperModel, wav: bytes) -> TimedWords:
    options = {"language": "en", "beam_size": 1, "condition_on_previous_text": False, "word_timestamps": True}
    return [(word.word, word.end) for each in peer.transcribe(io.BytesIO(wav), **options)[0] for word in each.words]


def end_differences(ours: TimedWords, theirs: TimedWords) -> list[float]:
    """For each word that both have, at about the same place."""
    differences = []
    for word, end_s in ours:
        near = [abs(end_s - other_s) for other, other_s in theirs if plain(other) == plain(word)]
        differences += [min(near)] if near and min(near) < 3 else []
    return differences


def compare(name: str, recordings: list[tuple[np.ndarray, str]], http: httpx.Client, peer: WhisperModel) -> None:
    texts: dict[str, list[str]] = {"Triptych": [], "faster-whisper": []}
    differences = []
    for samples, _ in recordings:
        reply = transcribe(http, wav := fresh_wav(samples), "word")
        theirs = peers_words(peer, wav)
        texts["Triptych"].append(plain(reply["text"]))
        texts["faster-whisper"].append(plain("".join(word for word, _ in theirs)))
        differences += end_differences([(each["word"], each["end"]) for each in reply["words"]], theirs)
    said = [text for _, text in recordings]
    rates = ", ".join(f"{who} {jiwer.wer(said, heard):.1%}" for who, heard in texts.items())
    print(f"{name}, {len(' '.join(said).split())} words. Word error rate: {rates}")
    print(f"  word ends within 0.1 s: {np.mean(np.array(differences) <= 0.1001):.1%} of {len(differences)}")


def time_words(recordings: list[tuple[np.ndarray, str]], http: httpx.Client, turns: int) -> None:
    def seconds(granularity: str) -> float:
        wavs = [fresh_wav(samples) for samples, _ in recordings]
        started = time.perf_counter()
        for wav in wavs:
            transcribe(http, wav, granularity)
        return time.perf_counter() - started

    ratios = sorted(seconds("word") / seconds("segment") for _ in range(turns))
    print(f"  time with words, over without: {median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer", help="the server's model, converted for faster-whisper")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--turns", type=int, default=3, help="of timing; 0 leaves that out")
    args = parser.parse_args()
    peer = WhisperModel(args.peer, "cpu", compute_type="float32")
    short = clips()
    long = [(np.concatenate([samples for samples, _ in short] * 5), " ".join([text for _, text in short] * 5))]
    with httpx.Client(base_url=args.url, timeout=600, trust_env=False) as http:
        for name, recordings in (("six clips", short), ("a long recording", long)):
            compare(name, recordings, http, peer)
            if args.turns:
                time_words(recordings, http, args.turns)


if __name__ == "__main__":
    main()
