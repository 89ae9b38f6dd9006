"""Asks the encoder for the embeddings of sequences that are still in the queue, so that it does not idle."""

from collections import abc

from triptych_llm.scheduler.cache_manager import CacheManager
from triptych_llm.scheduler.encoder_inputs import EncoderRequest
from triptych_llm.scheduler.sequence import Sequence


class EncoderLookahead:
    """Goes through the queue in order, item by item, and stops at the first item that breaks either of two limits.

    - The queue's embeddings, awaited or present, stay within `max_held`. No blocks bound them, as they do for the rest.
    - Nothing is added while a step's worth of embeddings is on its way. The encoder serves its callers in turns, so
      more would only delay those that are needed first.

    A sequence is looked at until all is asked for that the prefix cache lacks then. Its admission asks for any rest.
    """

    def __init__(self, cache: CacheManager, max_held: float, step_tokens: int) -> None:
        self.enabled = True
        self._cache = cache
        self._max_held = max_held
        self._step_tokens = step_tokens

    def requests(self, waiting: abc.Sequence[Sequence], running: abc.Sequence[Sequence]) -> list[EncoderRequest]:
        if not (self.enabled and (unasked := [each for each in waiting if each.may_ask_ahead])):
            return []
        num_awaited = sum(each.encoder_inputs.num_awaited for each in (*running, *waiting))
        room = self._max_held - sum(each.encoder_inputs.num_held for each in waiting)
        requests = []
        for sequence in unasked:
            if num_awaited >= self._step_tokens or room <= 0:
                break
            inputs = sequence.encoder_inputs
            start = self._cache.claim(sequence).num_cached_tokens
            if ranges := inputs.request(start, most=room):
                requests.append(EncoderRequest(sequence.id, ranges))
            if inputs.has_unrequested(start):
                break
            sequence.may_ask_ahead = False
            count = sum(each.end - each.start for each in ranges)
            num_awaited += count
            room -= count
        return requests
