"""The repetition, presence and frequency penalties, for all of a step's sequences at once.

The tokens that they fall on stay on the device, so a step uploads only one new token for each sequence.
"""

import itertools
from array import array
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from triptych_kernels import Kernels
from triptych_kernels.sampling.rows import beside
from triptych_llm.request import SamplingParams

_LEAST_ROOM = 256  # Entries of a region beyond those that its sequence has.
_LEAST_CAPACITY = 1 << 14
_FIRST_ENTRY, _NUM_ENTRIES = 1, 2  # Columns of PenaltyRows.


class Penalties:
    """One sequence's penalties, and its entries: each token that they fall on, with how often it has been sampled."""

    def __init__(self, params: SamplingParams, prompt_token_ids: Sequence[int]) -> None:
        strengths = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        self.row = array("d", (0, 0, 0, *strengths))  # Its own of PenaltyRows, without the first column's value.
        self.entries = array("i")  # In pairs.
        self.table: _Table | None = None  # That which has a copy of them,
        self.start = 0  # from this entry on,
        self.room = 0  # with room for so many.
        self._places: dict[int, int] = {}
        self._unread_prompt = prompt_token_ids if params.repetition_penalty != 1 else ()

    @staticmethod
    def are_asked_by(params: SamplingParams) -> bool:
        return bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)

    def count(self, token_id: int) -> None:
        """Call it at most once after each step that penalized this sequence."""
        place = self._places.setdefault(token_id, len(self._places))
        if 2 * place == len(self.entries):
            self.entries.extend((token_id, 0))
            self.row[_NUM_ENTRIES] = place + 1
        count = self.entries[2 * place + 1] + 1
        self.entries[2 * place + 1] = count
        if self.table and place < self.room:
            self.table.changes += self.start + place, token_id, count
        else:
            self.table = None  # Its next step gives it a larger region.

    def read_prompt(self, vocab_size: int) -> None:
        """The first call takes in the prompt, less its tokens that are only inputs."""
        new = [token_id for token_id in set(self._unread_prompt).difference(self._places) if token_id < vocab_size]
        self._places.update(zip(new, itertools.count(len(self._places))))
        self.entries.frombytes(np.array([new, [0] * len(new)], np.int32).T.tobytes())
        self.row[_NUM_ENTRIES] = len(self._places)
        self._unread_prompt = ()

    @property
    def wanted_room(self) -> int:
        return len(self._places) + max(_LEAST_ROOM, len(self._places) // 2)

    def move_to(self, table: "_Table", start: int) -> None:
        self.table = table
        self.start = start
        self.row[_FIRST_ENTRY] = start
        self.room = self.wanted_room


class _Table:
    """Sequences' entries on the device, each one's in a region of its own. No region is used twice."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.entries = torch.empty(capacity, 2, dtype=torch.int32, device=device)
        self.num_free = capacity
        self.changes: list[int] = []  # That the device lacks, in threes: a place, a token id and a count.

    def add(self, newcomers: Sequence[Penalties]) -> None:
        """Uploads their entries, to neighbouring regions. There must be room."""
        *offsets, size = 0, *itertools.accumulate(each.wanted_room for each in newcomers)
        entries = np.zeros(2 * size, np.int32)
        for each, offset in zip(newcomers, offsets, strict=True):
            entries[2 * offset :][: len(each.entries)] = each.entries
        self.entries[self.num_free - size : self.num_free] = beside(self.entries, entries.reshape(-1, 2), np.int32)
        self.num_free -= size
        for each, offset in zip(newcomers, offsets, strict=True):
            each.move_to(self, self.num_free + offset)

    def write_changes(self) -> None:
        if self.changes:
            changes = beside(self.entries, np.array(self.changes, np.int32).reshape(-1, 3), np.int32)
            self.entries[changes[:, 0]] = changes[:, 1:]
            self.changes = []


class Penalizer:
    """Applies penalties on one device. When its table is full it starts another, for the sequences of that step."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._table: _Table | None = None

    def __call__(self, logits: Tensor, by_row: Mapping[int, Penalties]) -> None:
        """In place."""
        if by_row:
            penalties = list(by_row.values())
            table = self._table_with(penalties, logits)
            rows = np.frombuffer(bytearray().join([each.row for each in penalties])).reshape(-1, 6)
            rows[:, 0] = list(by_row)
            self._kernels.penalize(logits, table.entries, rows)

    def _table_with(self, penalties: Sequence[Penalties], logits: Tensor) -> _Table:
        """One that has all their entries."""
        table = self._table
        newcomers: Sequence[Penalties] = [each for each in penalties if each.table is not table or not table]
        for each in newcomers:
            each.read_prompt(logits.shape[1])
        if not table or sum(each.wanted_room for each in newcomers) > table.num_free:
            capacity = max(_LEAST_CAPACITY, 2 * sum(each.wanted_room for each in penalties))
            table = self._table = _Table(capacity, logits.device)
            newcomers = penalties
        if newcomers:
            table.add(newcomers)
        table.write_changes()
        return table
