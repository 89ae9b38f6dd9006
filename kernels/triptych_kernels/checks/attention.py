"""Checks of a decoder's attention over a paged cache, and of a tower's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.checks.check import Check, Draw, replayed
from triptych_kernels.interface import Heads, Kernels, KvCache, PagedAttention, Run
from triptych_kernels.paged_batch import PAGE, Integers, PagedBatch

_LONG_CONTEXT = 600  # A card splits so many keys among several programs.
_PREFILL_TOKENS = 37
_IMAGE = range(3, 20)  # The first sequence's tokens that may attend both ways.


@dataclass(frozen=True)
class AttentionCheck(Check):
    """A step of prefills and decodes, and then one of decodes alone, which a backend may replay."""

    kernel = "attention"
    caches = True

    heads: Heads
    window: int | None = None
    two_way: bool = False
    context: int = _LONG_CONTEXT  # Of the longest sequence, beyond any window.

    def __str__(self) -> str:
        window = f", window of {self.window}" if self.window else ""
        context = f", context of {self.context}" if self.context != _LONG_CONTEXT else ""
        return _describe(self.heads) + window + ", two-way images" * self.two_way + context

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        draw = Draw()
        cached = [0, 3, (self.window or 50) - 2, self.context + (self.window or 0)]
        new = [_PREFILL_TOKENS, 1, 9, 1]
        ends = [before + count for before, count in zip(cached, new, strict=True)]
        cache, tables = filled_cache(kernels, self.heads, draw, cached, room=_PREFILL_TOKENS + 1)

        batch = self._batch(cached, new, tables)
        plan = kernels.plan(self._windowed(batch.two_way([_IMAGE] if self.two_way else [])), self.heads)
        qkv, rotation = self._inputs(kernels, draw, sum(new))
        yield plan.rotate(qkv[:, : self.heads.query_width].contiguous(), rotation)
        yield _attend(plan, qkv, rotation, cache)

        decodes = self._windowed(self._batch(ends, [1] * len(ends), tables))
        qkv, rotation = self._inputs(kernels, draw, len(ends))
        if kernels.replays:
            first_keys = np.zeros_like(decodes.first_keys)
            idle = replace(decodes, slots=first_keys - 1, first_keys=first_keys, end_keys=first_keys + 1)
            plan = kernels.plan(idle, self.heads)
            work = partial(_attend, plan, qkv, rotation, cache)
            yield replayed(kernels.device, work, partial(kernels.replan, plan, decodes))
        else:
            yield _attend(kernels.plan(decodes, self.heads), qkv, rotation, cache)

    def _batch(self, cached: Sequence[int], new: Sequence[int], tables: Sequence[Integers]) -> PagedBatch:
        return PagedBatch.build(list(zip(cached, new, (table.tolist() for table in tables), strict=True)), PAGE)

    def _windowed(self, batch: PagedBatch) -> PagedBatch:
        return batch.windowed(self.window) if self.window else batch

    def _inputs(self, kernels: Kernels, draw: Draw, tokens: int) -> tuple[Tensor, Tensor]:
        qkv = draw.normal(tokens, self.heads.qkv_width)
        qkv[:, : self.heads.query_width] = _queries(draw, tokens, self.heads)
        return kernels.place(qkv), draw.rotation(tokens, self.heads.rotated_dim).to(kernels.device)


@dataclass(frozen=True)
class CrossAttentionCheck(Check):
    kernel = "cross-attention"
    caches = True

    heads: Heads

    def __str__(self) -> str:
        return _describe(self.heads)

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        draw = Draw()
        cache, (pages,) = filled_cache(kernels, self.heads, draw, [_LONG_CONTEXT], room=0)
        views = [(1, range(_LONG_CONTEXT), pages), (20, range(37, 150), pages), (1, range(15, 16), pages)]
        queries = _queries(draw, sum(tokens for tokens, _, _ in views), self.heads)
        yield kernels.plan(PagedBatch.of_views(views), self.heads).attend(kernels.place(queries), cache)
        yield kernels.stored_keys(cache, torch.from_numpy(pages[:2]).long().to(kernels.device), self.heads.kv - 1)


@dataclass(frozen=True)
class DenseAttentionCheck(Check):
    kernel = "encoder attention"
    multiplies = True

    heads: Heads
    rotated: bool = False

    def __str__(self) -> str:
        return _describe(self.heads) + ", rotary" * self.rotated

    def run(self, kernels: Kernels) -> Iterator[Tensor]:
        draw = Draw()
        runs = [Run(21), Run(21), Run(40, padding=23), Run(530)]  # A CPU rounds only a run as long as the last.
        tokens = sum(run.tokens for run in runs)
        rotation = draw.rotation(tokens, self.heads.rotated_dim).to(kernels.device) if self.rotated else None
        yield kernels.plan_dense(runs, self.heads)(kernels.place(draw.normal(tokens, self.heads.qkv_width)), rotation)


def filled_cache(
    kernels: Kernels, heads: Heads, draw: Draw, lengths: Sequence[int], room: int
) -> tuple[KvCache, list[Integers]]:
    """Sequences' keys and values, and the shuffled pages of each, with `room` more slots. Unwritten slots hold NaN."""
    counts = [-(-(length + room) // PAGE) for length in lengths]
    tables = [table.int().numpy() for table in draw.shuffled(sum(counts)).split_with_sizes(counts)]
    cache = kernels.new_cache(sum(counts), heads)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    if kernels.kv_dtype == torch.float8_e4m3fn:
        cache = replace(cache, key_scale=0.5, value_scale=0.25)
    slots = [(table[:, None] * PAGE + np.arange(PAGE, dtype=np.int32)).ravel() for table in tables]
    written = np.concatenate([own[:length] for own, length in zip(slots, lengths, strict=True)])
    kernels.store(kernels.place(draw.normal(len(written), 2 * heads.kv * heads.dim)), written, cache)
    return cache, tables


def _attend(plan: PagedAttention, qkv: Tensor, rotation: Tensor, cache: KvCache) -> Tensor:
    return plan.attend(plan.rotate_and_store(qkv, rotation, cache), cache)


def _queries(draw: Draw, tokens: int, heads: Heads) -> Tensor:
    """Their scores are of size 1, whatever the heads' scale."""
    return draw.normal(tokens, heads.query_width, scale=heads.dim**-0.5 / heads.score_scale)


def _describe(heads: Heads) -> str:
    shape = f"{heads.query} heads of {heads.dim}" + f", {heads.kv} KV" * (heads.group > 1)
    return (
        shape + f", {heads.rotated_dim} rotated" * (heads.rotated_dim < heads.dim) + ", interleaved" * heads.interleaved
    )
