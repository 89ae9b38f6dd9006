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

import numpy as np
import torch
from torch.nn.functional import linear
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AutoModelForCausalLM, Qwen2Config
from triton.testing import do_bench

from triptych_common.models.families import FAMILIES
from triptych_kernels import PAGE, DeltaHeads, DeltaWeights, Heads, Kernels, PagedBatch, RecurrentState, StateBatch
from triptych_kernels.cuda.backend import TritonKernels
from triptych_kernels.experts import ExpertWeights
from triptych_kernels.packed_weight import BITS
from triptych_kernels.quantized_weight import Encoding, QuantizedWeight
from triptych_kernels.reference import ReferenceKernels
from triptych_kernels.reference.recurrent import ReferenceRecurrence
from triptych_kernels.selection import holds_fp8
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
DRAFT = (1, 8, 1024)
DELTA_HEADS = DeltaHeads(16, 32, 128, 128, 4)  # Qwen3.5-9B's.
TINY_DELTA_HEADS = DeltaHeads(1, 2, 16, 16, 4)
EXPERTS = (128, 8, 2048, 768)  # Qwen3-30B-A3B's: how many, how many a token takes, their width and their inner width.
TINY_EXPERTS = (4, 2, 64, 32)
TINY_SHAPES = [(3, 1, 32), (1, 16, 16)]
QUANTIZED: list[tuple[Encoding, int, bool]] = [  # The encoding, the size of a group, and whether it is act-order.
    ("uint4", 128, False),
    ("uint4", 128, True),
    ("e2m1", 16, False),
    ("uint8", 32, False),
    ("e4m3", 128, False),
]
MATMUL_TOKENS = [1, 16, 128, 512, 2048]
GPU = torch.cuda.is_available()


class InMemory(Weights):
    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__(files=[])
        self._tensors = tensors
        self.names = tensors.keys()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def dtype(self, name: str) -> str:
        return {torch.bfloat16: "BF16", torch.float16: "F16"}[self._tensors[name].dtype]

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
    cache = kernels.new_cache(sequences * context // PAGE, heads)
    tables = torch.randperm(len(cache.keys)).view(sequences, -1)
    parts = [part.copy_(torch.randn(part.shape, device=part.device)) for part in (cache.keys, cache.values)]
    keys, values = (part.to(kernels.dtype)[tables].transpose(1, 2).flatten(2, 3) for part in parts)
    queries = kernels.place(torch.randn(sequences * new, heads.query * heads.dim))
    plan = kernels.plan(PagedBatch.build([(context - new, new, row) for row in tables.tolist()], PAGE), heads)
    by_head = queries.view(sequences, new, heads.query, heads.dim).transpose(1, 2)
    ours = partial(plan.attend, queries, cache)
    theirs = partial(sdpa, by_head, keys, values, is_causal=new > 1, enable_gqa=True)
    checked, ms = error(ours(), theirs().transpose(1, 2).reshape(queries.shape), 0.02), kernel_ms(ours)
    limit = f", {2 * cache.keys.nbytes / bytes_per_ms / ms:.0%} of the limit" if new == 1 else ""
    print(
        f"attention {sequences} × {new} of {context} in {kernels.kv_dtype}: {ms:.3f} ms, "
        f"{kernel_ms(theirs) / ms:.2f}× SDPA{limit}, {checked}"
    )


def delta_net(kernels: Kernels, heads: DeltaHeads, bytes_per_ms: float, sequences: int, new: int) -> None:
    """The timed steps update their states in place, and the checked one starts from states that are not zero."""
    shapes = (heads.conv_size, heads.conv_width), (heads.value,), (heads.value,), (heads.value_dim,)
    weights = DeltaWeights(*(torch.rand(shape, device=kernels.device) for shape in shapes), eps=1e-6)
    projected = kernels.place(torch.randn(sequences * new, heads.input_width))
    slots = np.arange(sequences, dtype=np.int32)
    batch = StateBatch(np.arange(sequences + 1, dtype=np.int32) * new, slots, slots)
    state = kernels.new_state(sequences, heads)
    copy = RecurrentState(state.conv.normal_().clone(), state.matrices.normal_().clone())
    ours = partial(kernels.plan_recurrent(batch, heads), projected, weights, state)
    theirs = partial(ReferenceRecurrence(batch, heads, kernels.device), projected, weights, copy)
    checked = error(ours(), theirs(), 0.02)
    error(state.matrices, copy.matrices, 0.02)
    ms = kernel_ms(ours)
    limit = f", {2 * sequences * heads.state_bytes / bytes_per_ms / ms:.0%} of the limit" if new == 1 else ""
    print(f"Gated DeltaNet {sequences} × {new}: {ms:.3f} ms, {kernel_ms(theirs) / ms:.2f}× PyTorch{limit}, {checked}")


def random_weight(outputs: int, inputs: int, encoding: Encoding, group_size: int, act_order: bool) -> QuantizedWeight:
    levels = 2 ** BITS[encoding]
    codes = torch.randint(levels, (outputs, inputs), dtype=torch.uint8)
    if encoding == "e4m3":
        codes &= 0xFE  # So that none is NaN.
    groups = (torch.randperm(inputs) if act_order else torch.arange(inputs)) // group_size
    scales = (torch.rand(outputs, -(-inputs // group_size)) + 0.5) / (levels * inputs**0.5)
    zeros = torch.randint(levels, scales.shape, dtype=torch.int16) if encoding.startswith("uint") else None
    return QuantizedWeight(encoding, codes, scales.bfloat16(), groups, zeros)


def matmuls(kernels: Kernels, name: str, weight: QuantizedWeight, bytes_per_ms: float, counts: list[int]) -> None:
    layer = kernels.linear(weight)
    dense = kernels.place(weight.dequantized())
    limit_ms = (dense.numel() * BITS[weight.encoding] / 8 + weight.scales.nbytes) / bytes_per_ms
    for tokens in counts:
        x = kernels.place(torch.randn(tokens, dense.shape[1]))
        ours = partial(layer, x)
        theirs = partial(linear, x, dense)
        ms = kernel_ms(ours)
        limit = f", {limit_ms / ms:.0%} of the limit" if tokens == 1 else ""
        print(
            f"{name}, {tokens} × {dense.shape[1]} to {len(dense)}: {ms:.3f} ms, "
            f"{kernel_ms(theirs) / ms:.2f}× 16-bit{limit}, {error(ours(), theirs(), 0.02)}"
        )


def experts(kernels: Kernels, shape: tuple[int, ...], quantized: bool, bytes_per_ms: float, counts: list[int]) -> None:
    count, top_k, width, inner = shape

    def matrix(outputs: int, inputs: int) -> torch.Tensor | QuantizedWeight:
        if quantized:
            return random_weight(outputs, inputs, "uint4", 128, act_order=False)
        return (torch.randn(outputs, inputs) / inputs**0.5).to(kernels.dtype)

    weights = [ExpertWeights(matrix(2 * inner, width), matrix(width, inner)) for _ in range(count)]
    twin = ReferenceKernels(kernels.device, kernels.dtype)
    bank, twin_bank = (each.expert_bank(weights, count, "swiglu") for each in (kernels, twin))
    expert_bytes = 3 * inner * width * (0.5 if quantized else 2)
    for tokens in counts:
        x = kernels.place(torch.randn(tokens, width))
        logits = kernels.place(torch.rand(tokens, count).argsort() / 8)  # With no ties.
        routing = kernels.route(logits, top_k, normalize=True)
        ours = partial(bank, x, routing)
        theirs = partial(twin_bank, x, twin.route(logits, top_k, normalize=True))
        ms = kernel_ms(ours)
        limit_ms = len(routing.expert_ids.unique()) * expert_bytes / bytes_per_ms
        print(
            f"{'uint4' if quantized else '16-bit'} experts, {tokens} tokens: {ms:.3f} ms, "
            f"{step_ms(theirs) / ms:.2f}× a loop, {limit_ms / ms:.0%} of the limit, {error(ours(), theirs(), 0.03)}"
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
        for graphs in (False, True) if GPU and cached else (False,):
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
    heads = Heads(count, config.num_key_value_heads, config.hidden_size // count)
    has_fp8 = not GPU or holds_fp8(torch.cuda.get_device_capability())
    for kv_dtype in (dtype, torch.float8_e4m3fn) if has_fp8 else (dtype,):
        for shape in TINY_SHAPES if arguments.tiny else ATTENTION:
            attention(TritonKernels(device, dtype, kv_dtype=kv_dtype), heads, bytes_per_ms, *shape)
    for sequences, new, _ in TINY_SHAPES if arguments.tiny else STEPS:
        delta_net(kernels, TINY_DELTA_HEADS if arguments.tiny else DELTA_HEADS, bytes_per_ms, sequences, new)
    hidden, wide = config.hidden_size, config.intermediate_size
    for encoding, group_size, act_order in QUANTIZED:
        name = f"{encoding} in {'shuffled ' if act_order else ''}groups of {group_size}"
        for outputs, inputs in ((2 * wide, hidden), (hidden, wide)):
            weight = random_weight(outputs, inputs, encoding, group_size, act_order)
            matmuls(kernels, name, weight, bytes_per_ms, [1, 20] if arguments.tiny else MATMUL_TOKENS)
    for quantized in (False, True):
        shape, counts = (TINY_EXPERTS, [1, 20]) if arguments.tiny else (EXPERTS, MATMUL_TOKENS)
        experts(kernels, shape, quantized, bytes_per_ms, counts)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    steps(kernels, model, bytes_per_ms, TINY_SHAPES if arguments.tiny else [*STEPS, DRAFT])


if __name__ == "__main__":
    main()
