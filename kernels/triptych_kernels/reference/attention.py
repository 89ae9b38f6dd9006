"""Attention in plain PyTorch. It also serves cards that Triton does not, so its memory and launches are bounded."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triptych_kernels.interface import Heads, KvCache, Run
from triptych_kernels.paged_batch import PAGE, Integers, PagedBatch

_MASK_SIZE = 1 << 24  # Tokens times keys, in one call for a prefill.
_GATHERED_VALUES = 1 << 25  # Of the keys that one call copies, unless a single head of one sequence has more.
_SHORT_CONTEXT = 512  # Padding up to this many keys costs less than another call.
_ROTATED_AT_ONCE = 4096  # Tokens. Their copies in float32 would otherwise be half of a large image's memory.

RotateHeads = Callable[[Tensor, Tensor, Heads], tuple[Tensor, Tensor]]


def split_heads(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    """Queries, keys and values as [..., heads, head_dim] views."""
    return qkv.unflatten(-1, (-1, heads.dim)).split_with_sizes([heads.query, heads.kv, heads.kv], dim=-2)


def _rotate(x: Tensor, rotation: Tensor, heads: Heads) -> Tensor:
    if len(x) > _ROTATED_AT_ONCE:
        pieces = zip(x.split(_ROTATED_AT_ONCE), rotation.split(_ROTATED_AT_ONCE), strict=True)
        return torch.cat([_rotate(*piece, heads) for piece in pieces])
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    shape, pair_axis = ((-1, 2), -1) if heads.interleaved else ((2, -1), -2)
    first, second = x[..., : heads.rotated_dim].float().unflatten(-1, shape).unbind(pair_axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_axis).flatten(-2).to(x.dtype)
    return turned if heads.rotated_dim == heads.dim else torch.cat([turned, x[..., heads.rotated_dim :]], dim=-1)


def rotate_heads(qkv: Tensor, rotation: Tensor, heads: Heads) -> tuple[Tensor, Tensor]:
    """The rotated queries and keys, as [tokens, heads, head_dim] each."""
    both = _rotate(qkv.unflatten(1, (-1, heads.dim))[:, : heads.query + heads.kv], rotation, heads)
    return both[:, : heads.query], both[:, heads.query :]


def write(home: Tensor, slots: Tensor, x: Tensor, scale: float) -> None:
    """Stores [tokens, kv_heads, head_dim] in a cache's keys or values."""
    if home.dtype != x.dtype:
        limits = torch.finfo(home.dtype)
        x = (x.float() / scale).clamp(limits.min, limits.max).to(home.dtype)
    home[slots // PAGE, :, slots % PAGE] = x


def _read(home: Tensor, lines: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """These lines of a cache's keys or values, where a line is one head of one slot."""
    x = home.flatten(0, 2)[lines].to(dtype)
    return x if scale == 1 else x * scale


def dense_attention(
    runs: Sequence[Run], heads: Heads, rotate: RotateHeads, qkv: Tensor, rotation: Tensor | None = None
) -> Tensor:
    """Neighbouring runs of one shape share a call."""
    queries, keys, values = split_heads(qkv, heads)
    if rotation is not None:
        queries, keys = rotate(qkv, rotation, heads)
    attend = functools.partial(
        functional.scaled_dot_product_attention, scale=heads.score_scale, enable_gqa=heads.group > 1
    )
    out = queries.new_empty(queries.shape)
    end = 0
    for run, alike in itertools.groupby(runs):
        start, end = end, end + run.tokens * len([*alike])
        real = run.tokens - run.padding
        q, k, v, mixed = (
            x[start:end].unflatten(0, (-1, run.tokens)).transpose(1, 2) for x in (queries, keys, values, out)
        )
        mixed[:, :, :real] = attend(q[:, :, :real], k, v)
        if run.padding:
            mixed[:, :, real:] = attend(q[:, :, real:], k[:, :, :real], v[:, :, :real])
    return out.flatten(1)


class _Call(NamedTuple):
    """One call of torch's attention: several decodes, or some tokens of one prefill."""

    rows: Tensor  # [sequences, tokens]
    lines: Tensor  # [sequences, keys]: each key's line for the first KV head. Padding repeats a key that is seen.
    first_keys: Tensor  # [sequences, tokens, 1], counted within `lines`.
    end_keys: Tensor


class ReferenceAttention:
    """Paged attention that gathers the keys and values, and attends to the copy.

    No call has `enable_gqa`, since beside a mask that makes torch build every score in float32.
    """

    def __init__(self, batch: PagedBatch, heads: Heads, upload: Callable[[Tensor], Tensor]) -> None:
        self._heads = heads
        self._upload = upload
        self._slots = upload(torch.from_numpy(batch.slots).long())
        self._head_offsets = upload(torch.arange(heads.kv, dtype=torch.int32)[:, None] * PAGE)
        self._calls = [self._call(batch, *each) for each in (*_decode_groups(batch, heads), *_prefill_pieces(batch))]

    def rotate_and_store(self, qkv: Tensor, rotation: Tensor, cache: KvCache) -> Tensor:
        queries, keys = rotate_heads(qkv, rotation, self._heads)
        write(cache.keys, self._slots, keys, cache.key_scale)
        write(cache.values, self._slots, split_heads(qkv, self._heads)[2], cache.value_scale)
        return queries.flatten(1).contiguous()

    def rotate(self, queries: Tensor, rotation: Tensor) -> Tensor:
        return _rotate(queries.unflatten(1, (-1, self._heads.dim)), rotation, self._heads).flatten(1)

    def attend(self, queries: Tensor, cache: KvCache) -> Tensor:
        out = torch.empty_like(queries)
        for call in self._calls:
            out[call.rows] = self._attend(call, queries[call.rows], cache)
        return out

    def _attend(self, call: _Call, queries: Tensor, cache: KvCache) -> Tensor:
        """[sequences, tokens, heads * head_dim] in and out."""
        heads = self._heads
        by_head = queries.unflatten(2, (heads.kv, heads.group, heads.dim))
        at_once = max(1, _GATHERED_VALUES // (call.lines.shape[1] * heads.dim))
        if at_once >= heads.kv:
            return self._attend_heads(call, by_head, self._head_offsets, cache).reshape(queries.shape)
        pieces = zip(by_head.split(at_once, 2), self._head_offsets.split(at_once), strict=True)
        return torch.cat([self._attend_heads(call, *piece, cache) for piece in pieces], 2).flatten(2)

    def _attend_heads(self, call: _Call, queries: Tensor, head_offsets: Tensor, cache: KvCache) -> Tensor:
        """[sequences, tokens, KV heads, group, head_dim] in and out, for the KV heads that have these offsets."""
        heads = self._heads
        lines = call.lines[:, None] + head_offsets
        keys = _read(cache.keys, lines, cache.key_scale, queries.dtype)  # [sequences, kv_heads, keys, head_dim]
        values = _read(cache.values, lines, cache.value_scale, queries.dtype)
        numbers = torch.arange(lines.shape[2], device=lines.device, dtype=torch.int32)
        visible = ((call.first_keys <= numbers) & (numbers < call.end_keys))[:, None]
        attend = functools.partial(functional.scaled_dot_product_attention, attn_mask=visible, scale=heads.score_scale)
        if queries.shape[1] == 1:  # A group's heads pass for tokens, so each key is read once.
            return attend(queries[:, 0], keys, values)[:, None]
        # Or they pass for a batch. With keys that are broadcast over heads, torch's fused kernel misreads the mask.
        keys, values = (each.expand(heads.group, -1, -1, -1) for each in (keys, values))
        return attend(queries[0].permute(2, 1, 0, 3), keys, values).permute(2, 1, 0, 3)[None]

    def _call(self, batch: PagedBatch, sequences: Integers, rows: Integers) -> _Call:
        """No slot is read that none of `rows` sees, since it may hold NaN."""
        first_keys = batch.first_keys[rows]
        end_keys = batch.end_keys[rows]
        firsts = first_keys[:, :1]
        ends = end_keys[:, -1:]
        width = -(-int((ends - firsts).max()) // PAGE) * PAGE  # Fused attention wants its mask aligned.
        tables = self._upload(torch.from_numpy(batch.page_table[sequences]))
        bounds = self._upload(torch.from_numpy(np.stack([rows, first_keys, end_keys], dtype=np.int32)))
        numbers = torch.arange(width, device=bounds.device, dtype=torch.int32)
        first = bounds[1, :, :1]
        keys = torch.minimum(first + numbers, bounds[2, :, -1:] - 1)
        lines = tables.gather(1, (keys // PAGE).long()) * (self._heads.kv * PAGE) + keys % PAGE
        return _Call(bounds[0], lines, (bounds[1] - first)[..., None], (bounds[2] - first)[..., None])


def _decode_groups(batch: PagedBatch, heads: Heads) -> Iterator[tuple[Integers, Integers]]:
    """The sequences of one token and their rows. A group is padded to its longest, so it has those of like length."""
    sequences = np.flatnonzero(np.diff(batch.query_starts) == 1).astype(np.int32)
    rows = batch.query_starts[sequences]
    lengths = batch.end_keys[rows] - batch.first_keys[rows]
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        longest = int(lengths[left[0]])
        alike = len(left) if longest <= _SHORT_CONTEXT else np.count_nonzero(4 * lengths[left] > longest)
        count = min(alike, max(1, _GATHERED_VALUES // (longest * heads.kv * heads.dim)))
        yield sequences[left[:count]], rows[left[:count], None]
        left = left[count:]


def _prefill_pieces(batch: PagedBatch) -> Iterator[tuple[Integers, Integers]]:
    """Each longer sequence and its rows, in pieces whose masks have at most _MASK_SIZE elements."""
    for sequence in np.flatnonzero(np.diff(batch.query_starts) > 1):
        start, end = batch.query_starts[sequence : sequence + 2].tolist()
        height = max(1, _MASK_SIZE // int(batch.end_keys[end - 1] - batch.first_keys[start]))
        for first in range(start, end, height):
            yield np.array([sequence]), np.arange(first, min(first + height, end), dtype=np.int32)[None]
