"""The Triton kernels behind the common interface: launch shapes and the plan of a step."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from triptych_kernels.cuda import attention, elementwise, expert_bank
from triptych_kernels.cuda.adapter_bank import TritonBank
from triptych_kernels.cuda.expert_stack import StackBuilder
from triptych_kernels.cuda.linear import TritonLinear
from triptych_kernels.cuda.recurrent import TritonRecurrence
from triptych_kernels.experts import ExpertBank, ExpertWeights, Routing
from triptych_kernels.interface import Activation, Heads, KvCache, PagedAttention
from triptych_kernels.low_rank import AdapterBank
from triptych_kernels.paged_batch import PAGE, Integers, PagedBatch
from triptych_kernels.recurrent import DeltaHeads, RecurrentPlan, StateBatch
from triptych_kernels.reference import ACTIVATIONS, ReferenceKernels

_SMALLEST_DOT = 16
_PREFILL_ROWS = 64
_MOST_TILE_SUMS = 64 * 128  # Wide heads take fewer rows, so that their sums stay in registers.
_MOST_KEY_BYTES = 16 * 1024  # Of a tile. Consumer cards have 99 KiB of shared memory.
_MAX_SPLITS = 32
_KEYS_PER_SPLIT = 256  # With fewer, merging costs more than splitting gains.
_PROGRAMS_PER_SM = 4
_GLU_BLOCK = 1024


def _padded(size: int) -> int:
    return int(triton.next_power_of_2(size))


def _tasks(batch: PagedBatch, heads: Heads, prefill_rows: int) -> tuple[Integers, Integers]:
    """Rows of (sequence, first query row), for decodes and for prefills, of which the longest start first."""
    counts = list(enumerate(np.diff(batch.query_starts).tolist()))
    decodes = [(i, 0) for i, count in counts if count == 1]
    prefills = [(i, row) for i, count in counts if count > 1 for row in range(0, count * heads.group, prefill_rows)]
    return np.array(decodes, np.int32), np.array(prefills[::-1], np.int32)


def _joined(tasks: Sequence[Integers], batch: PagedBatch) -> tuple[Tensor, list[int]]:
    """A plan's arrays as one, for one transfer. Each stays 16-byte aligned, or Triton would compile again."""
    arrays = *tasks, batch.slots, batch.query_starts, batch.first_keys, batch.end_keys, batch.page_table
    flat = [np.pad(array.ravel(), (0, -array.size % 4)) for array in arrays]
    return torch.from_numpy(np.concatenate(flat)), [len(part) for part in flat]


def _glu(x: Tensor, gelu: bool) -> Tensor:
    tokens = x.shape[0]
    size = x.shape[1] // 2
    out = x.new_empty(tokens, size)
    elementwise.glu[tokens, triton.cdiv(size, _GLU_BLOCK)](x, out, GELU=gelu, SIZE=size, BLOCK=_GLU_BLOCK)
    return out


class TritonAttention:
    """A step's `PagedAttention`. Decodes take small tiles, split over their keys, and prefills take tall tiles."""

    def __init__(
        self, batch: PagedBatch, heads: Heads, upload: Callable[[Tensor], Tensor], multiprocessors: int
    ) -> None:
        self._heads = heads
        self._padded_dim = max(_SMALLEST_DOT, _padded(heads.dim))
        self._prefill_rows = min(_PREFILL_ROWS, max(_SMALLEST_DOT, _MOST_TILE_SUMS // self._padded_dim))
        self.tasks = _tasks(batch, heads, self._prefill_rows)
        self._decode_count, self._prefill_count = map(len, self.tasks)
        longest = batch.page_table.shape[1] * PAGE  # Not the lengths, which a replayed plan would outlive.
        to_fill_card = _PROGRAMS_PER_SM * multiprocessors // max(1, self._decode_count * heads.kv)
        self.splits = max(1, min(_MAX_SPLITS, to_fill_card, longest // _KEYS_PER_SPLIT))
        joined, sizes = _joined(self.tasks, batch)
        self.memory = upload(joined)
        self._decodes, self._prefills, self._slots, *self._layout = self.memory.split_with_sizes(sizes)
        self._table_stride = batch.page_table.shape[1]

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor, cache: KvCache) -> Tensor:
        return self._rotate(qkv, rotation, self._heads.kv, cache)

    def rotate(self, queries: Tensor, rotation: Tensor) -> Tensor:
        return self._rotate(queries, rotation, 0, KvCache(queries, queries))

    def _rotate(self, qkv: Tensor, rotation: Tensor, kv_heads: int, cache: KvCache) -> Tensor:
        heads = self._heads
        queries = qkv.new_empty(len(qkv), heads.query_width)
        elementwise.rotate_and_store[(len(qkv),)](
            qkv, rotation, self._slots, queries, cache.keys, cache.values,
            HEADS=heads.query, PADDED_HEADS=_padded(heads.query), KV_HEADS=kv_heads,
            PADDED_KV_HEADS=_padded(heads.kv), DIM=heads.dim, PADDED_DIM=self._padded_dim,
            ROTATED=heads.rotated_dim, INTERLEAVED=heads.interleaved, PAGE=PAGE,
        )  # fmt: skip
        return queries

    def attend(self, queries: Tensor, cache: KvCache) -> Tensor:
        heads = self._heads
        out = torch.empty_like(queries)
        decode_rows = max(_SMALLEST_DOT, _padded(heads.group))
        if self._prefill_count:
            self._launch(queries, cache, out, out, self._prefills, self._prefill_count, self._prefill_rows, 1)
        if self._decode_count and self.splits == 1:
            self._launch(queries, cache, out, out, self._decodes, self._decode_count, decode_rows, 1)
        elif self._decode_count:
            shape = (self._decode_count, heads.query, self.splits)
            log_totals = queries.new_empty(shape, dtype=torch.float32)
            partials = log_totals.new_empty((*shape, heads.dim))
            self._launch(queries, cache, partials, log_totals, self._decodes, shape[0], decode_rows, self.splits)
            attention.merge_splits[shape[:2]](
                partials, log_totals, out, self._decodes, self._layout[0], self.splits,
                HEADS=heads.query, DIM=heads.dim, PADDED_DIM=self._padded_dim, MAX_SPLITS=_MAX_SPLITS,
            )  # fmt: skip
        return out

    def _launch(
        self, queries: Tensor, cache: KvCache, out: Tensor, log_totals: Tensor, tasks: Tensor, count: int,
        rows: int, splits: int,
    ) -> None:  # fmt: skip
        heads = self._heads
        row_bytes = self._padded_dim * queries.element_size()
        keys = min(64, max(_SMALLEST_DOT, _MOST_KEY_BYTES // row_bytes))
        attention.attend[count, heads.kv, splits](
            queries, cache.keys, cache.values, out, log_totals, tasks, *self._layout,
            self._table_stride, heads.score_scale * math.log2(math.e),
            KV_HEADS=heads.kv, GROUP=heads.group, DIM=heads.dim, PADDED_DIM=self._padded_dim, PAGE=PAGE,
            ROWS=rows, KEYS=keys, SPLIT=splits > 1, num_warps=4, num_stages=2,
        )  # fmt: skip


class TritonKernels(ReferenceKernels):
    """The Triton backend. On a CPU device it needs TRITON_INTERPRET=1, and plans as if for a small card."""

    name = "triton"
    replays = True
    _activations = ACTIVATIONS | {"swiglu": lambda x: _glu(x, gelu=False), "geglu": lambda x: _glu(x, gelu=True)}
    _linear = TritonLinear

    def __init__(self, device: torch.device, dtype: torch.dtype, int8: bool = False) -> None:
        super().__init__(device, dtype, int8)
        on_gpu = device.type == "cuda"
        self._multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 16

    def expert_bank(self, experts: Iterable[ExpertWeights], count: int, activation: Activation) -> ExpertBank:
        gate_up = StackBuilder(count, self.device, self.dtype)
        down = StackBuilder(count, self.device, self.dtype)
        for number, expert in enumerate(experts):
            gate_up.add(number, self._rounded(expert.gate_up))
            down.add(number, self._rounded(expert.down))
        return expert_bank.TritonExperts(gate_up.build(), down.build(), activation)

    def route(self, logits: Tensor, top_k: int, normalize: bool) -> Routing:
        return expert_bank.route(logits, top_k, normalize)

    def adapter_bank(self, num_adapters: int, max_resident: int) -> AdapterBank:
        return TritonBank(self, num_adapters, max_resident)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        size = x.shape[1]
        elementwise.rms_norm[(len(x),)](
            x, weight, out, eps, SIZE=size, PADDED_SIZE=_padded(size), num_warps=4 if size <= 2048 else 8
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
            PADDED_HEADS=_padded(heads),
            DIM=dim,
            PADDED_DIM=_padded(dim),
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
        return TritonAttention(batch, heads, self.upload, self._multiprocessors)

    def replan(self, planned: PagedAttention, batch: PagedBatch) -> None:
        assert isinstance(planned, TritonAttention)
        planned.memory.copy_(self.upload(_joined(planned.tasks, batch)[0]))
