"""How far --quantization int8 moves the next-token distribution on image prompts.

    python benchmarks/int8.py [--model MODEL] [IMAGE…]

The lossless model, which on a CPU computes in float32, answers greedily. The int8 one is fed the same answers.
"""

import argparse
from pathlib import Path

from triptych_cli.process import configure_process

configure_process("bench", "warning")  # As a service does, before torch is imported.

import torch  # noqa: E402
from PIL import Image  # noqa: E402
from transformers import AutoConfig  # noqa: E402

from triptych_common.media import Detail, Modality, Size  # noqa: E402
from triptych_common.models.families import family_of  # noqa: E402
from triptych_common.models.hub import open_checkpoint  # noqa: E402
from triptych_common.settings import DEFAULT_MODEL, MIB, LlmSettings  # noqa: E402
from triptych_encoder.towers import load_tower  # noqa: E402
from triptych_kernels import PAGE, select_kernels  # noqa: E402
from triptych_kernels.weights import Weights  # noqa: E402
from triptych_llm.layers.scope import Scope  # noqa: E402
from triptych_llm.loading import load_model  # noqa: E402
from triptych_llm.models import load_decoder  # noqa: E402
from triptych_llm.request import MediaPart, Message, Request  # noqa: E402
from triptych_llm.worker.model_runner import ChunkInput, MediaEmbeddings, ModelRunner  # noqa: E402
from triptych_llm.worker.protocol import SequenceChunk  # noqa: E402

QUESTIONS = [
    "Describe this image in detail.",
    "Write a short story about this picture.",
    "Explain what is in the foreground and in the background.",
    "Describe the colours and the light.",
    "Where might this have been taken? Give your reasons.",
]
TOKENS = 128
PAGES = 64


class Photo:
    def __init__(self, path: Path) -> None:
        self._picture = Image.open(path).convert("RGB")
        self.original = Size(*self._picture.size)

    def picture(self, frame: int = 0) -> Image.Image:
        return self._picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "images", nargs="*", type=Path, default=sorted(Path(__file__).parents[1].glob("examples/*.jpg"))
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    checkpoint = open_checkpoint(arguments.model)
    photos = [Photo(path) for path in arguments.images]
    family = family_of(checkpoint)
    config = AutoConfig.from_pretrained(checkpoint.folder)
    weights = Weights(checkpoint.weight_files())
    model, _ = load_model(LlmSettings(kv_cache_memory=256 * MIB), checkpoint)
    builder = model.task.prompts
    part = MediaPart(Modality.IMAGE, b"", Detail.LOW, "")
    requests = [Request((Message("user", (part, question)),)) for question in QUESTIONS]
    prompts = [[builder.build(r, builder.outline(r), [photo.original]) for r in requests] for photo in photos]

    def started(quantization: str | None) -> tuple[ModelRunner, list[ChunkInput]]:
        kernels = select_kernels("auto", "auto", config.dtype, quantization)
        tower = load_tower(family, config, model.processor, weights, kernels)
        inputs = []
        for photo, own in zip(photos, prompts, strict=True):
            size = own[0].media[0].size
            tiles = tower.cut(photo, size, range(len(tower.embeddings_per_tile(size))))
            embeddings = torch.cat(tower.run(tiles, lambda: True))
            for prompt in own:
                blocks = range(len(inputs) * PAGES, (len(inputs) + 1) * PAGES)
                chunk = SequenceChunk(len(inputs), 0, prompt.token_ids, blocks, needs_logits=True)
                inputs.append(
                    ChunkInput(chunk, prompt.layout, [MediaEmbeddings(prompt.media[0].token_indices, embeddings)])
                )
        return ModelRunner(load_decoder(family, config, Scope(weights, kernels)), len(inputs) * PAGES, PAGE), inputs

    exact, inputs = started(None)
    rounded, own_inputs = started("int8")
    divergences = []
    agreements = []
    while inputs and len(agreements) < TOKENS:
        p = exact.execute(inputs).log_softmax(1)
        q = rounded.execute(own_inputs).log_softmax(1)
        divergences.append((p.exp() * (p - q)).sum(1))
        agreements.append(p.argmax(1) == q.argmax(1))
        inputs = own_inputs = [
            ChunkInput(chunk._replace(start=chunk.end, token_ids=[token_id]), layout)
            for (chunk, layout, _), token_id in zip(inputs, p.argmax(1).tolist(), strict=True)
            if token_id not in model.task.eos_token_ids
        ]
    divergence, agreement = torch.cat(divergences), torch.cat(agreements).float()
    print(
        f"{len(photos) * len(QUESTIONS)} prompts, {len(agreement)} tokens: top-1 agreement {agreement.mean():.1%}, "
        f"KL divergence mean {divergence.mean():.5f} nats, 99th percentile {divergence.quantile(0.99):.4f}"
    )


if __name__ == "__main__":
    main()
