"""How large a KV cache is, and how much of it a sequence holds. Integers only."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

_LONGEST = 1 << 40  # Tokens.
_SNAPSHOT_SHARE = 4  # The state slots divided by this are kept for snapshots, however many sequences wait.


class TableShape(NamedTuple):
    """One of a sequence's block tables. Layers that see equally far back share one."""

    window: int | None = None  # None if they see everything.
    packing: int = 1  # One of its blocks holds this many times `block_size` tokens.


def keys_seen(tables: Sequence[TableShape], context: float) -> float:
    """How many of its `context` a token attends to, on average over the layers."""
    seen = sum(min(context, window or context) / packing for window, packing in tables)
    return seen / sum(1 / table.packing for table in tables) if tables else context


@dataclass(frozen=True)
class CacheSize:
    """A pool of equal blocks, from which all block tables draw, and the slots for recurrent states."""

    block_size: int
    total_blocks: int
    step_tokens: int  # A step's budget.
    tables: tuple[TableShape, ...] = (TableShape(),)
    total_states: int = 0  # Zero if no layer is recurrent.
    two_way_media: bool = False  # Then a step takes a run of embeddings whole, even if that is over its budget.

    @property
    def num_tokens(self) -> int:
        """How many it holds in all layers at once. Where layers have a window, a sequence may be longer."""
        return self.total_blocks * self.block_size // sum(Fraction(1, table.packing) for table in self.tables)

    @property
    def max_stateful_sequences(self) -> int:
        """How many may run at once, if they have recurrent state."""
        return max(0, self.total_states - max(1, self.total_states // _SNAPSHOT_SHARE))

    def blocks_for(self, num_tokens: int, step_tokens: int | None = None) -> int:
        """The most blocks that a sequence of this length holds, beside its one state slot if it needs that.

        A window's table holds the window and one step's tokens: the budget, or `step_tokens`, which is 1 in decode.
        """
        total = 0
        for window, packing in self.tables:
            size = self.block_size * packing
            blocks = -(-num_tokens // size)
            if window:
                blocks = min(blocks, 1 + -(-(window + (step_tokens or self.step_tokens) - 2) // size))
            total += blocks
        return total

    def longest_sequence(self, longest_run: int = 0) -> int:
        """The most tokens of a sequence that has the pool to itself, given its longest run of embeddings."""
        step_tokens = self.step_tokens_with(longest_run)
        lengths = range(1, _LONGEST)
        return bisect.bisect_right(lengths, self.total_blocks, key=lambda each: self.blocks_for(each, step_tokens))

    def step_tokens_with(self, longest_run: int) -> int:
        """The most tokens that a step computes of one sequence, given its longest run of embeddings."""
        return max(self.step_tokens, longest_run) if self.two_way_media else self.step_tokens

    def max_sequences(self, prompt_tokens: int, num_tokens: int, longest_run: int = 0) -> float:
        """How many sequences of this shape run at once to their ends, while they compute their prompts in turn."""
        each = self.blocks_for(num_tokens, step_tokens=1)
        for_prompt = max(0, self.blocks_for(prompt_tokens, self.step_tokens_with(longest_run)) - each)
        count = max(0, self.total_blocks - for_prompt) / each
        return min(count, self.max_stateful_sequences) if self.total_states else count
