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
from triptych_common.models.hub import open_checkpoint  # noqa: E402
from triptych_common.settings import DEFAULT_MODEL, MIB, LlmSettings  # noqa: E402
from triptych_encoder.towers import TOWERS  # noqa: E402
from triptych_kernels import PAGE, select_kernels  # noqa: E402
from triptych_kernels.weights import Weights  # noqa: E402
from triptych_llm.loading import load_model  # noqa: E402
from triptych_llm.models import load_decoder  # noqa: E402
from triptych_llm.request import MediaPart, Message, Request  # noqa: E402
from triptych_llm.worker.model_runner import ModelRunner, Piece, Rows  # noqa: E402

QUESTIONS = [
    "Describe this image in detail.",
    "Write a short story about this picture.",
    "Explain what is in the foreground and in the background.",
    "Describe the colours and the light.",
    "Where might this have been taken? Give your reasons.",
]
TOKENS, PAGES = 128, 64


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
    checkpoint, photos = open_checkpoint(arguments.model), [Photo(path) for path in arguments.images]
    config, weights = AutoConfig.from_pretrained(checkpoint.folder), Weights(checkpoint.weight_files())
    model = load_model(LlmSettings(kv_cache_memory=256 * MIB), checkpoint)
    builder, part = model.task.prompts, MediaPart(Modality.IMAGE, b"", Detail.LOW, "")
    requests = [Request((Message("user", (part, question)),)) for question in QUESTIONS]
    prompts = [[builder.build(r, builder.outline(r), [photo.original]) for r in requests] for photo in photos]

    def started(quantization: str | None) -> tuple[ModelRunner, list[Piece]]:
        kernels = select_kernels("auto", "auto", config.dtype, quantization)
        tower, pieces = TOWERS[checkpoint.architecture](config, model.processor, weights, kernels), []
        for photo, own in zip(photos, prompts, strict=True):
            size = own[0].media[0].size
            rows = torch.cat(
                tower.run(tower.cut(photo, size, range(len(tower.embeddings_per_tile(size)))), lambda: True)
            )
            for prompt in own:
                blocks = range(len(pieces) * PAGES, (len(pieces) + 1) * PAGES)
                pieces.append(
                    Piece(0, prompt.tokens, blocks, [Rows(prompt.media[0].places, rows)], True, prompt.layout)
                )
        runner = ModelRunner(load_decoder(config, weights, kernels), len(pieces) * PAGES, PAGE)
        return runner, pieces

    (exact, pieces), (rounded, own_pieces) = started(None), started("int8")
    divergences, agreements = [], []
    while pieces and len(agreements) < TOKENS:
        p, q = exact.run(pieces).log_softmax(1), rounded.run(own_pieces).log_softmax(1)
        divergences.append((p.exp() * (p - q)).sum(1))
        agreements.append(p.argmax(1) == q.argmax(1))
        pieces = own_pieces = [
            piece._replace(start=piece.start + len(piece.tokens), tokens=[token], rows=())
            for piece, token in zip(pieces, p.argmax(1).tolist(), strict=True)
            if token not in model.task.eos
        ]
    divergence, agreement = torch.cat(divergences), torch.cat(agreements).float()
    print(
        f"{len(photos) * len(QUESTIONS)} prompts, {len(agreement)} tokens: top-1 agreement {agreement.mean():.1%}, "
        f"KL divergence mean {divergence.mean():.5f} nats, 99th percentile {divergence.quantile(0.99):.4f}"
    )


if __name__ == "__main__":
    main()
