"""Where a step's tokens sit in the paged KV cache, and which keys each of them sees."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

PAGE = 16
"""Tokens in a page of the KV cache. A scheduler's block is a whole number of pages."""

Integers = NDArray[np.int32]


@dataclass(frozen=True)
class PagedBatch:
    """Each token sees one range of its sequence's keys: that covers causal, windowed, two-way and cross-attention.

    From one token of a sequence to the next, neither end of the range moves back. A page that no token sees is never
    read, so its entry in the table may be any number.
    """

    query_starts: Integers  # [sequences + 1]: sequence i owns rows query_starts[i]:query_starts[i + 1]
    page_table: Integers  # [sequences, most pages]
    slots: Integers  # [tokens]: page * PAGE + offset, where each new token's key and value go
    first_keys: Integers  # [tokens], counted from the start of the sequence's first page
    end_keys: Integers  # [tokens]

    @classmethod
    def build(cls, sequences: Sequence[tuple[int, int, Sequence[int]]], block_size: int) -> Self:
        """Lays out causal attention, for sequences given as (tokens already cached, new tokens, blocks)."""
        cached, new, blocks = zip(*sequences, strict=True)
        page_table = pages_of(_table(blocks), block_size)
        query_starts = np.cumsum((0, *new), dtype=np.int32)
        owners = np.repeat(np.arange(len(sequences)), new)
        row_to_key = np.array(cached, np.int32) - query_starts[:-1]
        own_keys = np.arange(query_starts[-1], dtype=np.int32) + row_to_key[owners]
        slots = page_table[owners, own_keys // PAGE] * PAGE + own_keys % PAGE
        return cls(query_starts, page_table, slots, np.zeros_like(own_keys), own_keys + 1)

    @classmethod
    def of_views(cls, views: Sequence[tuple[int, range, Integers]]) -> Self:
        """Lays out attention to ranges of keys, given as (tokens, the keys that they see, all the keys' pages)."""
        counts = [tokens for tokens, _, _ in views]
        page_table = _table([pages[keys.start // PAGE : -(-keys.stop // PAGE)] for _, keys, pages in views])
        first_keys = np.array([keys.start % PAGE for _, keys, _ in views], np.int32)
        end_keys = first_keys + np.array([len(keys) for _, keys, _ in views], np.int32)
        query_starts = np.cumsum((0, *counts), dtype=np.int32)
        return cls(query_starts, page_table, np.empty(0, np.int32), first_keys.repeat(counts), end_keys.repeat(counts))

    def two_way(self, row_ranges: Iterable[range]) -> Self:
        """The same causal batch, in which the tokens of each range of rows also see the later ones of that range."""
        end_keys = self.end_keys.copy()
        for rows in row_ranges:
            end_keys[rows.start : rows.stop] = end_keys[rows.stop - 1]
        return replace(self, end_keys=end_keys)

    def windowed(self, num_tokens: int) -> Self:
        """The same batch of self-attention, in which a token looks back over only that many keys, its own included."""
        row_ends = self.query_starts[1:]
        row_to_key = (self.end_keys[row_ends - 1] - row_ends).repeat(np.diff(self.query_starts))
        own_keys = np.arange(len(row_to_key), dtype=np.int32) + row_to_key
        return replace(self, first_keys=np.maximum(0, own_keys + 1 - num_tokens))

    def only(self, rows: NDArray[np.int64]) -> Self:
        """The same batch with only these rows, which ascend. A sequence that has none of them is left out."""
        starts = np.searchsorted(rows, self.query_starts).astype(np.int32)
        return replace(
            self,
            query_starts=np.unique(starts),
            page_table=self.page_table[np.diff(starts) > 0],
            slots=self.slots[rows],
            first_keys=self.first_keys[rows],
            end_keys=self.end_keys[rows],
        )

    def as_decodes(self, count: int) -> Self:
        """The same batch with each token as a sequence of its own.

        It is padded to `count` tokens, with some that read one key and store nothing.
        """
        page_table = self.page_table.repeat(self.query_starts[1:] - self.query_starts[:-1], axis=0)
        return replace(
            self,
            query_starts=np.arange(count + 1, dtype=np.int32),
            page_table=padded(page_table, count, 0),
            slots=padded(self.slots, count, -1),
            first_keys=padded(self.first_keys, count, 0),
            end_keys=padded(self.end_keys, count, 1),
        )

    def with_table_width(self, pages: int) -> Self:
        return replace(self, page_table=np.pad(self.page_table, ((0, 0), (0, pages - self.page_table.shape[1]))))


def padded(array: NDArray[Any], length: int, fill: int) -> NDArray[Any]:
    """The array with that length of its first axis. `np.pad` would take ten times as long, while a card waits."""
    if len(array) == length:
        return array
    longer = np.full((length, *array.shape[1:]), fill, array.dtype)
    longer[: len(array)] = array
    return longer


def _table(rows: Sequence[Sequence[int] | Integers]) -> Integers:
    table = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for row, ids in zip(table, rows, strict=True):
        row[: len(ids)] = ids
    return table


def pages_of(blocks: Integers, block_size: int) -> Integers:
    """The pages of each block, in place of the blocks along the last axis."""
    if (pages_per_block := block_size // PAGE) == 1:
        return blocks
    pages = blocks[..., None] * pages_per_block + np.arange(pages_per_block, dtype=np.int32)
    return pages.reshape(*blocks.shape[:-1], -1).astype(np.int32)
