"""Measures live transcription over gRPC: its delay, its pace, its memory and its word error rate.

    triptych serve openai/whisper-tiny --llm-port 50052 &
    python benchmarks/live.py delay [--sessions 2] [--seconds 120]
    python benchmarks/live.py memory --pid $! [--seconds 3600] [--one-turn]
    python benchmarks/live.py errors

The speech is the LibriVox reading in Debian's pocketsphinx-testdata. `delay` speaks it in real time, and times each
turn's text from the moment at which its last loud sample was sent. `memory` sends it as fast as it is taken.
`errors` adds examples/jfk.flac, so that its speech is that of meetings.py, which has faster-whisper's figures. All
audio has fresh, faint noise, so that no cache helps.
"""

import argparse
import asyncio
import itertools
import re
import time
import wave
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from triptych.v1 import llm_pb2 as pb
from triptych.v1.llm_pb2_grpc import LlmServiceStub
from triptych_common.media import SAMPLE_RATE
from triptych_common.rpc.channels import open_channel
from triptych_common.settings import MIB
from triptych_encoder.decoding.audio import AudioReader
from triptych_llm.serving.live.audio import AudioFormat

PIECE_SAMPLES = SAMPLE_RATE // 10
PAUSE_S = 1.0
BELOW_PEAK_DB = 25  # A clip's speech ends with its last frame that is no quieter than this.
SPELLINGS = {"mr": "mister"}
JFK = Path(__file__).parent.parent / "examples" / "jfk.flac"
JFK_TEXT = "and so my fellow americans ask not what your country can do for you ask what you can do for your country"

Samples = NDArray[np.int16]


class Clip(NamedTuple):
    samples: Samples
    text: str

    @property
    def speech_s(self) -> float:
        frames = self.samples[: len(self.samples) // 320 * 320].reshape(-1, 320).std(axis=1)
        return float(np.flatnonzero(frames > frames.max() / 10 ** (BELOW_PEAK_DB / 20))[-1] + 1) * 320 / SAMPLE_RATE


def read_clips(folder: Path) -> list[Clip]:
    clips = []
    for text, name in re.findall(r"<s> (.*) </s> \((.*)\)", (folder / "transcription").read_text()):
        with wave.open(str(folder / f"{name}.wav")) as file:
            clips.append(Clip(np.frombuffer(file.readframes(file.getnframes()), "<i2"), text))
    return clips


def spoken(clips: Iterable[Clip], pause_s: float) -> Iterator[Samples]:
    """Each clip with a pause after it."""
    rng = np.random.default_rng()
    for clip in clips:
        samples = np.pad(clip.samples, (0, round(pause_s * SAMPLE_RATE)))
        yield (samples + rng.normal(0, 3, len(samples))).round().astype("<i2")


def lasting(clips: list[Clip], seconds: float, pause_s: float, first: int = 0) -> list[Clip]:
    """The clips over and over."""
    each_s = np.mean([len(clip.samples) for clip in clips]) / SAMPLE_RATE + pause_s
    return list(itertools.islice(itertools.cycle(clips), first, first + max(1, round(seconds / each_s))))


async def session(
    stub: LlmServiceStub, audio: Iterable[Samples], in_real_time: bool, finds_turns: bool = True
) -> AsyncIterator[tuple[float, pb.TranscribeLiveResponse]]:
    """Its events, each with the seconds since its audio began."""
    call = stub.TranscribeLive()
    options = pb.LiveOptions(sample_rate=SAMPLE_RATE, turn_detection=pb.TurnDetection() if finds_turns else None)
    await call.write(pb.TranscribeLiveRequest(options=options))
    await call.read()
    started = time.perf_counter()

    async def speak() -> None:
        num_sent = 0
        for samples in audio:
            for piece in np.split(samples, range(PIECE_SAMPLES, len(samples), PIECE_SAMPLES)):
                num_sent += len(piece)
                if in_real_time:
                    await asyncio.sleep(started + num_sent / SAMPLE_RATE - time.perf_counter())
                await call.write(pb.TranscribeLiveRequest(audio=piece.tobytes()))
        await call.done_writing()

    speaking = asyncio.create_task(speak())
    while event := await call.read():
        if event.HasField("failed"):
            raise SystemExit(event.failed.message)
        yield time.perf_counter() - started, event
    await speaking


async def delay(stub: LlmServiceStub, clips: list[Clip], arguments: argparse.Namespace) -> None:
    async def speaker(number: int) -> None:
        said = lasting(clips, arguments.seconds or 120, PAUSE_S, 2 * number)
        starts_s = np.cumsum([0, *(len(clip.samples) / SAMPLE_RATE + PAUSE_S for clip in said[:-1])])
        pauses_s = starts_s + [clip.speech_s for clip in said]
        ends_s: dict[int, float] = {}
        delays_s = []
        early = whole = 0
        async for now_s, event in session(stub, spoken(said, PAUSE_S), in_real_time=True):
            if event.HasField("committed"):
                ends_s[event.item] = event.committed.end_s
            elif event.HasField("partial") and event.item not in ends_s:
                early += len(event.partial.text)
            elif event.HasField("completed"):
                whole += len(event.completed.transcript.text)
                pause_s = min(pauses_s, key=lambda each: abs(each - ends_s[event.item]))
                if abs(pause_s - ends_s[event.item]) < PAUSE_S:  # Any other turn ended within a clip.
                    delays_s.append(now_s - pause_s)
        print(
            f"session {number + 1}: {len(delays_s)} of {len(said)} pauses; text after {median(delays_s):.2f} s "
            f"(slowest {max(delays_s):.2f}, last {delays_s[-1]:.2f}); {early / whole:.0%} of it before its turn ended"
        )

    await asyncio.gather(*map(speaker, range(arguments.sessions)))


async def memory(stub: LlmServiceStub, clips: list[Clip], arguments: argparse.Namespace) -> None:
    root = psutil.Process(arguments.pid)
    seconds = arguments.seconds or 3600
    audio = spoken(lasting(clips, seconds, PAUSE_S), PAUSE_S)
    marks_s = list(np.linspace(0, seconds, 11)[1:-1])

    def report(audio_s: float, now_s: float) -> None:
        sizes = ", ".join(f"{each.memory_info().rss / MIB:.0f}" for each in (root, *root.children(recursive=True)))
        print(f"{audio_s / 60:5.1f} min of audio after {now_s:4.0f} s: MiB by process {sizes}", flush=True)

    done_s = 0.0
    async for now_s, event in session(stub, audio, in_real_time=False, finds_turns=not arguments.one_turn):
        done_s = max(done_s, event.progress.settled_s, event.partial.usage.prompt_tokens_details.audio_tokens / 50)
        if marks_s and done_s >= marks_s[0]:
            report(marks_s.pop(0), now_s)
    report(seconds, now_s)


def words(text: str) -> list[str]:
    return [SPELLINGS.get(word, word) for word in re.findall(r"[\w']+", text.lower())]


def edit_distance(reference: list[str], heard: list[str]) -> int:
    row = list(range(len(heard) + 1))
    for number, wanted in enumerate(reference, 1):
        above, row = row, [number]
        for index, word in enumerate(heard):
            row.append(min(above[index] + (word != wanted), above[index + 1] + 1, row[-1] + 1))
    return row[-1]


async def errors(stub: LlmServiceStub, clips: list[Clip], arguments: argparse.Namespace) -> None:
    async def as_files(recordings: Iterable[Samples]) -> str:
        texts = []
        for samples in recordings:
            data = AudioFormat("pcm_s16le", SAMPLE_RATE).as_wav(samples.tobytes())
            messages = [pb.TranscribeRequest(options=pb.TranscribeOptions()), pb.TranscribeRequest(data=data)]
            texts += [event.finished.text async for event in stub.Transcribe(iter(messages))]
        return " ".join(texts)

    async def live(audio: Iterable[Samples], in_real_time: bool, finds_turns: bool) -> str:
        events = session(stub, audio, in_real_time, finds_turns)
        return " ".join([event.completed.transcript.text async for _, event in events])

    jfk = AudioReader(JFK.read_bytes()).read(0, 11 * SAMPLE_RATE)
    said = [*clips, Clip((jfk * 32767).astype(np.int16), JFK_TEXT)] * arguments.rounds
    reference = words(" ".join(clip.text for clip in said))
    ways = {
        "a file for each clip": lambda: as_files(spoken(said, 0)),
        "live turns, sent at once": lambda: live(spoken(said, PAUSE_S), in_real_time=False, finds_turns=True),
        "live turns, in real time": lambda: live(spoken(said, PAUSE_S), in_real_time=True, finds_turns=True),
        "one long file": lambda: as_files([np.concatenate(list(spoken(said, 0)))]),
        "one long item, sent at once": lambda: live(spoken(said, 0), in_real_time=False, finds_turns=False),
        "one long item, in real time": lambda: live(spoken(said, 0), in_real_time=True, finds_turns=False),
    }
    for title, transcribe in ways.items():
        wrong = edit_distance(reference, words(await transcribe()))
        print(f"{title}: {wrong} errors in {len(reference)} words, {wrong / len(reference):.1%}", flush=True)


async def main() -> None:
    measures = {measure.__name__: measure for measure in (delay, memory, errors)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--llm", default="127.0.0.1:50052")
    parser.add_argument("--clips", type=Path, default=Path("/usr/share/pocketsphinx/test/data/librivox"))
    parser.add_argument("--seconds", type=float, help="Of audio in a session. Default: 120, or 3600 for memory.")
    parser.add_argument("--sessions", type=int, default=1, help="For delay: how many speak at once.")
    parser.add_argument("--rounds", type=int, default=3, help="For errors: how often the clips are spoken.")
    parser.add_argument("--pid", type=int, help="For memory: the server's process, whose children count too.")
    parser.add_argument("--one-turn", action="store_true", help="For memory: all the audio is one item.")
    arguments = parser.parse_args()
    if arguments.measure == "memory" and not arguments.pid:
        parser.error("memory needs --pid")
    async with open_channel(arguments.llm) as channel:
        await measures[arguments.measure](LlmServiceStub(channel), read_clips(arguments.clips), arguments)


if __name__ == "__main__":
    asyncio.run(main())
