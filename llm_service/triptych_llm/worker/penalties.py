"""The repetition, presence and frequency penalties, for all of a step's sequences at once."""

from array import array
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from triptych_llm.request import SamplingParams
from triptych_llm.worker.rows import beside


class Penalties:
    """One sequence's penalties and the tokens that they fall on, kept in the form in which they go to the device."""

    def __init__(self, params: SamplingParams, prompt_token_ids: Sequence[int]) -> None:
        self.strengths = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        self._prompt_token_ids = prompt_token_ids if params.repetition_penalty != 1 else ()
        self._pairs = array("i")  # Each distinct token, and then how often it has been sampled.
        self._count_places: dict[int, int] = {}

    @staticmethod
    def are_asked_by(params: SamplingParams) -> bool:
        return bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)

    def count(self, token_id: int) -> None:
        self._pairs[self._count_place(token_id)] += 1

    def pairs(self, vocab_size: int) -> "array[int]":
        """The first call takes in the prompt, less its tokens that are only inputs."""
        if self._prompt_token_ids:
            for token_id in set(self._prompt_token_ids):
                if token_id < vocab_size:
                    self._count_place(token_id)
            self._prompt_token_ids = ()
        return self._pairs

    def _count_place(self, token_id: int) -> int:
        if (place := self._count_places.get(token_id)) is None:
            place = self._count_places[token_id] = len(self._pairs) + 1
            self._pairs.extend((token_id, 0))
        return place


def penalize(logits: Tensor, by_row: Mapping[int, Penalties]) -> None:
    """In place, in a number of operations that does not depend on the rows."""
    vocab_size = logits.shape[1]
    pairs = [each.pairs(vocab_size) for each in by_row.values()]
    if not any(pairs):
        return
    token_ids, counts = beside(logits, np.frombuffer(bytearray().join(pairs), np.int32), np.int32).view(-1, 2).T
    rows, lengths = beside(logits, [list(by_row), [len(each) // 2 for each in pairs]])
    owners = torch.repeat_interleave(lengths, output_size=len(token_ids))
    strengths = beside(logits, [each.strengths for each in by_row.values()], np.float32)
    repetition, presence, frequency = strengths.index_select(0, owners).T
    places = rows.index_select(0, owners) * vocab_size + token_ids
    values = logits.take(places)
    values = torch.where(values > 0, values / repetition, values * repetition)
    logits.put_(places, torch.where(counts > 0, values - (presence + frequency * counts), values))
