"""A request as the scheduler sees it: tokens known, and tokens computed."""

import copy
import hashlib
import itertools
from array import array
from collections import abc

from triptych_llm.scheduler.encoder_inputs import MediaSlots, RowLedger

_arrivals = itertools.count()


class Sequence:
    """There are no phases. Prefill, decode and recompute all close the gap from `computed` to `tokens`.

    Places for `cross_len` cross-attention rows may lead the prompt. They count as tokens, except that `packing` of
    them share a slot of a block.
    """

    def __init__(
        self,
        prompt: abc.Sequence[int],
        media: abc.Sequence[MediaSlots] = (),
        salt: str = "",
        cross_len: int = 0,
        packing: int = 1,
    ) -> None:
        self.arrival = next(_arrivals)
        self.tokens = [0] * cross_len + list(prompt)
        self.prompt_len = len(self.tokens)
        self.rows = RowLedger(media, self.prompt_len)
        self._cross_len, self._packing = cross_len, packing
        self.computed = 0  # Tokens whose keys and values are in `blocks`.
        self.preemptions = 0
        self.blocks: list[int] = []
        self.cached_tokens: int | None = None  # The prefix hit at its first admission.
        self.shares_blocks = False  # With its forks, through the prefix cache, even if that is otherwise off.
        self._hashes = [hashlib.sha256(salt.encode()).digest()]  # The root, then one for each full block.

    def fork(self) -> "Sequence":
        """Another with the same prompt. Call it before this one is scheduled."""
        self.shares_blocks = True
        other = copy.copy(self)
        other.arrival, other.tokens, other.blocks = next(_arrivals), self.tokens.copy(), []
        other.rows, other._hashes = copy.copy(self.rows), self._hashes.copy()
        other.rows.forget()
        return other

    def follow(self, leader: "Sequence", places: abc.Iterable[int]) -> None:
        """Takes over the hashes of the prompt that `leader` has just computed, and its rows at `places`."""
        self._hashes = leader._hashes.copy()
        self.rows.hold(places)

    @property
    def ready(self) -> int:
        """How many tokens could be computed now."""
        absent = self.rows.first_absent(self.computed)
        return (len(self.tokens) if absent is None else absent) - self.computed

    @property
    def decoding(self) -> bool:
        return self.computed == len(self.tokens) - 1 >= self.prompt_len

    def slots(self, tokens: int) -> int:
        """How many slots its first `tokens` fill."""
        return max(0, tokens - self._cross_len) + min(tokens, self._cross_len) // self._packing

    def tokens_in(self, slots: int) -> int:
        return slots + min(slots, self._cross_len // self._packing) * (self._packing - 1)

    def block_hashes(self, first: int, end: int, block_size: int) -> list[bytes]:
        """Each covers all tokens up to its block's end, and the identity of every media item among them."""
        for block in range(len(self._hashes) - 1, end):
            start, stop = self.tokens_in(block * block_size), self.tokens_in((block + 1) * block_size)
            digest = hashlib.sha256(self._hashes[-1] + array("I", self.tokens[start:stop]).tobytes())
            for item in self.rows.items:
                if rows := item.rows_within(start, stop):
                    ends = item.places[rows[0]], item.places[rows[-1]]
                    digest.update(b"%d %d %d %d " % (*ends, rows.start, len(rows)) + item.key)
            self._hashes.append(digest.digest())
        return self._hashes[first + 1 : end + 1]
