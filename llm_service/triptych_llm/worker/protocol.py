"""What a worker is given for a step, and what it returns. It is plain data, which could go to another process."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from triptych_common.errors import RequestError

NO_STATE = -1


class StateSlots(NamedTuple):
    """Where a chunk finds its sequence's recurrent state, and where it leaves it. They may be the same."""

    read: int  # With NO_STATE, it starts from zeros.
    write: int  # With NO_STATE, the state is not kept.


class PromptToken(NamedTuple):
    """A token of a prompt whose log probability is wanted. The logits of the token before it give that."""

    token_index: int  # In the sequence.
    token_id: int


class Alignment(NamedTuple):
    """What a sequence asks for in place of an answer: how well each of its tokens matches each moment of its audio."""

    heads: Sequence[Sequence[int]]  # Of cross-attention, each as its layer and its number.
    num_embeddings: int  # Those after them are padding.


class SequenceChunk(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence_id: int
    start: int  # The index of the first of them in the sequence.
    token_ids: Sequence[int]
    block_table: Sequence[int]
    needs_logits: bool  # Whether they include the sequence's last token, so that the next can be sampled.
    to_score: Sequence[PromptToken] = ()  # Each follows one of them.
    adapter: int = 0  # The nth of the model's adapters, counted from 1. The base model is 0.
    other_tables: Sequence[Sequence[int]] = ()  # If the model's layers have several block tables.
    state_slots: StateSlots | None = None  # If some of them are recurrent.
    num_draft_tokens: int = 0  # So many of the last of them are a guess at what follows the sequence's last token.
    has_pending_token: bool = False  # Whether the last of them stands for one that the step before has yet to return.

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def num_logits(self) -> int:
        """How many of its last tokens are sampled from."""
        return self.needs_logits + self.num_draft_tokens

    @property
    def draft(self) -> Sequence[int]:
        return self.token_ids[len(self.token_ids) - self.num_draft_tokens :]

    def without_draft(self) -> "SequenceChunk":
        known = self.token_ids[: len(self.token_ids) - self.num_draft_tokens]
        return self._replace(token_ids=known, num_draft_tokens=0)

    @property
    def is_repeatable(self) -> bool:
        """Whether it can be computed twice, which it cannot if it updates a state in place."""
        return not self.state_slots or self.state_slots.read != self.state_slots.write


class SchedulerOutput(NamedTuple):
    """The work of one step."""

    chunks: Sequence[SequenceChunk]
    block_copies: Sequence[tuple[int, int]] = ()  # Sources and targets. They are made at once, before the chunks.
    defers: bool = False  # Whether the next step is to be launched before this one's results are waited for.


class DraftCosts(NamedTuple):
    """What steps cost on a worker's device, in steps of one token."""

    by_rows: Sequence[float]  # Of a step with 0, 1, 2... rows. One with drafts never has more than are listed.
    surcharge: float = 0.0  # For having drafts at all, as where that rules out a CUDA graph.


class Logprob(NamedTuple):
    token_id: int
    logprob: float


class SampledToken(NamedTuple):
    token_id: int
    logprobs: Sequence[Logprob] = ()  # If asked for: this token's, and then those of the likeliest.
    is_final: bool = False  # Whether its logits processor lets nothing follow.


SampleResult = SampledToken | RequestError


class ScoredToken(NamedTuple):
    """How likely a token of a prompt was. A long prompt has many, so the sequences are arrays."""

    rank: int  # Among all tokens, from 1.
    token_ids: Sequence[int]  # This token, and then the likeliest.
    logprobs: Sequence[float]  # Of each of those.


class WorkerOutput(NamedTuple):
    """The results of one step, by sequence id."""

    # For each chunk: its new tokens, and then an error if its sequence failed. All but the last token were its draft.
    sampled: Mapping[int, Sequence[SampleResult]]
    scored: Mapping[int, Sequence[ScoredToken]]  # For each chunk with tokens to score, unless it failed.
    lost: Sequence[int] = ()  # Those whose state a failed step has spoilt. They have no results, and must recompute.
    aligned: Mapping[int, Any] = {}  # For each that asked for an Alignment: an array of [tokens, embeddings].
