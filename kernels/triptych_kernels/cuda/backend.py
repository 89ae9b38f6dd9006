"""The Triton kernels behind the common interface."""

from collections.abc import Iterable

import torch
import triton
from torch import Tensor

from triptych_kernels.cuda import elementwise, expert_bank, sampling
from triptych_kernels.cuda.adapter_bank import TritonBank
from triptych_kernels.cuda.expert_stack import StackBuilder
from triptych_kernels.cuda.launch import card_of, power_of_two
from triptych_kernels.cuda.linear import TritonLinear
from triptych_kernels.cuda.paged import TritonAttention
from triptych_kernels.cuda.recurrent import TritonRecurrence
from triptych_kernels.cuda.stripes import StripedWeight
from triptych_kernels.experts import ExpertBank, ExpertWeights, Routing
from triptych_kernels.interface import Activation, Heads, PagedAttention
from triptych_kernels.low_rank import AdapterBank
from triptych_kernels.packed_weight import PackedWeight
from triptych_kernels.paged_batch import PagedBatch
from triptych_kernels.quantized_weight import QuantizedWeight
from triptych_kernels.recurrent import DeltaHeads, RecurrentPlan, StateBatch
from triptych_kernels.reference import ACTIVATIONS, ReferenceKernels
from triptych_kernels.sampling.drawing import DrawRows
from triptych_kernels.sampling.penalizing import PenaltyRows

_GLU_BLOCK = 1024


def _glu(x: Tensor, gelu: bool) -> Tensor:
    tokens = x.shape[0]
    size = x.shape[1] // 2
    out = x.new_empty(tokens, size)
    elementwise.glu[tokens, triton.cdiv(size, _GLU_BLOCK)](x, out, GELU=gelu, SIZE=size, BLOCK=_GLU_BLOCK)
    return out


def _rotate_heads(qkv: Tensor, rotation: Tensor, heads: Heads) -> tuple[Tensor, Tensor]:
    """A tower's rotated queries and keys, as [tokens, heads, head_dim] each."""
    count = heads.query + heads.kv
    out = qkv.new_empty(len(qkv), count, heads.dim)
    elementwise.rotate[(len(qkv),)](
        qkv, rotation, out, WIDTH=qkv.shape[1], HEADS=count, PADDED_HEADS=power_of_two(count),
        DIM=heads.dim, PADDED_DIM=power_of_two(heads.dim), ROTATED=heads.rotated_dim, INTERLEAVED=heads.interleaved,
    )  # fmt: skip
    return out[:, : heads.query], out[:, heads.query :]


class TritonKernels(ReferenceKernels):
    """The Triton backend. On a CPU device it needs TRITON_INTERPRET=1, and plans as if for a small card."""

    name = "triton"
    replays = True
    attends_in_place = True
    _activations = ACTIVATIONS | {"swiglu": lambda x: _glu(x, gelu=False), "geglu": lambda x: _glu(x, gelu=True)}
    _linear = TritonLinear
    _rotate_heads = staticmethod(_rotate_heads)

    def __init__(
        self, device: torch.device, dtype: torch.dtype, int8: bool = False, kv_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype, int8, kv_dtype)
        self._card = card_of(device)

    def _packed(self, weight: QuantizedWeight) -> PackedWeight:
        return StripedWeight.of_packed(PackedWeight.of(weight), self.device)

    def expert_bank(self, experts: Iterable[ExpertWeights], count: int, activation: Activation) -> ExpertBank:
        gate_up = StackBuilder(count, self.device, self.dtype)
        down = StackBuilder(count, self.device, self.dtype)
        for number, expert in enumerate(experts):
            gate_up.add(number, self._rounded(expert.gate_up))
            down.add(number, self._rounded(expert.down))
        return expert_bank.TritonExperts(gate_up.build(), down.build(), activation)

    def route(self, logits: Tensor, top_k: int, normalize: bool) -> Routing:
        return expert_bank.route(logits, top_k, normalize)

    def penalize(self, logits: Tensor, entries: Tensor, rows: PenaltyRows) -> None:
        sampling.penalize(logits, entries, rows)

    def choose(self, logits: Tensor, rows: DrawRows) -> Tensor:
        return sampling.choose(logits, rows)

    def adapter_bank(self, num_adapters: int, max_resident: int) -> AdapterBank:
        return TritonBank(self, num_adapters, max_resident)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        size = x.shape[1]
        elementwise.rms_norm[(len(x),)](
            x, weight, out, eps, SIZE=size, PADDED_SIZE=power_of_two(size), num_warps=4 if size <= 2048 else 8
        )
        return out

    def rms_norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> Tensor:
        heads, dim = weights.shape
        elementwise.rms_norm_heads[(len(x),)](
            x,
            weights,
            eps,
            WIDTH=x.shape[1],
            HEADS=heads,
            PADDED_HEADS=power_of_two(heads),
            DIM=dim,
            PADDED_DIM=power_of_two(dim),
        )
        return x

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        tokens, size = x.shape
        launch = elementwise.sigmoid_gate[tokens, triton.cdiv(size, _GLU_BLOCK)]
        launch(x, gates, SIZE=size, GATES=gates.shape[1], BLOCK=_GLU_BLOCK)
        return x

    def plan_recurrent(self, batch: StateBatch, heads: DeltaHeads) -> RecurrentPlan:
        return TritonRecurrence(batch, heads, self.upload)

    def replan_recurrent(self, planned: RecurrentPlan, batch: StateBatch) -> None:
        assert isinstance(planned, TritonRecurrence)
        planned.replan(batch)

    def plan(self, batch: PagedBatch, heads: Heads) -> PagedAttention:
        return TritonAttention(batch, heads, self.dtype, self.kv_dtype, self.upload, self._card)

    def replan(self, planned: PagedAttention, batch: PagedBatch) -> None:
        assert isinstance(planned, TritonAttention)
        planned.replan(batch)
