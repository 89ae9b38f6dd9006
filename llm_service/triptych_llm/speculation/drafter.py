"""What the engine needs from a source of drafts. Integers only."""

from collections.abc import Sequence
from typing import Protocol


class Drafter(Protocol):
    """Guesses the next tokens of one sequence. Only the engine's thread calls it.

    A guess never changes the output. The scheduler decides how much of it is worth computing, which may be none. It
    learns from every guess, computed or not, so a drafter need not back off.
    """

    num_certain: int
    """How many of the last proposal's first tokens are certain or nearly so, as those that a grammar forces."""

    def propose(self, token_ids: Sequence[int], most: int) -> list[int]:
        """Up to `most` tokens that may follow the sequence's `token_ids`, which only ever grow.

        It is called before most steps from the output's second token on, so it must take only microseconds. By then
        the sequence's logits processors have accepted exactly the output so far.
        """

    def verified(self, num_proposed: int, num_accepted: int) -> None:
        """A step has computed the last proposal's first `num_proposed` tokens, and `num_accepted` joined the output.

        It is not called for a step that computed none.
        """
