"""Times the engine's steps and the encoder in one process, with no gRPC or HTTP.

    python benchmarks/steps.py [MODEL] [--device cuda] [--quantization int8] [--unfused]

It shows how much of a served figure is the kernels'. For a SmolVLM on a CPU, it also gives each step's share of the
limit: its arithmetic or its bytes, over the best that the machine reached between the steps.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

from triptych_cli.process import configure_process

configure_process("bench", "warning")  # As a service does, before torch is imported.

from least_time import LeastTime  # noqa: E402
from limits import MemoryProbe, peak_flop_per_s  # noqa: E402
from transformers import AutoConfig  # noqa: E402

from triptych_common.models.families import family_of, media_processor  # noqa: E402
from triptych_common.models.hub import open_checkpoint  # noqa: E402
from triptych_common.models.quantization import quantization_of  # noqa: E402
from triptych_common.settings import DEFAULT_MODEL, EncoderSettings  # noqa: E402
from triptych_encoder.server import prepare_tower  # noqa: E402
from triptych_kernels import PAGE, LayerSequence, select_kernels  # noqa: E402
from triptych_kernels.weights import Weights  # noqa: E402
from triptych_llm.layers.scope import Scope  # noqa: E402
from triptych_llm.models import Decoder, load_decoder  # noqa: E402
from triptych_llm.worker.model_runner import ModelRunner  # noqa: E402
from triptych_llm.worker.trials import StepShape, trial_inputs  # noqa: E402

# Sequences, new tokens of each, cached tokens.
DECODES = [(1, 1, 128), (1, 1, 400), (1, 1, 4000), (6, 1, 128), (16, 1, 128), (60, 1, 128)]
PREFILLS = [(1, 95, 0), (1, 256, 0), (1, 256, 768), (1, 256, 2560)]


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
    cross_blocks = 1  # For a model that cross-attends.
    runner = ModelRunner(decoder, sequences * (-(-(cached + new) // PAGE) + cross_blocks), PAGE, cuda_graphs=True)
    inputs = trial_inputs(runner, StepShape(sequences, new, cached))
    return median_ms(lambda: runner.execute(inputs)[0, 0].item())


def measure_peaks(least: LeastTime, probe: MemoryProbe) -> None:
    """Keeps the best so far."""
    probe.measure()
    least.bytes_per_s = probe.bytes_per_s
    least.flop_per_s = max(least.flop_per_s, peak_flop_per_s())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--unfused", action="store_true", help="run every layer as it is written in Python")
    arguments = parser.parse_args()
    checkpoint = open_checkpoint(arguments.model)
    processor = media_processor(checkpoint)
    config = AutoConfig.from_pretrained(checkpoint.folder)
    kernels = select_kernels(arguments.device, "auto", config.dtype, arguments.quantization)

    probe = MemoryProbe(kernels)
    least = LeastTime(config)
    has_limits = kernels.name == "cpu" and not arguments.quantization and config.model_type in ("idefics3", "smolvlm")

    def report(text: str, ms: float, least_s: Callable[[], float]) -> None:
        if has_limits:
            measure_peaks(least, probe)
            text += f", {least_s() * 1e3 / ms:4.0%} of the limit"
        print(text, flush=True)

    measure_peaks(least, probe)  # It compiles.
    weights = Weights(checkpoint.weight_files(), quantization_of(checkpoint))
    decoder = load_decoder(family_of(checkpoint), config, Scope(weights, kernels))
    if arguments.unfused:
        decoder.run_layers = LayerSequence(decoder.layers)
    for sequences, new, cached in DECODES + PREFILLS:
        if new + cached > decoder.cache_spec.max_positions:
            continue
        ms = time_step(decoder, sequences, new, cached)
        rate = sequences * new / ms * 1e3
        text = f"{sequences:2} × {new:3} tokens after {cached:4}: {ms:7.1f} ms, {rate:5.0f} tokens/s"
        report(text, ms, functools.partial(least.step_s, sequences, new, cached))
    if processor:
        settings = EncoderSettings(device=arguments.device, quantization=arguments.quantization)
        tower, _ = prepare_tower(settings, checkpoint, processor)
        tiles = [tower.blank_tile(largest=False)]
        ms = median_ms(lambda: tower.run(tiles, lambda: True))
        report(f"encoder, one tile: {ms:.0f} ms", ms, least.tiles_s)
    measure_peaks(least, probe)
    print(f"memory reads at {least.bytes_per_s / 1e9:.1f} GB/s; the CPU's peak is {least.flop_per_s / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
