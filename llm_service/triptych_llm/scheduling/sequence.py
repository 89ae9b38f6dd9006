"""A request as the scheduler sees it: tokens known, and tokens computed."""

import hashlib
import itertools
from array import array
from collections import abc

from triptych_llm.scheduling.media import MediaSlots, RowLedger

_arrivals = itertools.count()


class Sequence:
    """There are no phases. Prefill, decode and recompute all close the gap from `computed` to `tokens`."""

    def __init__(self, prompt: abc.Sequence[int], media: abc.Sequence[MediaSlots] = (), salt: str = "") -> None:
        self.arrival = next(_arrivals)
        self.tokens = list(prompt)
        self.prompt_len = len(prompt)
        self.rows = RowLedger(media, len(prompt))
        self.computed = 0  # Tokens whose keys and values are in `blocks`.
        self.blocks: list[int] = []
        self.cached_tokens: int | None = None  # The prefix hit at its first admission.
        self._hashes = [hashlib.sha256(salt.encode()).digest()]  # The root, then one for each full block.

    @property
    def ready(self) -> int:
        """How many tokens could be computed now."""
        absent = self.rows.first_absent(self.computed)
        return (len(self.tokens) if absent is None else absent) - self.computed

    @property
    def decoding(self) -> bool:
        return self.computed == len(self.tokens) - 1 >= self.prompt_len

    def block_hashes(self, first: int, end: int, block_size: int) -> list[bytes]:
        """Each covers all tokens up to its block's end, and the identity of every media item among them."""
        for start in range((len(self._hashes) - 1) * block_size, end * block_size, block_size):
            digest = hashlib.sha256(self._hashes[-1] + array("I", self.tokens[start : start + block_size]).tobytes())
            for item in self.rows.items:
                if rows := item.rows_within(start, start + block_size):
                    digest.update(b"%d %d %d " % (item.places[rows.start], rows.start, len(rows)) + item.key)
            self._hashes.append(digest.digest())
        return self._hashes[first + 1 : end + 1]
