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
        self._hashes: dict[int, list[bytes]] = {}  # One for each prefix that ends in the block.
        self.copies: dict[int, int] = {}  # Blocks that must be filled before the next step, each with its source.

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, prefix_hash: bytes) -> int | None:
        return self._by_hash.get(prefix_hash)

    def is_private(self, block: int) -> bool:
        """Whether its one holder may overwrite it."""
        return self.ref_counts[block] == 1 and block not in self._hashes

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

    def publish(self, block: int, prefix_hash: bytes) -> None:
        """Offers a block to later sequences with that prefix, unless another block has the same content."""
        if prefix_hash not in self._by_hash:
            self._by_hash[prefix_hash] = block
            self._hashes.setdefault(block, []).append(prefix_hash)

    def withdraw(self, hashes: Iterable[bytes]) -> None:
        """Takes the blocks of these prefixes out of the prefix cache."""
        for prefix_hash in hashes:
            if (block := self.find(prefix_hash)) is None:
                continue
            self._forget(block)
            if block in self._idle:
                del self._idle[block]
                self._blank.append(block)

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        for block in reversed(blocks):  # A prefix outlives its continuation.
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            if block not in self._hashes:
                self._blank.append(block)
                continue
            self._idle[block] = None
            if evict_first:
                self._idle.move_to_end(block, last=False)

    def take_copies(self) -> list[tuple[int, int]]:
        """The sources and targets of the copies that are due."""
        copies, self.copies = self.copies, {}
        return [(source, target) for target, source in copies.items()]

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        self._forget(block)
        return block

    def _forget(self, block: int) -> None:
        for prefix_hash in self._hashes.pop(block):
            del self._by_hash[prefix_hash]
