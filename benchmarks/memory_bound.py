"""How near one stream's decode comes to the memory's speed, on random weights at real sizes.

    python benchmarks/memory_bound.py [MODEL ...] [--weights bfloat16|int8|int4] [--layers N] [--device cuda]

The bound is the bytes of weight that a token needs, over the best speed at which anything here reads memory. That
speed is measured between the decodes. The KV cache and recurrent state count as time, but not as bytes.
A model that does not fit keeps its widths and loses layers. It exits with 1 if a bfloat16 model is under 70%.
"""

import argparse
import gc
import statistics
import time
from pathlib import Path
from typing import Any

from triptych_cli.process import configure_process

configure_process("bench", "warning")  # As a service does, before torch is imported.

import torch  # noqa: E402
import transformers  # noqa: E402
from limits import MemoryProbe, seconds  # noqa: E402
from random_decoder import RandomDecoder  # noqa: E402
from shapes import DECODERS  # noqa: E402

from triptych_kernels import PAGE, select_kernels  # noqa: E402
from triptych_llm.worker.model_runner import ChunkInput, ModelRunner  # noqa: E402
from triptych_llm.worker.trials import StepShape, run_trial, trial_inputs  # noqa: E402

GOAL = 0.7
MEMORY_SHARE = 0.8  # Of what is free, for the weights.
CONTEXT_TOKENS = 128
PROMPT_TOKENS = 512
BATCH = 16
ROUNDS = 5
DECODES_PER_ROUND = 8


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])


def step_s(runner: ModelRunner, shape: StepShape) -> float:
    """A step with its sampling. The tokens are random, so that each takes other experts."""
    inputs: list[ChunkInput] = []
    for each in trial_inputs(runner, shape):
        token_ids = torch.randint(runner.decoder.vocab_size, (shape.num_new_tokens,)).tolist()
        inputs.append(each._replace(chunk=each.chunk._replace(token_ids=token_ids)))
    return run_trial(runner, inputs)


def beside_transformers(runner: ModelRunner, model: RandomDecoder) -> None:
    """Both take turns at a prompt and its next token. transformers holds its weights in the activations' type."""
    kernels = runner.decoder.kernels
    peer = model.in_transformers(kernels)
    prompt = torch.randint(runner.decoder.vocab_size, (1, PROMPT_TOKENS), device=kernels.device)

    def peer_s(ids: torch.Tensor, cache: Any) -> float:
        return seconds(lambda: peer(ids, past_key_values=cache, logits_to_keep=1).logits.argmax().item())

    rounds = []
    for _ in range(3):
        cache = transformers.DynamicCache(config=peer.config)
        ours = step_s(runner, StepShape(1, PROMPT_TOKENS)), step_s(runner, StepShape(1, 1, PROMPT_TOKENS))
        rounds.append((*ours, peer_s(prompt, cache), peer_s(prompt[:, :1], cache)))
    prefill_s, decode_s, their_prefill_s, their_decode_s = map(min, zip(*rounds, strict=True))
    print(
        f"  transformers: prefill {PROMPT_TOKENS / their_prefill_s:.0f} tokens/s, decode {their_decode_s * 1e3:.0f} ms"
    )
    print(f"  against it: prefill {their_prefill_s / prefill_s:.2f}×, decode {their_decode_s / decode_s:.2f}×")


def report(name: str, arguments: argparse.Namespace) -> float:
    """Prints a model's figures, and gives its share of the bound."""
    kernels = select_kernels(arguments.device, "auto", torch.bfloat16, "int8" if arguments.weights == "int8" else None)
    probe = MemoryProbe(kernels)
    whole = RandomDecoder(DECODERS[name], arguments.weights)
    layers = arguments.layers or whole.layers_within(MEMORY_SHARE * free_bytes(kernels.device))
    model = whole.with_layers(layers) if layers < whole.num_layers else whole
    depth = "whole" if model is whole else f"ONLY {layers} of its {whole.num_layers} layers"
    print(f"{name} in {arguments.weights}, {depth}: {model.held_bytes / 1e9:.1f} GB of weights", flush=True)

    started = time.perf_counter()
    runner = ModelRunner(model.load(kernels), 4 * BATCH * (CONTEXT_TOKENS // PAGE + 1), PAGE, cuda_graphs=True)
    print(f"  loaded in {time.perf_counter() - started:.0f} s")
    decode = StepShape(1, 1, CONTEXT_TOKENS)
    hidden = kernels.place(torch.randn(1, runner.decoder.hidden_size))
    step_s(runner, decode)
    decodes_s = []
    heads_s = []
    for _ in range(ROUNDS):
        probe.measure()
        decodes_s += [step_s(runner, decode) for _ in range(DECODES_PER_ROUND)]
        heads_s.append(seconds(lambda: runner.logits(hidden, [0])[0, 0].item()))
    decode_s = statistics.median(decodes_s)
    bound_s = model.token_bytes / probe.bytes_per_s
    print(f"  memory reads at {probe.bytes_per_s / 1e9:.1f} GB/s, and a token needs {model.token_bytes / 1e9:.2f} GB")
    print(f"  decode: {decode_s * 1e3:.1f} ms, {bound_s / decode_s:.0%} of the bound", end="")
    print(f" (the fastest step: {bound_s / min(decodes_s):.0%})")
    if model is not whole:  # The head weighs more here than in the whole model.
        layers_bound_s = (model.token_bytes - model.head_bytes) / probe.bytes_per_s
        print(f"  without the head: {layers_bound_s / (decode_s - min(heads_s)):.0%} of the bound")

    batch_s = min(step_s(runner, StepShape(BATCH, 1, CONTEXT_TOKENS)) for _ in range(3))
    print(f"  {BATCH} streams: {BATCH / batch_s:.0f} tokens/s")
    prefill_s = min(step_s(runner, StepShape(1, PROMPT_TOKENS)) for _ in range(2))
    gflops = 2 * PROMPT_TOKENS * model.layer_weights_per_token / prefill_s / 1e9
    print(f"  prefill of {PROMPT_TOKENS}: {PROMPT_TOKENS / prefill_s:.0f} tokens/s, {gflops:.0f} GFLOP/s", flush=True)
    if arguments.transformers:
        beside_transformers(runner, model)
    return bound_s / decode_s


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"by default all: {', '.join(DECODERS)}")
    parser.add_argument("--weights", choices=["bfloat16", "int8", "int4"], default="bfloat16")
    parser.add_argument("--layers", type=int, help="by default as many as fit")
    parser.add_argument("--transformers", action="store_true", help="also time transformers, which must fit too")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(DECODERS):
        parser.error(f"there is no model {min(unknown)}")
    torch.manual_seed(0)
    shares = []
    for name in arguments.models or DECODERS:
        shares.append(report(name, arguments))
        gc.collect()
        torch.cuda.empty_cache()
    raise SystemExit(arguments.weights == "bfloat16" and min(shares) < GOAL)


if __name__ == "__main__":
    main()
