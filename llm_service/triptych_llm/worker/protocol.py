"""What a worker is given for a step, and what it returns. It is plain data, which could go to another process."""

from collections.abc import Sequence
from typing import NamedTuple

from triptych_common.errors import RequestError


class SequenceChunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence_id: int
    start: int  # The index of the first of them in the sequence.
    token_ids: Sequence[int]
    block_table: Sequence[int]
    needs_logits: bool  # Whether they end with the sequence's last token, so that the next can be sampled.

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class SchedulerOutput(NamedTuple):
    """The work of one step."""

    chunks: Sequence[SequenceChunk]


class Logprob(NamedTuple):
    token_id: int
    logprob: float


class SampledToken(NamedTuple):
    token_id: int
    logprobs: Sequence[Logprob] = ()  # If asked for: this token's, and then those of the likeliest.
    is_final: bool = False  # Whether its logits processor lets nothing follow.


WorkerOutput = dict[int, Sequence[SampledToken] | RequestError]
"""By sequence id, for each chunk of the step: the sequence's new tokens, or why it failed.

A chunk that did not need logits has no new tokens. One that did may have several.
"""
