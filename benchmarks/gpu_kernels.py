"""The kernels' part of gpu.py. Each is checked against its plain twin, and timed beside what torch offers."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from gpu_timing import GPU, Bench, error, step_ms
from torch.nn import functional

from triptych_kernels import PAGE, DeltaHeads, DeltaWeights, Heads, PagedBatch, RecurrentState, StateBatch
from triptych_kernels.cuda.backend import TritonKernels
from triptych_kernels.experts import ExpertWeights
from triptych_kernels.packed_weight import BITS
from triptych_kernels.quantized_weight import Encoding, QuantizedWeight
from triptych_kernels.reference import ReferenceKernels
from triptych_kernels.selection import holds_fp8

HEADS = Heads(28, 4, 128)
# Each sequence's new tokens, and the sequences' contexts.
ATTENTION = [
    (1, [1024]),
    (1, [32768]),
    (1, [4096] * 16),
    (1, [2048] * 128),
    (1, [1024] * 127 + [32768]),
    (4096, [4096]),
]
DELTA_HEADS = DeltaHeads(16, 32, 128, 128, 4)  # Qwen3.5-9B's.
DELTA_STEPS = [(1, 1), (32, 1), (128, 1), (1, 2048)]  # Sequences, and the tokens of each.
MATRICES = [(37888, 3584), (3584, 18944)]  # The MLP's.
EXPERTS = (128, 8, 2048, 768)  # Qwen3-30B-A3B's: how many, how many a token takes, their width and their inner width.
QUANTIZED: list[tuple[Encoding, int, bool]] = [  # The encoding, the size of a group, and whether it is act-order.
    ("uint4", 128, False),
    ("uint4", 128, True),
    ("e2m1", 16, False),
    ("uint8", 32, False),
    ("e4m3", 128, False),
]
MATMUL_TOKENS = [1, 16, 128, 2048]
TINY_TOKENS = [1, 20]


def attention(bench: Bench) -> None:
    has_fp8 = not GPU or holds_fp8(torch.cuda.get_device_capability())
    heads, shapes = (Heads(4, 2, 16), [(1, [32, 16]), (16, [16])]) if bench.tiny else (HEADS, ATTENTION)
    for kv_dtype in (bench.dtype, torch.float8_e4m3fn) if has_fp8 else (bench.dtype,):
        for new, contexts in shapes:
            one_attention(bench, heads, kv_dtype, new, contexts)


def one_attention(bench: Bench, heads: Heads, kv_dtype: torch.dtype, new: int, contexts: Sequence[int]) -> None:
    """Pages are shuffled. torch's fastest attention gets contiguous 16-bit keys, where the contexts are alike."""
    kernels = TritonKernels(bench.device, bench.dtype, kv_dtype=kv_dtype)
    cache = kernels.new_cache(sum(contexts) // PAGE, heads)
    for half in (cache.keys, cache.values):
        half.copy_(torch.randn(half.shape, device=bench.device))
    tables = torch.randperm(len(cache.keys)).split([context // PAGE for context in contexts])
    spans = [(context - new, new, table.tolist()) for context, table in zip(contexts, tables, strict=True)]
    batch = PagedBatch.build(spans, PAGE)
    queries = kernels.place(torch.randn(len(contexts) * new, heads.query_width))
    ours = partial(kernels.plan(batch, heads).attend, queries, cache)
    twin = ReferenceKernels(bench.device, bench.dtype, kv_dtype=kv_dtype).plan(batch, heads)
    ms = bench.kernel_ms(ours)
    notes = [f"{ms:.4f} ms", error(ours(), twin.attend(queries, cache), 0.02)]
    if new == 1:
        notes.append(bench.share(2 * cache.keys.nbytes, ms))
    if len(set(contexts)) == 1:
        by_head = queries.view(len(contexts), new, heads.query, heads.dim).transpose(1, 2)
        keys, values = by_head.new_empty(2, len(contexts), heads.kv, contexts[0], heads.dim).normal_()
        sdpa = partial(functional.scaled_dot_product_attention, is_causal=new > 1, enable_gqa=True)
        notes.append(f"{bench.kernel_ms(partial(sdpa, by_head, keys, values)) / ms:.2f}× SDPA")
    shape = " and ".join(f"{len([*alike])} × {new} of {context}" for context, alike in itertools.groupby(contexts))
    print(f"attention {shape} in {kv_dtype}: {', '.join(notes)}")


def delta_net(bench: Bench) -> None:
    """The timed steps update their states in place, and the checked one starts from states that are not zero."""
    heads, steps = (DeltaHeads(1, 2, 16, 16, 4), [(3, 1), (1, 16)]) if bench.tiny else (DELTA_HEADS, DELTA_STEPS)
    kernels = TritonKernels(bench.device, bench.dtype)
    twin = ReferenceKernels(bench.device, bench.dtype)
    shapes = (heads.conv_size, heads.conv_width), (heads.value,), (heads.value,), (heads.value_dim,)
    weights = DeltaWeights(*(torch.rand(shape, device=bench.device) for shape in shapes), eps=1e-6)
    for sequences, new in steps:
        projected = kernels.place(torch.randn(sequences * new, heads.input_width))
        slots = np.arange(sequences, dtype=np.int32)
        batch = StateBatch(np.arange(sequences + 1, dtype=np.int32) * new, slots, slots)
        state = kernels.new_state(sequences, heads)
        copy = RecurrentState(state.conv.normal_().clone(), state.matrices.normal_().clone())
        ours = partial(kernels.plan_recurrent(batch, heads), projected, weights, state)
        theirs = partial(twin.plan_recurrent(batch, heads), projected, weights, copy)
        checked = error(ours(), theirs(), 0.02)
        error(state.matrices, copy.matrices, 0.02)
        ms = bench.kernel_ms(ours)
        limit = f", {bench.share(2 * sequences * heads.state_bytes, ms)}" if new == 1 else ""
        print(f"Gated DeltaNet {sequences} × {new}: {ms:.4f} ms, {checked}{limit}, {step_ms(theirs) / ms:.2f}× PyTorch")


def random_weight(
    bench: Bench, outputs: int, inputs: int, encoding: Encoding, group_size: int, act_order: bool = False
) -> QuantizedWeight:
    levels = 2 ** BITS[encoding]
    groups = (torch.randperm(inputs) if act_order else torch.arange(inputs)) // group_size
    with bench.device:
        codes = torch.randint(levels, (outputs, inputs), dtype=torch.uint8)
        scales = (torch.rand(outputs, -(-inputs // group_size)) + 0.5) / (levels * inputs**0.5)
        zeros = torch.randint(levels, scales.shape, dtype=torch.int16) if encoding.startswith("uint") else None
    if encoding == "e4m3":
        codes &= 0xFE  # So that none is NaN.
    return QuantizedWeight(encoding, codes, scales.bfloat16(), groups, zeros)


def matmuls(bench: Bench) -> None:
    kernels = TritonKernels(bench.device, bench.dtype)
    matrices, counts = ([(96, 64)], TINY_TOKENS) if bench.tiny else (MATRICES, MATMUL_TOKENS)
    for (encoding, group_size, act_order), (outputs, inputs) in itertools.product(QUANTIZED, matrices):
        weight = random_weight(bench, outputs, inputs, encoding, group_size, act_order)
        layer = kernels.linear(weight)
        with bench.device:
            dense = kernels.place(weight.dequantized())
        num_bytes = dense.numel() * BITS[encoding] / 8 + weight.scales.nbytes * (1 if weight.zeros is None else 2)
        for tokens in counts:
            x = torch.randn(tokens, inputs, device=bench.device, dtype=bench.dtype)
            ours = partial(layer, x)
            theirs = partial(functional.linear, x, dense)
            ms = bench.kernel_ms(ours)
            limit = f", {bench.share(num_bytes, ms)}" if tokens == 1 else ""
            print(
                f"{encoding} in {'shuffled ' if act_order else ''}groups of {group_size}, "
                f"{tokens} × {inputs} to {outputs}: {ms:.4f} ms, {error(ours(), theirs(), 0.02)}{limit}, "
                f"{bench.kernel_ms(theirs) / ms:.2f}× 16-bit"
            )


def experts(bench: Bench) -> None:
    (count, top_k, width, inner), counts = ((4, 2, 64, 32), TINY_TOKENS) if bench.tiny else (EXPERTS, MATMUL_TOKENS)
    kernels = TritonKernels(bench.device, bench.dtype)
    twin = ReferenceKernels(bench.device, bench.dtype)

    def floats(outputs: int, inputs: int) -> torch.Tensor:
        return (torch.randn(outputs, inputs, device=bench.device) / inputs**0.5).to(bench.dtype)

    uint4 = partial(random_weight, bench, encoding="uint4", group_size=128)
    for name, matrix, weight_bytes in (("16-bit", floats, 2), ("uint4", uint4, 0.5 + 4 / 128)):
        weights = [ExpertWeights(matrix(2 * inner, width), matrix(width, inner)) for _ in range(count)]
        bank, twin_bank = (each.expert_bank(weights, count, "swiglu") for each in (kernels, twin))
        for tokens in counts:
            x = kernels.place(torch.randn(tokens, width))
            logits = kernels.place(torch.rand(tokens, count).argsort() / 8)  # With no ties.
            routing = kernels.route(logits, top_k, normalize=True)
            ours = partial(bank, x, routing)
            checked = error(ours(), twin_bank(x, twin.route(logits, top_k, normalize=True)), 0.03)
            ms = bench.kernel_ms(ours)
            limit = bench.share(len(routing.expert_ids.unique()) * 3 * inner * width * weight_bytes, ms)
            print(f"{name} experts, {tokens} tokens: {ms:.4f} ms, {checked}, {limit}")
