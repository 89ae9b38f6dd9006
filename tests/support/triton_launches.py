"""Launches every Triton kernel as the backend does, in the shapes of real models. A new kernel gets a launch here.

The tensors are on the CPU and nothing is computed: `kernel_tests/compile_triton.py` only compiles each launch.
"""

import numpy as np
import torch

from support.quantized_weights import act_order, in_groups, random_weight
from triptych_kernels import DeltaHeads, DeltaWeights, Heads, PagedBatch, Run, StateBatch
from triptych_kernels.cuda.backend import TritonKernels
from triptych_kernels.experts import ExpertWeights
from triptych_kernels.low_rank import Factors, LowRankLayer, LowRankModule
from triptych_kernels.packed_weight import MOST_FUSED_TOKENS

CPU = torch.device("cpu")
PREFILL_AND_DECODE = PagedBatch.build([(0, 2, [0]), (1000, 1, range(64))], 16)


def launch_all():
    for launch in (layers, narrow_caches, adapters, quantized_weights, delta_rule, experts, sampling):
        launch()


def layers():
    """With the heads of Qwen2-7B, SmolVLM, Qwen3.5, Gemma 4's global layers and GLM-OCR."""
    for dtype, heads in (
        (torch.bfloat16, Heads(28, 4, 128)),
        (torch.float16, Heads(9, 3, 64)),
        (torch.float32, Heads(9, 3, 64)),
        (torch.bfloat16, Heads(8, 2, 256, rotary_dim=64)),
        (torch.bfloat16, Heads(8, 1, 512, scale=1.0)),
        (torch.bfloat16, Heads(16, 8, 128, interleaved=True)),
    ):
        kernels = TritonKernels(CPU, dtype)
        x = torch.zeros(3, heads.query * heads.dim, dtype=dtype)
        kernels.rms_norm(x, x[0], 1e-5)
        kernels.linear(torch.zeros(64, x.shape[1]), None, "swiglu")(x)
        kernels.linear(torch.zeros(64, x.shape[1]), None, "geglu")(x)
        TritonKernels(CPU, dtype, int8=True).linear(torch.zeros(64, x.shape[1]), x[0, :64])(x.repeat(20, 1))
        kernels.rms_norm_heads(x, x[0].view(-1, heads.dim), 1e-5)
        cache = kernels.new_cache(64, heads)
        plan = kernels.plan(PREFILL_AND_DECODE, heads)
        qkv = torch.zeros(3, heads.qkv_width, dtype=dtype)
        plan.attend(plan.rotate_and_store(qkv, torch.zeros(3, heads.rotated_dim), cache), cache)
        kernels.plan_dense([Run(3)], heads)(qkv, torch.zeros(3, heads.rotated_dim))
        plan.rotate(x, torch.zeros(3, heads.rotated_dim))


def narrow_caches():
    """Caches that are narrower than the activations."""
    for dtype, kv_dtype in [(torch.float32, torch.float16), (torch.bfloat16, torch.float8_e4m3fn)]:
        kernels = TritonKernels(CPU, dtype, kv_dtype=kv_dtype)
        heads = Heads(28, 4, 128)
        cache = kernels.new_cache(64, heads)
        plan = kernels.plan(PREFILL_AND_DECODE, heads)
        plan.attend(
            plan.rotate_and_store(torch.zeros(3, heads.qkv_width, dtype=dtype), torch.zeros(3, 128), cache), cache
        )


def adapters():
    """A decode and a prefill through a layer of a small rank, one of a large rank, and a table."""
    for dtype, rank, is_table in ((torch.bfloat16, 16, False), (torch.float32, 128, False), (torch.float16, 8, True)):
        bank = TritonKernels(CPU, dtype).adapter_bank(2, 2)
        factors = Factors(torch.zeros(rank, 3584), torch.zeros(512, rank), 2.0)
        term = bank.add(LowRankLayer(3584, [LowRankModule(512, {1: factors})] * (1 if is_table else 2), is_table))
        bank.finish()
        for tokens in (3, 300):
            x = torch.zeros(tokens, dtype=torch.int64) if is_table else torch.zeros(tokens, 3584, dtype=dtype)
            term(x, bank.plan(np.arange(tokens) % 3))


def quantized_weights():
    for dtype, weight in (
        (torch.bfloat16, random_weight("uint4", 128, in_groups(1024, 128))),
        (torch.float16, random_weight("uint4", 100, act_order(200, 32, ranks=2))),
        (torch.bfloat16, random_weight("e2m1", 128, in_groups(256, 16), torch.float8_e4m3fn)),
        (torch.bfloat16, random_weight("e4m3", 128, in_groups(256, 128), torch.float32)),
        (torch.float16, random_weight("uint8", 128, in_groups(256, 256))),
    ):
        layer = TritonKernels(CPU, dtype).linear(weight)
        for tokens in (1, MOST_FUSED_TOKENS, MOST_FUSED_TOKENS + 1):
            layer(torch.zeros(tokens, len(weight.groups), dtype=dtype))


def delta_rule():
    """Gated DeltaNet with Qwen3.5-27B's heads, in a step with a decode and a prefill."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        kernels = TritonKernels(CPU, dtype)
        heads = DeltaHeads(16, 48, 128, 128, 4)
        weights = DeltaWeights(
            torch.zeros(4, heads.conv_width), torch.zeros(48), torch.zeros(48), torch.zeros(128), 1e-6
        )
        plan = kernels.plan_recurrent(StateBatch(np.array([0, 1, 3]), np.arange(2), np.arange(2)), heads)
        out = plan(torch.zeros(3, heads.input_width, dtype=dtype), weights, kernels.new_state(2, heads))
        kernels.sigmoid_gate(out, out)


def experts():
    """A decode and a prefill through float experts, and through quantized ones in and out of order."""
    for dtype, activation, matrix in (
        (torch.bfloat16, "swiglu", torch.zeros),
        (torch.float32, "geglu", torch.zeros),
        (
            torch.float16,
            "swiglu",
            lambda outputs, inputs: random_weight("uint4", outputs, act_order(inputs, 32, ranks=2)),
        ),
        (torch.bfloat16, "geglu", lambda outputs, inputs: random_weight("e4m3", outputs, in_groups(inputs, 128))),
    ):
        kernels = TritonKernels(CPU, dtype)
        bank = kernels.expert_bank([ExpertWeights(matrix(768, 512), matrix(512, 384)) for _ in range(6)], 6, activation)
        for tokens in (1, 100):
            x = torch.zeros(tokens, 512, dtype=dtype)
            bank(x, kernels.route(x[:, :6], 2, tokens == 1), x if tokens == 1 else None)


def sampling():
    """With the vocabularies of Qwen2 and Whisper, whose rows are not aligned."""
    for size in (152064, 51865):
        kernels = TritonKernels(CPU, torch.bfloat16)
        kernels.penalize(torch.zeros(2, size), torch.zeros(9, 2, dtype=torch.int32), np.array([(0, 0, 9, 1.1, 0, 0)]))
        kernels.choose(torch.zeros(2, size), np.array([(1, 20, 0.9, 0, 0.5)] * 2))
