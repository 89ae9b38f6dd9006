"""Times the engine's steps and the tower in one process, with no gRPC or HTTP.

    python benchmarks/steps.py [MODEL] [--device cuda] [--quantization int8]

It shows how much of a served figure is the kernels', and how near they come to the memory's speed.
"""

import argparse
import statistics
import time
from collections.abc import Callable

from triptych_cli.process import configure_process

configure_process("bench", "warning")  # As a service does, before torch is imported.

import torch  # noqa: E402
from transformers import AutoConfig  # noqa: E402

from triptych_common.models.families import media_processor  # noqa: E402
from triptych_common.models.hub import open_checkpoint  # noqa: E402
from triptych_common.settings import DEFAULT_MODEL, EncoderSettings  # noqa: E402
from triptych_encoder.server import load_tower  # noqa: E402
from triptych_kernels import PAGE, select_kernels  # noqa: E402
from triptych_kernels.weights import Weights  # noqa: E402
from triptych_llm.models import Decoder, load_decoder  # noqa: E402
from triptych_llm.worker.model_runner import ModelRunner, Piece  # noqa: E402

# Sequences, new tokens of each, cached tokens.
STEPS = [(1, 1, 128), (1, 1, 400), (1, 1, 4000), (6, 1, 128), (16, 1, 128), (60, 1, 128), (1, 256, 0), (1, 256, 2560)]


def median_ms(work: Callable[[], object]) -> float:
    """`work` must wait for the device."""
    work()
    times: list[float] = []
    while len(times) < 5 or sum(times) < 2:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e3


def time_step(decoder: Decoder, sequences: int, new: int, cached: int) -> float:
    pages = -(-(cached + new) // PAGE)
    runner = ModelRunner(decoder, sequences * pages, PAGE, graphed=True)
    tables = [range(i * pages, (i + 1) * pages) for i in range(sequences)]
    runner.clear(range(sequences * pages))
    pieces = [Piece(cached, [1] * new, blocks, (), True) for blocks in tables]
    return median_ms(lambda: runner.execute(pieces)[0, 0].item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--quantization", choices=["int8"])
    arguments = parser.parse_args()
    checkpoint = open_checkpoint(arguments.model)
    processor, config = media_processor(checkpoint), AutoConfig.from_pretrained(checkpoint.folder)
    kernels = select_kernels(arguments.device, "auto", config.dtype, arguments.quantization)

    probe = torch.ones(1 << 27, device=kernels.device)
    print(f"memory read: {probe.nbytes / median_ms(lambda: probe.sum().item()) / 1e6:.1f} GB/s")
    decoder = load_decoder(config, Weights(checkpoint.weight_files()), kernels)
    for sequences, new, cached in STEPS:
        if new + cached > decoder.shape.max_positions:
            continue
        ms = time_step(decoder, sequences, new, cached)
        rate = sequences * new / ms * 1e3
        print(f"{sequences:2} × {new:3} tokens after {cached:4}: {ms:7.1f} ms, {rate:5.0f} tokens/s", flush=True)
    if processor:
        tower, _ = load_tower(EncoderSettings(**vars(arguments)), checkpoint, processor)
        tiles = [tower.blank_tile(largest=False)]
        print(f"tower, one tile: {median_ms(lambda: tower.run(tiles, lambda: True)):.0f} ms")


if __name__ == "__main__":
    main()
