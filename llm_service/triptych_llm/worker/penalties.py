"""The repetition, presence and frequency penalties, for all of a step's sequences at once."""

from array import array
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from triptych_kernels.transfers import upload_joined
from triptych_llm.request import SamplingParams
from triptych_llm.worker.rows import beside


class Penalties:
    """One sequence's penalties and the tokens that they fall on, kept in the form in which they go to the device."""

    def __init__(self, params: SamplingParams, prompt_token_ids: Sequence[int]) -> None:
        self.strengths = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        self.needs_counts = bool(params.presence_penalty or params.frequency_penalty)
        self.token_ids = array("i")  # Each only once.
        self.counts = array("i")  # How often each of those has been sampled.
        self._places: dict[int, int] = {}
        self._unread_prompt = prompt_token_ids if params.repetition_penalty != 1 else ()

    @staticmethod
    def are_asked_by(params: SamplingParams) -> bool:
        return bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)

    def count(self, token_id: int) -> None:
        self.counts[self._place_of(token_id)] += 1

    def read_prompt(self, vocab_size: int) -> None:
        """The first call takes in the prompt, less its tokens that are only inputs."""
        if self._unread_prompt:
            for token_id in set(self._unread_prompt):
                if token_id < vocab_size:
                    self._place_of(token_id)
            self._unread_prompt = ()

    def _place_of(self, token_id: int) -> int:
        if (place := self._places.get(token_id)) is None:
            place = self._places[token_id] = len(self.token_ids)
            self.token_ids.append(token_id)
            self.counts.append(0)
        return place


def penalize(logits: Tensor, by_row: Mapping[int, Penalties]) -> None:
    """In place, in a number of operations that does not depend on the rows."""
    vocab_size = logits.shape[1]
    penalties = by_row.values()
    for each in penalties:
        each.read_prompt(vocab_size)
    if not any(each.token_ids for each in penalties):
        return
    token_ids = upload_joined([each.token_ids for each in penalties], logits.device)
    rows, lengths = beside(logits, [list(by_row), [len(each.token_ids) for each in penalties]])
    owners = torch.repeat_interleave(lengths, output_size=len(token_ids))
    strengths = beside(logits, [each.strengths for each in penalties], np.float32)
    repetition, presence, frequency = strengths.index_select(0, owners).T
    places = token_ids.add(rows.index_select(0, owners), alpha=vocab_size)
    values = logits.take(places)
    values = torch.where(values > 0, values / repetition, values * repetition)
    if any(each.needs_counts for each in penalties):
        counts = upload_joined([each.counts for each in penalties], logits.device)
        values = torch.where(counts > 0, values - (presence + frequency * counts), values)
    logits.put_(places, values)
