"""Every kernel, at small shapes that leave remainders."""

from dataclasses import replace
from typing import get_args

import torch

from triptych_kernels.checks.attention import AttentionCheck, CrossAttentionCheck, DenseAttentionCheck
from triptych_kernels.checks.backend import Backend, built
from triptych_kernels.checks.check import Check
from triptych_kernels.checks.fused import FusedCheck
from triptych_kernels.checks.matmuls import AdapterCheck, ExpertsCheck, LinearCheck, RouterCheck
from triptych_kernels.checks.matrix import Matrix
from triptych_kernels.checks.norms import GateCheck, HeadNormCheck, LayerNormCheck, RmsNormCheck
from triptych_kernels.checks.recurrent import DeltaNetCheck
from triptych_kernels.checks.sampling import SamplingCheck
from triptych_kernels.interface import Activation, Heads, Kernels
from triptych_kernels.quantized_weight import Encoding
from triptych_kernels.recurrent import DeltaHeads
from triptych_kernels.rounding import Rounding
from triptych_kernels.selection import KV_DTYPES, holds_fp8

QUANTIZED: list[tuple[Encoding, int, bool]] = [
    ("uint4", 128, False),
    ("uint4", 128, True),
    ("e2m1", 16, False),
    ("uint8", 32, False),
    ("e4m3", 128, False),
]
"""The usual formats: an encoding, the size of its groups, and whether it is act-order."""

_HEADS = Heads(6, 2, 64)
_DELTA_HEADS = DeltaHeads(1, 2, 32, 48, conv_size=4)
_LINEAR = LinearCheck(Matrix(70, 200), biased=True)
_ATTENTION = AttentionCheck(_HEADS)
_DENSE_ATTENTION = DenseAttentionCheck(Heads(2, 2, 64))
_QUANTIZED_INPUTS = 1152  # A card splits so many among several programs.

FUSED = FusedCheck(80, _HEADS, _DELTA_HEADS, has_experts=True, adapted=True)
CHECKS: list[Check] = [
    *(replace(_LINEAR, activation=activation) for activation in get_args(Activation)),
    *(LinearCheck(Matrix(70, 200, dtype)) for dtype in (torch.float16, torch.float32)),
    *(LinearCheck(Matrix.quantized(70, _QUANTIZED_INPUTS, *format), biased=True) for format in QUANTIZED),
    RmsNormCheck(70),
    RmsNormCheck(2100),
    LayerNormCheck(70),
    HeadNormCheck(168, heads=5, dim=24),
    GateCheck(70, gates=70),
    GateCheck(70, gates=1),
    _ATTENTION,
    AttentionCheck(Heads(2, 1, 48, scale=1.0, rotary_dim=16, interleaved=True), window=25, two_way=True),
    CrossAttentionCheck(_HEADS),
    _DENSE_ATTENTION,
    DenseAttentionCheck(Heads(1, 1, 72), rotated=True),
    DeltaNetCheck(_DELTA_HEADS),
    RouterCheck(9, top_k=2, normalize=True),
    RouterCheck(9, top_k=3, normalize=False),
    ExpertsCheck(9, 2, Matrix(96, 80), Matrix(80, 48), "geglu"),
    *(
        ExpertsCheck(3, 2, Matrix.quantized(64, 256, *format), Matrix.quantized(256, 32, *format))
        for format in QUANTIZED
    ),
    AdapterCheck(200, (70, 24), rank=12),
    AdapterCheck(200, (70,), rank=12, is_table=True),
    SamplingCheck(1100),
]
"""Those that every backend has."""


def every_kernel(backend: Backend) -> list[tuple[Backend, Check]]:
    """The checks of a backend, which it builds, and then of the kernels that other flags would choose on its device."""
    kernels = built(backend)
    own = [*CHECKS, FUSED] if kernels.name == "cpu" else CHECKS
    others: list[tuple[Backend, Check]] = [(replace(backend, quantization="int8"), _LINEAR)]
    others += [(replace(backend, kv_dtype_name=name), _ATTENTION) for name in _narrow_caches(kernels)]
    for rounding in _roundings(kernels):
        others += [(replace(backend, activations=rounding), check) for check in (_LINEAR, _DENSE_ATTENTION)]
    return list(dict.fromkeys([*((backend, check) for check in own), *others]))


def _narrow_caches(kernels: Kernels) -> list[str]:
    """Triton's interpreter rounds to FP8 otherwise than a card."""
    on_card = kernels.device.type == "cuda"
    has_fp8 = holds_fp8(torch.cuda.get_device_capability(kernels.device)) if on_card else kernels.name != "triton"
    names = [name for name, dtype in KV_DTYPES.items() if dtype not in (None, kernels.kv_dtype)]
    return [name for name in names if has_fp8 or name != "fp8"]


def _roundings(kernels: Kernels) -> list[Rounding]:
    """Those for which this CPU has an instruction."""
    if kernels.name != "cpu":
        return []
    from triptych_kernels.cpu import target
    from triptych_kernels.cpu.dots import DOTS

    return sorted({dot.rounding for dot in DOTS.values() if target.has(dot.feature)})
