"""The CPU kernels behind the common interface."""

import logging
from collections.abc import Iterable, Sequence

import numba
import torch
from torch import Tensor

from triptych_kernels.cpu import expert_bank, fusion, linear, norms, packing, recurrent
from triptych_kernels.cpu.adapter_bank import CpuBank
from triptych_kernels.cpu.dot_dense import plan_rounded
from triptych_kernels.cpu.dots import Dot
from triptych_kernels.cpu.gates import sigmoid_gate
from triptych_kernels.cpu.memory import Arena, activations
from triptych_kernels.cpu.paged import CpuAttention, CpuDenseAttention, cache_shapes, store
from triptych_kernels.cpu.tracer import Gate, Norm, Traced
from triptych_kernels.experts import ExpertBank, ExpertWeights, Routing
from triptych_kernels.interface import (
    Activation,
    DenseAttention,
    Heads,
    Kernels,
    KvCache,
    Layer,
    LayerSequence,
    PagedAttention,
    Run,
)
from triptych_kernels.low_rank import AdapterBank
from triptych_kernels.packed_weight import BITS
from triptych_kernels.paged_batch import PAGE, Integers, PagedBatch
from triptych_kernels.quantization import round_to_int8
from triptych_kernels.quantized_weight import QuantizedWeight
from triptych_kernels.recurrent import DeltaHeads, RecurrentPlan, RecurrentState, StateBatch

logger = logging.getLogger(__name__)


class CpuKernels(Kernels):
    """The numba backend, in float32. Weights are rounded only for `int8`, or to a narrower `weight_dtype`.

    With a `dot`, matmuls round both their weights and their inputs for that instruction, as does a tower's attention.
    """

    name = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(
        self,
        weight_dtype: torch.dtype | None = None,
        int8: bool = False,
        max_threads: int | None = None,
        kv_dtype: torch.dtype | None = None,
        dot: Dot | None = None,
    ) -> None:
        self.kv_dtype = kv_dtype or self.dtype
        self._weight_dtype = weight_dtype
        self._int8 = int8
        self._dot = dot
        self._has_warned = False
        self._uses_blas = False
        self._arena = Arena()
        if max_threads and max_threads < torch.get_num_threads():
            torch.set_num_threads(max_threads)
        self.threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self.threads)

    def place_table(self, table: Tensor) -> Tensor:
        narrow = packing.narrowest(table)
        return narrow if narrow.itemsize < table.itemsize else table.clone()

    def share_cores(self, sharing: bool) -> None:
        """Halves the threads. A step has hundreds of waits, each of which a thread without a core would prolong."""
        numba.set_num_threads(max(1, self.threads // 2) if sharing else self.threads)

    def linear(
        self,
        weight: Tensor | QuantizedWeight,
        bias: Tensor | None = None,
        activation: Activation = "none",
        exact: bool = False,
    ) -> linear.PackedLinear:
        dot = None if exact else self._dot
        if self._int8 and not exact and isinstance(weight, Tensor) and not (dot and dot.rounding == "int8"):
            weight = round_to_int8(weight)
        if isinstance(weight, QuantizedWeight):
            dot = self._dot_for_quantized(weight) if dot else None
            return linear.PackedLinear(weight, bias, activation, self._arena, self.threads, dot=dot)
        if self._weight_dtype in (torch.bfloat16, torch.float16):
            weight = weight.to(self._weight_dtype)
        weight = weight if dot else packing.narrowest(weight)
        blas = linear.blas_is_faster(torch.bfloat16 if dot else weight.dtype, dot)
        self._uses_blas |= blas
        return linear.PackedLinear(weight, bias, activation, self._arena, self.threads, blas, dot)

    def _dot_for_quantized(self, weight: QuantizedWeight) -> Dot | None:
        """A weight is never rounded to more bits than it has, which would take memory and slow one stream."""
        assert self._dot
        if self._dot.rounding == "int8" and BITS[weight.encoding] == 8:
            return self._dot
        if not self._has_warned:
            self._has_warned = True
            message = "--activations %s leaves out the layers whose weights have %d bits; they compute in float32"
            logger.warning(message, self._dot.rounding, BITS[weight.encoding])
        return None

    def fuse(self, layers: Sequence[Layer], hidden_size: int) -> LayerSequence:
        if self._uses_blas:  # A long prompt will then run unfused, and must not wait for attention to compile.
            heads = Heads(1, 1, 2)
            cache = self.new_cache(1, heads)
            plan = self.plan(PagedBatch.build([(0, 1, [0])], PAGE), heads)
            plan.attend(plan.rotate_and_store(torch.zeros(1, 6), torch.zeros(1, 2), cache), cache)
        return fusion.fuse(layers, hidden_size, self.threads)

    def expert_bank(self, experts: Iterable[ExpertWeights], count: int, activation: Activation) -> ExpertBank:
        layers = [(self.linear(gate_up, None, activation), self.linear(down)) for gate_up, down in experts]
        bank = expert_bank.PackedExperts(layers, self.threads)
        if self._uses_blas:  # As in `fuse`.
            self.route(torch.zeros(1, 1), 1, True)
        return bank

    def route(self, logits: Tensor, top_k: int, normalize: bool) -> Routing:
        return expert_bank.route(logits, top_k, normalize)

    def adapter_bank(self, num_adapters: int, max_resident: int) -> AdapterBank:
        return CpuBank(num_adapters, max_resident, self._arena, self.threads)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _normalize(x, Norm(weight, None, eps))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return _normalize(x, Norm(weight, bias, eps))

    def rms_norm_heads(self, x: Tensor, weights: Tensor, eps: float) -> Tensor:
        if isinstance(x, Traced):
            return x.record(Norm(weights, None, eps), max(x.width, weights.numel()), x)
        norms.normalize_heads(x.numpy(), weights.numpy(), eps)
        return x

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        if isinstance(x, Traced) and isinstance(gates, Traced):
            return x.record(Gate(gates), x.width if gates.width == 1 else gates.width, x)
        sigmoid_gate(x.numpy(), gates.numpy())
        return x

    def new_cache(self, pages: int, heads: Heads) -> KvCache:
        keys, values = (self._arena.empty(shape, self.kv_dtype) for shape in cache_shapes(pages, heads))
        return KvCache(keys, values)

    def store(self, kv: Tensor, slots: Integers, cache: KvCache) -> None:
        store(kv, slots, cache)

    def stored_keys(self, cache: KvCache, pages: Tensor, head: int) -> Tensor:
        return cache.keys[pages, head].float().transpose(1, 2).flatten(0, 1) * cache.key_scale

    def plan(self, batch: PagedBatch, heads: Heads) -> PagedAttention:
        return CpuAttention(batch, heads, self.threads, self.kv_dtype)

    def new_state(self, slots: int, heads: DeltaHeads) -> RecurrentState:
        return recurrent.new_state(slots, heads, self._arena)

    def plan_recurrent(self, batch: StateBatch, heads: DeltaHeads) -> RecurrentPlan:
        return recurrent.CpuRecurrence(batch, heads, self.threads)

    def plan_dense(self, runs: Sequence[Run], heads: Heads) -> DenseAttention:
        # Where AMX wins the matmuls, the core's own bfloat16 instruction is no faster than float32.
        if self._dot and not linear.blas_is_faster(torch.bfloat16, self._dot):
            return plan_rounded(runs, heads, self.threads, self._dot)
        return CpuDenseAttention(runs, heads, self.threads)


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if isinstance(x, Traced):
        return x.record(norm, len(norm.weight), x.width)
    out = activations(*x.shape)
    weight = norm.weight.numpy()
    bias = weight if norm.bias is None else norm.bias.numpy()
    norms.normalize(x.numpy(), weight, bias, norm.bias is not None, norm.eps, out)
    return torch.from_numpy(out)
