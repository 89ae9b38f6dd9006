"""Joins the sources of one sequence's drafts into its drafter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Draft(NamedTuple):
    """A guess at the next tokens."""

    token_ids: list[int]
    num_certain: int = 0  # Of its first.


NO_DRAFT = Draft([])


class Source(Protocol):
    """One way to guess the next tokens of one sequence. It is called as `Drafter.propose` is."""

    def guess(self, token_ids: Sequence[int], most: int) -> Draft: ...


@dataclass
class DraftCounts:
    """What the steps have computed of one source's drafts."""

    num_drafts: int = 0
    num_tokens: int = 0
    num_accepted: int = 0


class CombinedDrafter:
    """Proposes the draft of the most trusted source that has one, or another's that agrees with it and goes further."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        """`sources` are by name, the most trusted first."""
        self.num_certain = 0
        self.counts = {name: DraftCounts() for name in sources}
        self._sources = sources
        self._proposer = ""

    def propose(self, token_ids: Sequence[int], most: int) -> list[int]:
        best = NO_DRAFT
        for name, source in self._sources.items():
            if len(best.token_ids) == most:
                break
            draft = source.guess(token_ids, most)
            binding = best.token_ids[: best.num_certain or None]
            if len(draft.token_ids) > len(best.token_ids) and draft.token_ids[: len(binding)] == binding:
                best = Draft(draft.token_ids, max(draft.num_certain, best.num_certain))
                self._proposer = name
        self.num_certain = best.num_certain
        return list(best.token_ids)

    def verified(self, num_proposed: int, num_accepted: int) -> None:
        counts = self.counts[self._proposer]
        counts.num_drafts += 1
        counts.num_tokens += num_proposed
        counts.num_accepted += num_accepted
