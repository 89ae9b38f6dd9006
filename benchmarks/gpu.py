"""Checks and times the Triton kernels and the engine at Qwen2-VL-7B's shapes, on random weights.

    python benchmarks/gpu.py [--int8]                      # needs about 40 GB on one card
    TRITON_INTERPRET=1 python benchmarks/gpu.py --tiny     # tries the script without a GPU; its times mean nothing

The limit is bytes read over the speed of a plain reduction on the same card.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AutoModelForCausalLM, Qwen2Config
from triton.testing import do_bench

from triptych_common.models.families import FAMILIES
from triptych_kernels import PAGE, Heads, Kernels, PagedBatch
from triptych_kernels.cuda.backend import TritonKernels
from triptych_kernels.weights import Index, Weights
from triptych_llm.layers.scope import Scope
from triptych_llm.models import load_decoder
from triptych_llm.worker.model_runner import ChunkInput, ModelRunner
from triptych_llm.worker.protocol import SequenceChunk

REAL = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
REAL |= {"num_attention_heads": 28, "num_key_value_heads": 4}
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 128}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
ATTENTION = [(1, 1, 4096), (1, 1, 32768), (16, 1, 4096), (128, 1, 2048), (1, 4096, 4096)]  # Sequences, new, context.
STEPS = [(1, 1, 1024), (32, 1, 1024), (1, 2048, 2048)]
TINY_SHAPES = [(3, 1, 32), (1, 16, 16)]
GPU = torch.cuda.is_available()


class InMemory(Weights):
    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._files = self._tensors = tensors
        self.names = tensors.keys()
        self.read = set()

    def shape(self, name: str) -> list[int]:
        return list(self._tensors[name].shape)

    def part(self, name: str, index: Index) -> torch.Tensor:
        self.read.add(name)
        return self._tensors[name][index]


def step_ms(work: Callable[[], torch.Tensor]) -> float:
    """By the host's clock, so that launches count."""
    times = []
    for _ in range(20 if GPU else 2):
        started = time.perf_counter()
        work().flatten()[0].item()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:]) * 1e3


def kernel_ms(work: Callable[[], torch.Tensor]) -> float:
    return do_bench(work, return_mode="median") if GPU else step_ms(work)


def error(actual: torch.Tensor, expected: torch.Tensor, most: float) -> str:
    relative = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not relative < most:
        raise SystemExit(f"wrong result: a relative error of {relative:.3f}")
    return f"error {relative:.4f}"


def attention(kernels: Kernels, heads: Heads, bytes_per_ms: float, sequences: int, new: int, context: int) -> None:
    cache, tables = kernels.new_cache(sequences * context // PAGE, heads), torch.randperm(sequences * context // PAGE)
    tables = tables.view(sequences, -1)
    keys, values = (part.normal_()[tables].transpose(1, 2).flatten(2, 3) for part in (cache.keys, cache.values))
    queries = kernels.place(torch.randn(sequences * new, heads.query * heads.dim))
    plan = kernels.plan(PagedBatch.build([(context - new, new, row) for row in tables.tolist()], PAGE), heads)
    by_head = queries.view(sequences, new, heads.query, heads.dim).transpose(1, 2)
    ours = partial(plan.attend, queries, cache)
    theirs = partial(sdpa, by_head, keys, values, is_causal=new > 1, enable_gqa=True)
    checked, ms = error(ours(), theirs().transpose(1, 2).reshape(queries.shape), 0.02), kernel_ms(ours)
    limit = f", {2 * keys.nbytes / bytes_per_ms / ms:.0%} of the limit" if new == 1 else ""
    print(
        f"attention {sequences} × {new} of {context}: {ms:.3f} ms, {kernel_ms(theirs) / ms:.2f}× SDPA{limit}, {checked}"
    )


def steps(kernels: Kernels, model: torch.nn.Module, bytes_per_ms: float, shapes: list[tuple[int, int, int]]) -> None:
    decoder = load_decoder(FAMILIES["Qwen2ForCausalLM"], model.config, Scope(InMemory(model.state_dict()), kernels))
    weight_bytes = sum(weight.nbytes for name, weight in model.named_parameters() if "embed" not in name)
    for sequences, new, context in shapes:
        tokens, pages, cached = torch.randint(100, (context,)).tolist(), context // PAGE, context - new
        tables = [range(i * pages, (i + 1) * pages) for i in range(sequences)]
        ids, past = torch.tensor([tokens] * sequences, device=kernels.device), None
        if cached:
            past = model(ids[:, :cached], logits_to_keep=1).past_key_values

        def theirs(ids: torch.Tensor = ids[:, cached:], past: object = past, new: int = new) -> torch.Tensor:
            logits = model(ids, past_key_values=past, logits_to_keep=1).logits[:, 0]
            if past is not None:
                past.crop(-new)
            return logits

        expected, their_ms = theirs(), step_ms(theirs)
        limit_ms = (weight_bytes + sequences * context * decoder.cache_spec.token_bytes(2)) / bytes_per_ms
        for graphs in (False, True) if GPU and new == 1 else (False,):
            runner = ModelRunner(decoder, sequences * pages, PAGE, graphs)
            for blocks in tables if cached else ():
                runner.execute([ChunkInput(SequenceChunk(0, 0, tokens[:cached], blocks, False))])
            ours = partial(
                runner.execute,
                [ChunkInput(SequenceChunk(0, cached, tokens[cached:], blocks, True)) for blocks in tables],
            )
            ms, limit = step_ms(ours), f", the 16-bit limit is {limit_ms:.2f} ms" if new == 1 else ""
            print(
                f"step {sequences} × {new} of {context}, {'graph' if graphs else 'eager'}: {ms:.2f} ms, "
                f"{their_ms / ms:.2f}× transformers{limit}, {error(ours(), expected, 0.2)}"
            )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--int8", action="store_true")
    arguments = parser.parse_args()
    if not GPU and not arguments.tiny:
        parser.error("torch sees no GPU")
    torch.manual_seed(0)
    device, dtype = (torch.device("cuda"), torch.bfloat16) if GPU else (torch.device("cpu"), torch.float16)
    kernels, config = TritonKernels(device, dtype, arguments.int8), Qwen2Config(**TINY if arguments.tiny else REAL)
    probe = torch.ones(1 << (20 if arguments.tiny else 28), device=device)
    bytes_per_ms = probe.nbytes / kernel_ms(probe.sum)
    print(f"{torch.cuda.get_device_name() if GPU else 'interpreter'}: memory read {bytes_per_ms / 1e6:.0f} GB/s")
    count = config.num_attention_heads
    for shape in TINY_SHAPES if arguments.tiny else ATTENTION:
        attention(kernels, Heads(count, config.num_key_value_heads, config.hidden_size // count), bytes_per_ms, *shape)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    steps(kernels, model, bytes_per_ms, TINY_SHAPES if arguments.tiny else STEPS)


if __name__ == "__main__":
    main()
