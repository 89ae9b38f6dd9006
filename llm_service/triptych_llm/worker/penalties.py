"""The repetition, presence and frequency penalties, for all of a step's sequences at once.

The tokens that they fall on stay on the device, so a step uploads only one new token for each sequence.
"""

import itertools
from array import array
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from triptych_llm.request import SamplingParams
from triptych_llm.worker.rows import beside

_LEAST_ROOM = 256  # Entries of a region beyond those that its sequence has.
_LEAST_CAPACITY = 1 << 14


class Penalties:
    """One sequence's penalties, and its entries: each token that they fall on, with how often it has been sampled."""

    def __init__(self, params: SamplingParams, prompt_token_ids: Sequence[int]) -> None:
        strengths = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        self.strengths = array("f", strengths).tobytes()
        self.needs_counts = bool(params.presence_penalty or params.frequency_penalty)
        self.token_ids = array("i")
        self.counts = array("i")
        self.table: _Table | None = None  # That which has a copy of the entries, in `region`.
        self.region = range(0)
        self._places: dict[int, int] = {}
        self._unread_prompt = prompt_token_ids if params.repetition_penalty != 1 else ()

    @staticmethod
    def are_asked_by(params: SamplingParams) -> bool:
        return bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)

    def count(self, token_id: int) -> None:
        """Call it at most once after each step that penalized this sequence."""
        place = self._places.setdefault(token_id, len(self.token_ids))
        if place == len(self.token_ids):
            self.token_ids.append(token_id)
            self.counts.append(0)
        self.counts[place] += 1
        if self.table and place < len(self.region):
            self.table.changes.extend((self.region[place], token_id, self.counts[place]))
        else:
            self.table = None

    def read_prompt(self, vocab_size: int) -> None:
        """The first call takes in the prompt, less its tokens that are only inputs."""
        new = [token_id for token_id in set(self._unread_prompt).difference(self._places) if token_id < vocab_size]
        self._places.update(zip(new, itertools.count(len(self.token_ids))))
        self.token_ids.extend(new)
        self.counts.extend([0] * len(new))
        self._unread_prompt = ()

    @property
    def wanted_room(self) -> int:
        return len(self.token_ids) + max(_LEAST_ROOM, len(self.token_ids) // 2)


class _Table:
    """Sequences' entries on the device, each one's in a region of its own. No region is used twice."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.entries = torch.empty(2, capacity, dtype=torch.int32, device=device)  # Token ids, and their counts.
        self.num_free = capacity
        self.changes = array("i")  # That the device lacks: each is a place, a token id and a count.

    def add(self, newcomers: Sequence[Penalties]) -> None:
        """Uploads their entries, to neighbouring regions. There must be room."""
        offsets = [0, *itertools.accumulate(each.wanted_room for each in newcomers)]
        entries = np.zeros((2, offsets[-1]), np.int32)
        for each, offset in zip(newcomers, offsets, strict=False):
            entries[:, offset : offset + len(each.token_ids)] = each.token_ids, each.counts
        start = self.num_free - offsets[-1]
        self.entries[:, start : self.num_free] = beside(self.entries, entries, np.int32)
        self.num_free = start
        for each, (first, end) in zip(newcomers, itertools.pairwise(offsets), strict=True):
            each.table = self
            each.region = range(start + first, start + end)

    def write_changes(self) -> None:
        if self.changes:
            changes = beside(self.entries, np.array(self.changes).reshape(-1, 3).T, np.int32)
            self.entries[:, changes[0]] = changes[1:]
            del self.changes[:]


class Penalizer:
    """Applies penalties on one device. When its table is full it starts another, for the sequences of that step."""

    def __init__(self) -> None:
        self._table: _Table | None = None

    def __call__(self, logits: Tensor, by_row: Mapping[int, Penalties]) -> None:
        """In place, in a number of operations that does not depend on the rows."""
        if not by_row:
            return
        penalties = list(by_row.values())
        table = self._table_with(penalties, logits)
        lengths = np.array([len(each.token_ids) for each in penalties])
        shifts = np.array([each.region.start for each in penalties]) - (lengths.cumsum() - lengths)
        total = int(lengths.sum())
        integers = beside(logits, [lengths, shifts, np.array(list(by_row)) * logits.shape[1]])
        strengths = beside(logits, np.frombuffer(bytearray().join(each.strengths for each in penalties), "3f"), "f")

        owners = torch.repeat_interleave(integers[0], output_size=total)  # From here on, all is for each entry.
        shift, row_start = integers[1:].index_select(1, owners)
        repetition, presence, frequency = strengths.index_select(0, owners).T
        token_ids, counts = table.entries.index_select(1, shift + torch.arange(total, device=logits.device))
        places = row_start + token_ids
        values = logits.take(places)
        values = torch.where(values > 0, values / repetition, values * repetition)
        if any(each.needs_counts for each in penalties):
            values = torch.where(counts > 0, values - (presence + frequency * counts), values)
        logits.put_(places, values)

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
