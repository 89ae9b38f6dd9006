"""The pool of KV blocks, which is also the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Hands out blocks. Each is held by sequences, idle with known content, or blank. The last two are free."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.ref_counts = [0] * total
        self._blank = list(reversed(range(total)))  # A stack, so that warm memory is used again first.
        self._idle: OrderedDict[int, None] = OrderedDict()  # The next to be evicted first.
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known prefix."""
        hits = []
        for block_hash in hashes:
            if block_hash not in self._by_hash:
                break
            hits.append(self._by_hash[block_hash])
        return hits

    def shortfall(self, hits: Sequence[int], fresh: int) -> int:
        """How many more free blocks `take` would need."""
        return max(0, fresh + sum(block in self._idle for block in hits) - self.num_free)

    def take(self, hits: Sequence[int], fresh: int) -> list[int]:
        """Holds `hits`, and `fresh` blocks after them."""
        for block in hits:
            self._idle.pop(block, None)
        blocks = [*hits, *(self._blank.pop() if self._blank else self._evict() for _ in range(fresh))]
        for block in blocks:
            self.ref_counts[block] += 1
        return blocks

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offers a full block to later sequences, unless another block has the same content."""
        if block_hash not in self._by_hash:
            self._by_hash[block_hash] = block
            self._hashes[block] = block_hash

    def withdraw(self, blocks: Iterable[int]) -> None:
        """Takes held blocks out of the prefix cache, since their content may be wrong."""
        for block in blocks:
            if block in self._hashes:
                del self._by_hash[self._hashes.pop(block)]

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # A prefix outlives its continuation.
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            if block in self._hashes:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_hash[self._hashes.pop(block)]
        return block
