"""What rounding does to a model's speed, and how far it moves the next-token distribution.

    python benchmarks/int8.py [IMAGE…] [--model MODEL] [--activations bfloat16 | --quantization int8] [--only PART]

The default is --activations int8. For `speed`, the rounded model takes turns with the lossless one, which on a CPU
computes in float32, and with --quantization int8. For `agreement`, the lossless model answers greedily, and the rounded
one is fed the same answers. A model that takes no images is asked about some topics instead.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from triptych_cli.process import configure_process

configure_process("bench", "warning")  # As a service does, before torch is imported.

import torch  # noqa: E402
from PIL import Image  # noqa: E402
from transformers import AutoConfig  # noqa: E402

from triptych_common.media import Detail, Modality, Size  # noqa: E402
from triptych_common.models.checkpoint import Checkpoint  # noqa: E402
from triptych_common.models.families import family_of, media_processor  # noqa: E402
from triptych_common.models.hub import open_checkpoint  # noqa: E402
from triptych_common.models.quantization import quantization_of  # noqa: E402
from triptych_common.settings import DEFAULT_MODEL, MIB, LlmSettings  # noqa: E402
from triptych_encoder.towers import load_tower  # noqa: E402
from triptych_kernels import PAGE, select_kernels  # noqa: E402
from triptych_kernels.rounding import Rounding  # noqa: E402
from triptych_kernels.weights import Weights  # noqa: E402
from triptych_llm.layers.scope import Scope  # noqa: E402
from triptych_llm.loading import load_model  # noqa: E402
from triptych_llm.models import load_decoder  # noqa: E402
from triptych_llm.request import MediaPart, Message, Request  # noqa: E402
from triptych_llm.worker.model_runner import ChunkInput, MediaEmbeddings, ModelRunner  # noqa: E402
from triptych_llm.worker.protocol import SequenceChunk  # noqa: E402
from triptych_llm.worker.trials import StepShape, trial_inputs  # noqa: E402

QUESTIONS = [
    "Describe this image in detail.",
    "Write a short story about this picture.",
    "Explain what is in the foreground and in the background.",
    "Describe the colours and the light.",
    "Where might this have been taken? Give your reasons.",
]
TOPICS = ["a lighthouse", "the Roman empire", "baking bread", "a thunderstorm"]
TEXT_QUESTIONS = [
    "Describe {} in detail.",
    "Write a short story about {}.",
    "Explain {} to a child.",
    "List five facts about {}.",
    "What would you like to know about {}? Give your reasons.",
]
STEPS = {  # And the turns that each gets.
    "prefill of 1,016 tokens": (StepShape(1, 1016), 5),
    "prefill of 90 tokens": (StepShape(1, 90), 15),
    "one stream": (StepShape(1, 1, 128), 100),
    "16 streams": (StepShape(16, 1, 128), 30),
}
TILE_TURNS = 5
TOKENS = 128
PAGES = 64


class Photo:
    def __init__(self, path: Path) -> None:
        self._picture = Image.open(path).convert("RGB")
        self.original = Size(*self._picture.size)

    def picture(self, frame: int = 0) -> Image.Image:
        return self._picture


class Variant:
    """The model, under some flags."""

    def __init__(self, checkpoint: Checkpoint, quantization: str | None = None, activations: Rounding | None = None):
        family = family_of(checkpoint)
        config = AutoConfig.from_pretrained(checkpoint.folder)
        weights = Weights(checkpoint.weight_files(), quantization_of(checkpoint))
        kernels = select_kernels("auto", "auto", config.dtype, quantization, activations=activations)
        processor = media_processor(checkpoint)
        self.tower = load_tower(family, config, processor, weights, kernels) if processor else None
        self.decoder = load_decoder(family, config, Scope(weights, kernels))

    def step(self, shape: StepShape) -> Callable[[], object]:
        runner = ModelRunner(self.decoder, 4 * PAGES, PAGE)
        inputs = trial_inputs(runner, shape)
        return lambda: runner.execute(inputs)[0, 0].item()

    def tile(self) -> Callable[[], object]:
        tower = self.tower
        assert tower
        tiles = [tower.blank_tile(largest=False)]
        return lambda: tower.run(tiles, lambda: True)

    def prompts(self, builder: Any, photos: Sequence[Photo]) -> list[ChunkInput]:
        inputs: list[ChunkInput] = []

        def add(parts: tuple[Any, ...], sizes: list[Size], embed: Callable[[Size], torch.Tensor] | None) -> None:
            request = Request((Message("user", parts),))
            prompt = builder.build(request, builder.outline(request), sizes)
            blocks = range(len(inputs) * PAGES, (len(inputs) + 1) * PAGES)
            chunk = SequenceChunk(len(inputs), 0, prompt.token_ids, blocks, needs_logits=True)
            media = [MediaEmbeddings(item.token_indices, embed(item.size)) for item in prompt.media] if embed else []
            inputs.append(ChunkInput(chunk, prompt.layout, media))

        if self.tower:
            for photo in photos:
                embed = functools.cache(functools.partial(self._embed, photo))
                for question in QUESTIONS:
                    add((MediaPart(Modality.IMAGE, b"", Detail.LOW, ""), question), [photo.original], embed)
        else:
            for topic, question in itertools.product(TOPICS, TEXT_QUESTIONS):
                add((question.format(topic),), [], None)
        return inputs

    def _embed(self, photo: Photo, size: Size) -> torch.Tensor:
        assert self.tower
        tiles = self.tower.cut(photo, size, range(len(self.tower.embeddings_per_tile(size))))
        return torch.cat(self.tower.run(tiles, lambda: True))


def print_speed(name: str, works: Sequence[Callable[[], object]], turns: int) -> None:
    """The first is the rounded model's. Ratios are medians of the turns'."""

    def seconds(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    _, *times = ([seconds(work) for work in works] for _ in range(turns + 1))
    ratios = [statistics.median(turn[i] / turn[0] for turn in times) for i in range(1, len(works))]
    others = (f"{ratio:.2f}× {other}" for ratio, other in zip(ratios, ("float32", "--quantization int8"), strict=False))
    print(f"{name}: {statistics.median(turn[0] for turn in times) * 1e3:.1f} ms, {', '.join(others)}", flush=True)


def print_agreement(checkpoint: Checkpoint, exact: Variant, rounded: Variant, photos: Sequence[Photo]) -> None:
    task = load_model(LlmSettings(kv_cache_memory=256 * MIB), checkpoint)[0].task
    inputs, own_inputs = (variant.prompts(task.prompts, photos) for variant in (exact, rounded))
    num_prompts = len(inputs)
    runner, own_runner = (ModelRunner(variant.decoder, num_prompts * PAGES, PAGE) for variant in (exact, rounded))
    divergences = []
    agreements = []
    while inputs and len(agreements) < TOKENS:
        p = runner.execute(inputs).log_softmax(1)
        q = own_runner.execute(own_inputs).log_softmax(1)
        divergences.append((p.exp() * (p - q)).sum(1))
        agreements.append(p.argmax(1) == q.argmax(1))
        inputs = own_inputs = [
            ChunkInput(chunk._replace(start=chunk.end, token_ids=[token_id]), layout)
            for (chunk, layout, _), token_id in zip(inputs, p.argmax(1).tolist(), strict=True)
            if token_id not in task.eos_token_ids
        ]
    divergence, agreement = torch.cat(divergences), torch.cat(agreements).float()
    print(
        f"{num_prompts} prompts, {len(agreement)} tokens: top-1 agreement {agreement.mean():.1%}, "
        f"KL divergence mean {divergence.mean():.5f} nats, 99th percentile {divergence.quantile(0.99):.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "images", nargs="*", type=Path, default=sorted(Path(__file__).parents[1].glob("examples/*.jpg"))
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    flags = parser.add_mutually_exclusive_group()
    flags.add_argument("--activations", choices=["int8", "bfloat16"], default="int8")
    flags.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--only", choices=["speed", "agreement"])
    arguments = parser.parse_args()
    checkpoint = open_checkpoint(arguments.model)
    exact = Variant(checkpoint)
    rounded = Variant(checkpoint, arguments.quantization, None if arguments.quantization else arguments.activations)
    if arguments.only != "agreement":
        variants = [rounded, exact] if arguments.quantization else [rounded, exact, Variant(checkpoint, "int8")]
        if exact.tower:
            print_speed("encoder, one tile", [variant.tile() for variant in variants[:2]], TILE_TURNS)
        for name, (shape, turns) in STEPS.items():
            racing = variants if shape.num_new_tokens == 1 else variants[:2]
            print_speed(name, [variant.step(shape) for variant in racing], turns)
    if arguments.only != "speed":
        print_agreement(checkpoint, exact, rounded, [Photo(path) for path in arguments.images])


if __name__ == "__main__":
    main()
