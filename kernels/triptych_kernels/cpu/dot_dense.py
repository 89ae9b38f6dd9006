"""A tower's attention on rounded operands, planned for a batch."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.cpu import dot_attention
from triptych_kernels.cpu.dot_attention import CHUNK, MOST_DIM, tile_words
from triptych_kernels.cpu.dot_choice import require_close
from triptych_kernels.cpu.dots import Dot
from triptych_kernels.cpu.memory import activations
from triptych_kernels.cpu.native_op import NativeOp
from triptych_kernels.cpu.paged import CpuAttention, CpuDenseAttention
from triptych_kernels.cpu.weight_tiles import SPAN
from triptych_kernels.interface import DenseAttention, Heads, Run
from triptych_kernels.paged_batch import PAGE, PagedBatch
from triptych_kernels.reference import ReferenceKernels

# With fewer of either, rounding would cost about what it saves.
FEWEST_TOKENS = 512
FEWEST_DIM = 64
_TOLERANCE = 0.06  # Of a row's norm, on random numbers. Rounding itself gives a third of that.


def plan_rounded(runs: Sequence[Run], heads: Heads, threads: int, dot: Dot) -> DenseAttention:
    """Each run is rounded or not by its own length, so its result does not depend on the batch."""
    if not FEWEST_DIM <= heads.dim <= MOST_DIM:
        return CpuDenseAttention(runs, heads, threads)
    _check(dot, heads.dim)  # A service's first plan, however short its runs, thus compiles it.
    parts: list[DenseAttention] = []
    lengths: list[int] = []
    for is_long, group in itertools.groupby(runs, lambda run: run.tokens >= FEWEST_TOKENS):
        own = list(group)
        parts.append(RoundedAttention(own, heads, threads, dot) if is_long else CpuDenseAttention(own, heads, threads))
        lengths.append(sum(run.tokens for run in own))
    return parts[0] if len(parts) == 1 else functools.partial(_in_parts, parts, lengths)


@functools.cache
def _check(dot: Dot, dim: int) -> None:
    """Raises CannotLoad unless it agrees with plain arithmetic."""
    runs, heads = [Run(CHUNK + SPAN + 1)], Heads(1, 1, dim)
    qkv = torch.randn(runs[0].tokens, heads.qkv_width, generator=torch.Generator().manual_seed(0))
    expected = ReferenceKernels(qkv.device, qkv.dtype).plan_dense(runs, heads)(qkv)
    require_close(RoundedAttention(runs, heads, 1, dot)(qkv), expected, _TOLERANCE, dot)


def _in_parts(parts: list[DenseAttention], lengths: list[int], qkv: Tensor, rotation: Tensor | None = None) -> Tensor:
    rotations = [None] * len(parts) if rotation is None else rotation.split_with_sizes(lengths)
    pieces = zip(parts, qkv.split_with_sizes(lengths), rotations, strict=True)
    return torch.cat([part(own_qkv, own_rotation) for part, own_qkv, own_rotation in pieces])


class RoundedAttention:
    """A `DenseAttention` that takes one run at a time."""

    def __init__(self, runs: Sequence[Run], heads: Heads, threads: int, dot: Dot) -> None:
        self._runs = runs
        self._heads = heads
        self._dot = dot
        tokens = sum(run.tokens for run in runs)
        batch = PagedBatch.build([(0, tokens, range(-(-tokens // PAGE)))], PAGE)
        keys_as_queries = dataclasses.replace(heads, query=heads.query + heads.kv)
        self._rotate = CpuAttention(batch, keys_as_queries, threads).rotate

    def __call__(self, qkv: Tensor, rotation: Tensor | None = None) -> Tensor:
        rotated = qkv if rotation is None else self._rotate(qkv, rotation)
        out = torch.from_numpy(activations(len(qkv), self._heads.query_width))
        lengths = [run.tokens for run in self._runs]
        for run, *own in zip(
            self._runs, *(each.split_with_sizes(lengths) for each in (rotated, qkv, out)), strict=True
        ):
            self._attend(run, *own)
        return out

    def _attend(self, run: Run, rotated: Tensor, qkv: Tensor, out: Tensor) -> None:
        heads, dot = self._heads, self._dot
        key_words = tile_words(dot, CHUNK, heads.dim)
        blocks = activations(heads.kv * -(-run.tokens // CHUNK), key_words + tile_words(dot, heads.dim, CHUNK))
        mean_keys = rotated.numpy()[:, heads.query_width :][:, : heads.kv * heads.dim].mean(0)
        addresses = blocks.ctypes.data, mean_keys.ctypes.data
        shape = heads.query, heads.kv, heads.dim, rotated.shape[1], run.padding, key_words, blocks.shape[1]
        record = np.array([(*addresses, *shape, heads.score_scale * math.log2(math.e))], dot_attention.RUN)
        widths = rotated.shape[1], heads.query_width
        NativeOp(dot_attention.round_task(dot), record, widths, len(blocks))(rotated, qkv, out)
        tasks = heads.query * -(-run.tokens // SPAN)
        NativeOp(dot_attention.attend_task(dot), record, widths, tasks)(rotated, qkv, out)
