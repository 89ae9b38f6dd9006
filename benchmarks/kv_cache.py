"""What each --kv-cache-dtype gains in tokens held and in speed, and how far it moves the next-token distribution.

    python benchmarks/kv_cache.py [MODEL] [--only speed|agreement]

MODEL may take images, only text, or be a Whisper. The steps of the types take turns. For agreement, the model with the
default cache answers greedily, and the others are fed the same answers.
"""

import argparse
import statistics
import time
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from triptych_cli.process import configure_process

configure_process("bench", "warning")  # As a service does, before torch is imported.

import numpy as np  # noqa: E402
import torch  # noqa: E402
from int8 import Photo, Variant  # noqa: E402

from triptych_common.models.families.audio import WINDOW_SAMPLES  # noqa: E402
from triptych_common.models.hub import open_checkpoint  # noqa: E402
from triptych_common.settings import DEFAULT_MODEL, GIB, MIB, LlmSettings  # noqa: E402
from triptych_encoder.decoding.audio import AudioReader  # noqa: E402
from triptych_encoder.towers.base import Tower  # noqa: E402
from triptych_kernels import PAGE  # noqa: E402
from triptych_llm.loading import load_model  # noqa: E402
from triptych_llm.models import Decoder  # noqa: E402
from triptych_llm.serving.speech.whisper.vocabulary import SpeechVocabulary  # noqa: E402
from triptych_llm.worker.layout import CrossView, Layout  # noqa: E402
from triptych_llm.worker.loader import build_decoder  # noqa: E402
from triptych_llm.worker.model_runner import ChunkInput, MediaEmbeddings, ModelRunner  # noqa: E402
from triptych_llm.worker.protocol import SequenceChunk  # noqa: E402
from triptych_llm.worker.trials import StepShape, trial_inputs  # noqa: E402

EXAMPLES = Path(__file__).parents[1] / "examples"
TYPES = ("auto", "float16", "bfloat16", "fp8")
STEPS = {
    "decode, 1 after 128": StepShape(1, 1, 128),
    "decode, 1 after 8000": StepShape(1, 1, 8000),
    "decode, 16 after 400": StepShape(16, 1, 400),
    "decode, 8 after 2000": StepShape(8, 1, 2000),
    "prefill, 256 after 0": StepShape(1, 256),
    "prefill, 256 after 4000": StepShape(1, 256, 4000),
}
STEP_SECONDS = 5  # For all types together.
ANSWER_TOKENS = 96
SPEECH_PAGES = 112  # A window's embeddings, and its text.
NOISE_LEVELS = (0, 0.01, 0.03, 0.05, 0.08, 0.12)


def print_row(title: str, cells: Sequence[str]) -> None:
    print(f"{title:26}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


def median_seconds(decoders: Sequence[Decoder], shape: StepShape) -> list[float]:
    num_blocks = shape.num_sequences * (-(-(shape.num_cached_tokens + shape.num_new_tokens) // PAGE) + 1)
    runners = [ModelRunner(each, num_blocks, PAGE, cuda_graphs=True, total_states=16) for each in decoders]
    inputs = [trial_inputs(runner, shape) for runner in runners]
    times: list[list[float]] = [[] for _ in runners]
    while len(times[0]) < 4 or sum(map(sum, times)) < STEP_SECONDS:
        for runner, own_inputs, own_times in zip(runners, inputs, times, strict=True):
            started = time.perf_counter()
            runner.execute(own_inputs)[0, 0].item()
            own_times.append(time.perf_counter() - started)
    return [statistics.median(each[1:]) for each in times]


def report_speed(decoders: Sequence[Decoder]) -> None:
    for title, shape in STEPS.items():
        if shape.num_cached_tokens + shape.num_new_tokens <= decoders[0].cache_spec.max_positions:
            seconds = median_seconds(decoders, shape)
            print_row(title, [f"{each * 1e3:.1f} ms, {seconds[0] / each:.2f}×" for each in seconds])


def speech_prompts(vocabulary: SpeechVocabulary, tower: Tower) -> Iterator[ChunkInput]:
    """The example's recording twice over, in ever more noise."""
    start = vocabulary.start, vocabulary.languages["en"], vocabulary.transcribe, vocabulary.no_timestamps
    clip = np.tile(AudioReader((EXAMPLES / "jfk.flac").read_bytes()).read(0, WINDOW_SAMPLES), 2)
    noise = np.random.default_rng(0).standard_normal(len(clip), np.float32)
    for number, level in enumerate(NOISE_LEVELS):
        (embeddings,) = tower.run([clip + level * noise], lambda: True)
        rows = range(len(embeddings))
        layout = Layout.for_cross_attention(len(rows), PAGE, 1, [CrossView(0, rows)])
        blocks = range(number * SPEECH_PAGES, (number + 1) * SPEECH_PAGES)
        chunk = SequenceChunk(number, 0, [0] * layout.cross_len + list(start), blocks, needs_logits=True)
        yield ChunkInput(chunk, layout, [MediaEmbeddings(rows, embeddings)])


def greedy_answers(runner: ModelRunner, inputs: list[ChunkInput], eos_token_ids: Container[int]) -> list[list[int]]:
    answers: list[list[int]] = [[] for _ in inputs]
    for _ in range(ANSWER_TOKENS):
        following = []
        for (chunk, layout, *_), token_id in zip(inputs, runner.execute(inputs).argmax(1).tolist(), strict=True):
            if token_id not in eos_token_ids:
                answers[chunk.sequence_id].append(token_id)
                following.append(ChunkInput(chunk._replace(start=chunk.end, token_ids=[token_id]), layout))
        if not (inputs := following):
            break
    return answers


def report_accuracy(decoders: Sequence[Decoder], prompts: list[ChunkInput], eos_token_ids: Container[int]) -> None:
    """Each answer is fed in one step, as a draft is."""
    runners = [ModelRunner(decoder, prompts[-1].chunk.block_table[-1] + 1, PAGE) for decoder in decoders]
    agreements = []
    divergences = []
    for prompt, answer in zip(prompts, greedy_answers(runners[0], prompts, eos_token_ids), strict=True):
        chunk = prompt.chunk._replace(token_ids=[*prompt.chunk.token_ids, *answer], num_draft_tokens=len(answer))
        logprobs = torch.stack([runner.execute([prompt._replace(chunk=chunk)]) for runner in runners]).log_softmax(2)
        exact = logprobs[0]
        agreements.append(logprobs.argmax(2) == exact.argmax(1))
        divergences.append((exact.exp() * (exact - logprobs)).sum(2))
    agreement = torch.hstack(agreements).float()
    divergence = torch.hstack(divergences)
    print_row(f"top token, of {agreement.shape[1]}", [f"{each.mean():.1%}" for each in agreement])
    print_row("KL in nats, mean", [f"{each.mean():.6f}" for each in divergence])
    print_row("KL, 99th percentile", [f"{each.quantile(0.99):.6f}" for each in divergence])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--only", choices=["speed", "agreement"])
    arguments = parser.parse_args()
    checkpoint = open_checkpoint(arguments.model)
    exact = Variant(checkpoint)
    decoders = [exact.decoder, *(build_decoder(LlmSettings(kv_cache_dtype=name), checkpoint, []) for name in TYPES[1:])]

    print_row("--kv-cache-dtype", TYPES)
    token_bytes = [decoder.cache_spec.token_bytes(decoder.kernels.kv_dtype.itemsize) for decoder in decoders]
    print_row("tokens in 2 GiB", [str(2 * GIB // each) for each in token_bytes])
    if arguments.only != "agreement":
        report_speed(decoders)
    if arguments.only == "speed":
        return
    task = load_model(LlmSettings(kv_cache_memory=256 * MIB), checkpoint)[0].task
    if isinstance(task, SpeechVocabulary):
        assert exact.tower
        report_accuracy(decoders, list(speech_prompts(task, exact.tower)), [task.end])
    else:
        photos = [Photo(path) for path in sorted(EXAMPLES.glob("*.jpg"))]
        report_accuracy(decoders, exact.prompts(task.prompts, photos), task.eos_token_ids)


if __name__ == "__main__":
    main()
