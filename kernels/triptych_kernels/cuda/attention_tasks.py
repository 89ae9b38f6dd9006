"""Divides a step's attention into tasks of about equal work.

A *row* is a token and one query head of a KV head's group, and a *tile* is some rows of one sequence. A tile that sees
far more than its share of the step's keys is split along them, so a long context neither waits for one multiprocessor
nor holds up its batch.
"""

from typing import NamedTuple

import numpy as np

from triptych_kernels.paged_batch import PAGE, Integers, PagedBatch, padded

MAX_SPLITS = 64
_KEYS_PER_SPLIT = 64  # With fewer, merging costs more than splitting gains.


class Task(NamedTuple):
    """The columns of a table of tasks. A row of zeros is no task."""

    start: Integers  # The sequence's first token in the batch.
    tokens: Integers  # Of the sequence.
    first_row: Integers  # Counted within the sequence.
    table_start: Integers  # Where its pages are listed, in the flattened page table.
    first_key: Integers  # At the start of a page.
    end_key: Integers
    splits: Integers  # Of its tile.
    part: Integers  # The place of its partial result, if there are several. A tile's are neighbours.


class Tasks(NamedTuple):
    """Two tables of `Task`."""

    attends: Integers
    merges: Integers  # The first task of each tile that is split.

    def for_any_keys(self, num_tiles: int, places: int) -> "Tasks":
        """Padded to the most that so many tiles can have, so that a CUDA graph can replay the launches."""
        most_tasks = min(num_tiles * MAX_SPLITS, num_tiles + places)
        return Tasks(padded(self.attends, most_tasks, 0), padded(self.merges, min(num_tiles, places // 2), 0))


def divide(batch: PagedBatch, sequences: Integers, group: int, rows: int, keys: int, places: int) -> Tasks:
    """The tasks of these sequences, longest first, for a card that runs `places` of them at once.

    A tile has `rows` rows, and a split a multiple of `keys` keys. Every `part` of a split tile is below `places`.
    """
    starts = batch.query_starts[sequences]
    counts = batch.query_starts[sequences + 1] - starts
    owners, tile_numbers = _spread(-(-counts * group // rows))
    start = starts[owners]
    tokens = counts[owners]
    first_row = tile_numbers * rows
    first_key = batch.first_keys[start + first_row // group] // PAGE * PAGE
    end_key = batch.end_keys[start + np.minimum((first_row + rows - 1) // group, tokens - 1)]

    lengths = end_key - first_key
    split_lengths = -(-lengths // (_apportioned(lengths, places) * keys)) * keys
    splits = -(-lengths // split_lengths)
    table_start = sequences[owners] * batch.page_table.shape[1]
    tiles = Task(start, tokens, first_row, table_start, first_key, end_key, splits, part=splits)

    order = np.argsort(-lengths, kind="stable")
    ranks, split_numbers = _spread(splits[order])
    table = np.array(tiles, np.int32)[:, order[ranks]]
    tasks = Task(*table)  # Views of it.
    own_lengths = split_lengths[order[ranks]]
    tasks.first_key[:] += split_numbers * own_lengths
    tasks.end_key[:] = np.minimum(tasks.end_key, tasks.first_key + own_lengths)
    tasks.part[:] = np.arange(len(ranks))
    return Tasks(table.T, table.T[(split_numbers == 0) & (tasks.splits > 1)])


def _apportioned(lengths: Integers, places: int) -> Integers:
    """Each tile's whole places, and at least one. Any that are left go to the tiles whose splits are longest."""
    share = max(_KEYS_PER_SPLIT, -(-int(lengths.sum()) // places))
    counts = np.maximum(lengths // share, 1)
    if share > _KEYS_PER_SPLIT and (spare := places - int(counts.sum())) > 0:
        counts[np.argsort(-lengths / counts, kind="stable")[:spare]] += 1
    return np.minimum(counts, MAX_SPLITS)


def _spread(counts: Integers) -> tuple[Integers, Integers]:
    """For items that have so many pieces each: every piece's item, and its number within that."""
    items = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return items, np.arange(len(items), dtype=np.int32) - (counts.cumsum(dtype=np.int32) - counts)[items]
