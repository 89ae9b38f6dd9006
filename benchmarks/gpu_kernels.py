"""Times the kernels at real shapes, beside what torch offers."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from gpu_timing import GPU, Bench, step_ms
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from triptych_kernels import PAGE, DeltaHeads, Heads, PagedBatch
from triptych_kernels.checks.attention import AttentionCheck
from triptych_kernels.checks.backend import Backend
from triptych_kernels.checks.catalogue import QUANTIZED
from triptych_kernels.checks.check import Check, Draw, dtype_name
from triptych_kernels.checks.matmuls import ExpertsCheck, LinearCheck, RouterCheck
from triptych_kernels.checks.matrix import Matrix
from triptych_kernels.checks.recurrent import DeltaNetCheck, random_delta_weights, state_batch
from triptych_kernels.experts import ExpertWeights
from triptych_kernels.packed_weight import BITS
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
MATMUL_TOKENS = [1, 16, 128, 2048]
TINY_TOKENS = [1, 20]
# With cuDNN's, which a service turns off.
ANY_SDPA = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def checks(bench: Bench) -> Iterator[tuple[Backend, Check]]:
    """Of the kernels that are timed. They also leave most of those compiled in Triton's cache."""
    for name in kv_dtype_names():
        yield replace(bench.backend, kv_dtype_name=name), AttentionCheck(HEADS, context=32768)
    count, top_k, width, inner = EXPERTS
    others = [
        DeltaNetCheck(DELTA_HEADS),
        *(LinearCheck(Matrix.quantized(*shape, *format)) for format in QUANTIZED for shape in MATRICES),
        RouterCheck(count, top_k, normalize=True),
        *(ExpertsCheck(count, top_k, *matrices) for matrices in expert_matrices(width, inner)),
    ]
    yield from ((bench.backend, check) for check in others)


def kv_dtype_names() -> list[str]:
    return ["auto", "fp8"] if not GPU or holds_fp8(torch.cuda.get_device_capability()) else ["auto"]


def expert_matrices(width: int, inner: int) -> list[list[Matrix]]:
    """An expert's two, in 16 bits and in 4."""
    shapes = (2 * inner, width), (width, inner)
    return [[Matrix(*shape) for shape in shapes], [Matrix.quantized(*shape, "uint4", 128) for shape in shapes]]


def matrix_bytes(matrix: Matrix) -> float:
    """That a matmul must read."""
    if not matrix.encoding:
        return 2 * matrix.outputs * matrix.inputs
    scale_bytes = max(2, matrix.dtype.itemsize) + 2 * matrix.has_zero_points
    return matrix.outputs * (matrix.inputs * BITS[matrix.encoding] / 8 + (max(matrix.groups) + 1) * scale_bytes)


def attention(bench: Bench) -> None:
    heads, shapes = (Heads(4, 2, 16), [(1, [32, 16]), (16, [16])]) if bench.tiny else (HEADS, ATTENTION)
    for kv_dtype_name in kv_dtype_names():
        for new, contexts in shapes:
            one_attention(bench, heads, kv_dtype_name, new, contexts)
    if "fp8" not in kv_dtype_names():
        print("skipped: an FP8 cache, which Triton lacks on this card")


def one_attention(bench: Bench, heads: Heads, kv_dtype_name: str, new: int, contexts: Sequence[int]) -> None:
    """Pages are shuffled. torch's fastest attention gets contiguous 16-bit keys, where the contexts are alike."""
    kernels = bench.kernels(kv_dtype_name=kv_dtype_name)
    cache = kernels.new_cache(sum(contexts) // PAGE, heads)
    for half in (cache.keys, cache.values):
        half.copy_(torch.randn(half.shape, device=bench.device))
    tables = torch.randperm(len(cache.keys)).split([context // PAGE for context in contexts])
    spans = [(context - new, new, table.tolist()) for context, table in zip(contexts, tables, strict=True)]
    queries = kernels.place(torch.randn(len(contexts) * new, heads.query_width))
    ms = bench.kernel_ms(partial(kernels.plan(PagedBatch.build(spans, PAGE), heads).attend, queries, cache))
    notes = [f"{ms:.4f} ms"]
    if new == 1:
        notes.append(bench.share(2 * cache.keys.nbytes, ms))
    if len(set(contexts)) == 1 and kernels.name == "triton":  # An older card has no fused attention for grouped heads.
        by_head = queries.view(len(contexts), new, heads.query, heads.dim).transpose(1, 2)
        keys, values = by_head.new_empty(2, len(contexts), heads.kv, contexts[0], heads.dim).normal_()
        sdpa = partial(functional.scaled_dot_product_attention, is_causal=new > 1, enable_gqa=True)
        with sdpa_kernel(ANY_SDPA):
            notes.append(f"{bench.kernel_ms(partial(sdpa, by_head, keys, values)) / ms:.2f}× SDPA")
    shape = " and ".join(f"{len([*alike])} × {new} of {context}" for context, alike in itertools.groupby(contexts))
    print(f"attention {shape} in {dtype_name(kernels.kv_dtype)}: {', '.join(notes)}")


def delta_net(bench: Bench) -> None:
    """Its steps update their states in place."""
    heads, steps = (DeltaHeads(1, 2, 16, 16, 4), [(3, 1), (1, 16)]) if bench.tiny else (DELTA_HEADS, DELTA_STEPS)
    kernels = bench.kernels()
    twin = ReferenceKernels(bench.device, bench.dtype)
    weights = random_delta_weights(kernels, heads, Draw())
    for sequences, new in steps:
        projected = kernels.place(torch.randn(sequences * new, heads.input_width))
        batch = state_batch([new] * sequences, range(sequences), range(sequences))
        state = kernels.new_state(sequences, heads)
        state.conv.normal_()
        state.matrices.normal_()
        ours, theirs = (
            partial(each.plan_recurrent(batch, heads), projected, weights, state) for each in (kernels, twin)
        )
        ms = bench.kernel_ms(ours)
        limit = f", {bench.share(2 * sequences * heads.state_bytes, ms)}" if new == 1 else ""
        print(f"Gated DeltaNet {sequences} × {new}: {ms:.4f} ms{limit}, {step_ms(theirs) / ms:.2f}× PyTorch")


def matmuls(bench: Bench) -> None:
    kernels = bench.kernels()
    shapes, counts = ([(96, 64)], TINY_TOKENS) if bench.tiny else (MATRICES, MATMUL_TOKENS)
    for format, shape in itertools.product(QUANTIZED, shapes):
        matrix = Matrix.quantized(*shape, *format)
        layer = kernels.linear(matrix.random(Draw()))
        dense = torch.randn(shape, device=bench.device, dtype=bench.dtype) / matrix.inputs**0.5
        for tokens in counts:
            x = torch.randn(tokens, matrix.inputs, device=bench.device, dtype=bench.dtype)
            ms = bench.kernel_ms(partial(layer, x))
            limit = f", {bench.share(matrix_bytes(matrix), ms)}" if tokens == 1 else ""
            print(
                f"{matrix.storage}, {tokens} × {matrix.inputs} to {matrix.outputs}: {ms:.4f} ms{limit}, "
                f"{bench.kernel_ms(partial(functional.linear, x, dense)) / ms:.2f}× 16-bit"
            )


def experts(bench: Bench) -> None:
    """The experts are copies of one, each in its own memory."""
    (count, top_k, width, inner), counts = ((4, 2, 64, 32), TINY_TOKENS) if bench.tiny else (EXPERTS, MATMUL_TOKENS)
    kernels = bench.kernels()
    for matrices in expert_matrices(width, inner):
        bank = kernels.expert_bank(
            [ExpertWeights(*(each.random(Draw()) for each in matrices))] * count, count, "swiglu"
        )
        for tokens in counts:
            x = kernels.place(torch.randn(tokens, width))
            routing = kernels.route(kernels.place(torch.rand(tokens, count).argsort() / 8), top_k, normalize=True)
            ms = bench.kernel_ms(partial(bank, x, routing))
            limit = bench.share(len(routing.expert_ids.unique()) * sum(map(matrix_bytes, matrices)), ms)
            print(f"experts of {matrices[0].storage}, {tokens} tokens: {ms:.4f} ms, {limit}")
