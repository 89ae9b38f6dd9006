"""Compiles, for one GPU architecture, every kernel as the backend really launches it. Needs no GPU.

It is a script because kernels that were defined for the interpreter cannot be compiled.
"""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from support.quantized_weights import act_order, in_groups, random_weight
from triptych_kernels import DeltaHeads, DeltaWeights, Heads, PagedBatch, Run, StateBatch
from triptych_kernels.cuda import attention, backend, delta_rule, elementwise, experts, low_rank, quantized
from triptych_kernels.cuda.backend import TritonKernels
from triptych_kernels.cuda.launch import Card
from triptych_kernels.experts import ExpertWeights
from triptych_kernels.low_rank import Factors, LowRankLayer, LowRankModule
from triptych_kernels.packed_weight import MOST_FUSED_TOKENS

POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.int16: "*i16",
    torch.uint8: "*u8",
    torch.float8_e4m3fn: "*fp8e4nv",
}
target = GPUTarget("cuda", int(sys.argv[1]), 32)
backend.card_of = lambda _: Card(132, is_hopper=target.arch == 90)


class Compiler:
    """Stands in for a kernel: a launch compiles it, and prints one line of JSON about the binary."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, **constants):
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
        kinds = [POINTERS[a.dtype] if torch.is_tensor(a) else "i32" if isinstance(a, int) else "fp32" for a in args]
        signature = dict(zip(self.kernel.arg_names, kinds, strict=False)) | dict.fromkeys(constants, "constexpr")
        aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(kinds) if kind.startswith("*")}
        own = GPUTarget("cuda", max(89, target.arch), 32) if "*fp8e4nv" in kinds else target  # Ampere has no FP8.
        binary = triton.compile(ASTSource(self.kernel, signature, constants, aligned), own, options)
        report = {"kernel": self.kernel.__name__, "cubin_bytes": len(binary.asm["cubin"])}
        report |= {"encoding": constants.get("ENCODING")}
        print(json.dumps(report | {"shared_bytes": binary.metadata.shared}))


for module, names in (
    (attention, "attend merge_splits"),
    (delta_rule, "convolve decode solve_chunks scan_chunks gated_norm"),
    (experts, "route group multiply_grouped combine"),
    (low_rank, "shrink expand"),
    (quantized, "multiply sum_splits widen"),
    (elementwise, "rms_norm rms_norm_heads glu sigmoid_gate rotate rotate_and_store"),
):
    for name in names.split():
        setattr(module, name, Compiler(getattr(module, name)))

# The heads of Qwen2-7B, SmolVLM, Qwen3.5, Gemma 4's global layers and GLM-OCR.
for dtype, heads in (
    (torch.bfloat16, Heads(28, 4, 128)),
    (torch.float16, Heads(9, 3, 64)),
    (torch.float32, Heads(9, 3, 64)),
    (torch.bfloat16, Heads(8, 2, 256, rotary_dim=64)),
    (torch.bfloat16, Heads(8, 1, 512, scale=1.0)),
    (torch.bfloat16, Heads(16, 8, 128, interleaved=True)),
):
    kernels = TritonKernels(torch.device("cpu"), dtype)
    x = torch.zeros(3, heads.query * heads.dim, dtype=dtype)
    kernels.rms_norm(x, x[0], 1e-5)
    kernels.linear(torch.zeros(64, x.shape[1]), None, "swiglu")(x)
    kernels.linear(torch.zeros(64, x.shape[1]), None, "geglu")(x)
    TritonKernels(x.device, dtype, int8=True).linear(torch.zeros(64, x.shape[1]), x[0, :64])(x.repeat(20, 1))
    kernels.rms_norm_heads(x, x[0].view(-1, heads.dim), 1e-5)
    cache = kernels.new_cache(64, heads)
    plan = kernels.plan(PagedBatch.build([(0, 2, [0]), (1000, 1, range(64))], 16), heads)
    qkv = torch.zeros(3, heads.qkv_width, dtype=dtype)
    plan.attend(plan.rotate_and_store(qkv, torch.zeros(3, heads.rotated_dim), cache), cache)
    kernels.plan_dense([Run(3)], heads)(qkv, torch.zeros(3, heads.rotated_dim))
    plan.rotate(x, torch.zeros(3, heads.rotated_dim))

# Caches that are narrower than the activations.
for dtype, kv_dtype in [(torch.float32, torch.float16), (torch.bfloat16, torch.float8_e4m3fn)]:
    kernels = TritonKernels(torch.device("cpu"), dtype, kv_dtype=kv_dtype)
    heads = Heads(28, 4, 128)
    cache = kernels.new_cache(64, heads)
    plan = kernels.plan(PagedBatch.build([(0, 2, [0]), (1000, 1, range(64))], 16), heads)
    plan.attend(plan.rotate_and_store(torch.zeros(3, heads.qkv_width, dtype=dtype), torch.zeros(3, 128), cache), cache)

# A decode and a prefill through a layer of a small rank, one of a large rank, and a table.
for dtype, rank, is_table in ((torch.bfloat16, 16, False), (torch.float32, 128, False), (torch.float16, 8, True)):
    bank = TritonKernels(torch.device("cpu"), dtype).adapter_bank(2, 2)
    factors = Factors(torch.zeros(rank, 3584), torch.zeros(512, rank), 2.0)
    term = bank.add(LowRankLayer(3584, [LowRankModule(512, {1: factors})] * (1 if is_table else 2), is_table))
    bank.finish()
    for tokens in (3, 300):
        x = torch.zeros(tokens, dtype=torch.int64) if is_table else torch.zeros(tokens, 3584, dtype=dtype)
        term(x, bank.plan(np.arange(tokens) % 3))

for dtype, weight in (
    (torch.bfloat16, random_weight("uint4", 128, in_groups(1024, 128))),
    (torch.float16, random_weight("uint4", 100, act_order(200, 32, ranks=2))),
    (torch.bfloat16, random_weight("e2m1", 128, in_groups(256, 16), torch.float8_e4m3fn)),
    (torch.bfloat16, random_weight("e4m3", 128, in_groups(256, 128), torch.float32)),
    (torch.float16, random_weight("uint8", 128, in_groups(256, 256))),
):
    layer = TritonKernels(torch.device("cpu"), dtype).linear(weight)
    for tokens in (1, MOST_FUSED_TOKENS, MOST_FUSED_TOKENS + 1):
        layer(torch.zeros(tokens, len(weight.groups), dtype=dtype))

# Gated DeltaNet with Qwen3.5-27B's heads, in a step with a decode and a prefill.
for dtype in (torch.bfloat16, torch.float16, torch.float32):
    kernels = TritonKernels(torch.device("cpu"), dtype)
    heads = DeltaHeads(16, 48, 128, 128, 4)
    weights = DeltaWeights(torch.zeros(4, heads.conv_width), torch.zeros(48), torch.zeros(48), torch.zeros(128), 1e-6)
    plan = kernels.plan_recurrent(StateBatch(np.array([0, 1, 3]), np.arange(2), np.arange(2)), heads)
    out = plan(torch.zeros(3, heads.input_width, dtype=dtype), weights, kernels.new_state(2, heads))
    kernels.sigmoid_gate(out, out)

# A decode and a prefill through float experts, and through quantized ones in and out of order.
for dtype, activation, matrix in (
    (torch.bfloat16, "swiglu", torch.zeros),
    (torch.float32, "geglu", torch.zeros),
    (torch.float16, "swiglu", lambda outputs, inputs: random_weight("uint4", outputs, act_order(inputs, 32, ranks=2))),
    (torch.bfloat16, "geglu", lambda outputs, inputs: random_weight("e4m3", outputs, in_groups(inputs, 128))),
):
    kernels = TritonKernels(torch.device("cpu"), dtype)
    bank = kernels.expert_bank([ExpertWeights(matrix(768, 512), matrix(512, 384)) for _ in range(6)], 6, activation)
    for tokens in (1, 100):
        x = torch.zeros(tokens, 512, dtype=dtype)
        bank(x, kernels.route(x[:, :6], 2, tokens == 1), x if tokens == 1 else None)
