"""A sequence as the scheduler sees it: tokens known, and tokens computed."""

import bisect
import copy
import hashlib
import itertools
from array import array
from collections import abc
from operator import attrgetter
from typing import Self

from triptych_llm.scheduler.encoder_inputs import EncoderInput, EncoderInputTracker
from triptych_llm.scheduler.speculation import Speculation
from triptych_llm.worker.protocol import PromptToken, SequenceChunk, StateSlots

_ids = itertools.count()
_STOP = attrgetter("stop")


class Sequence:
    """A prompt and the tokens generated after it.

    It has no phases: prefill, decode and recompute all close the gap from `num_computed_tokens` to `token_ids`.
    `cross_len` indices for cross-attention embeddings may lead the prompt. They count as tokens, except that
    `cross_packing` of them share one slot of a block.
    """

    def __init__(
        self,
        prompt_token_ids: abc.Sequence[int],
        media: abc.Sequence[EncoderInput] = (),
        cache_salt: str = "",
        cross_len: int = 0,
        cross_packing: int = 1,
        adapter: int = 0,
        tenant: abc.Hashable = "",
    ) -> None:
        self.id = next(_ids)
        self.arrival = self.id  # Its place in the queue. A sequel has that of the sequence whose work it continues.
        self.adapter = adapter  # Numbered from 1. Zero is the base.
        self.request_key: abc.Hashable = self.id  # Equal for the sequences of one request, such as its choices.
        self.tenant = tenant  # Sequences with different ones take turns.
        self.rank = 0  # How many of its request's are in the scheduler before it.
        self.has_siblings = False  # Whether any other of them is.
        self.token_ids = [0] * cross_len + list(prompt_token_ids)
        self.num_prompt_tokens = len(self.token_ids)
        self.num_output_tokens = 0
        self.has_pending_token = False  # Then the last of `token_ids` stands for one that is still on the device.
        self.encoder_inputs = EncoderInputTracker(media, self.num_prompt_tokens)
        self.may_ask_ahead = bool(media)  # Until it has done so in full, or has started.
        self.first_message_end = 0  # The index of the token that ends it, if the prompt is a conversation.
        self.whole_runs: list[range] = []  # No step and no prefix hit may end inside one.
        self.longest_whole_run = 0
        self.num_computed_tokens = 0  # Those whose keys and values are in its blocks.
        self.num_cached_tokens: int | None = None  # The prefix hit at its first admission.
        self.num_preemptions = 0
        self.unscored: list[int] = []  # The indices of the prompt tokens whose log probabilities are still wanted.
        self.shares_blocks = False  # With its forks, through the prefix cache, even if that is otherwise off.
        self.speculation: Speculation | None = None  # If it has a drafter.
        # The cache manager's:
        self.num_undone_tokens = 0  # Those of its last step that a rejected draft has left uncomputed.
        self.block_tables: list[list[int]] = []  # Empty unless it is running.
        self.state_slots: StateSlots | None = None  # Of its next step.
        self.branch_points: list[int] = []
        self.step_ends: list[int] = []  # Ascending. No step runs past one, so that a snapshot can be taken there.
        self.answer_snapshot = b""  # The hash of the last one that it took after its prompt.
        self._cross_len = cross_len
        self._cross_packing = cross_packing
        root = hashlib.sha256(f"{adapter} {cache_salt}".encode()).digest()
        self._hashes = [root]  # And then one for each full block.

    def fork(self) -> Self:
        """Another sequence with the same prompt, which it does not score. Call it before this one is scheduled."""
        self.shares_blocks = True
        other = copy.copy(self)
        other.id = other.arrival = next(_ids)
        other.token_ids = self.token_ids.copy()
        other.block_tables = []
        other.unscored = []
        other.speculation = None
        other.encoder_inputs = copy.copy(self.encoder_inputs)
        other.encoder_inputs.reset()
        other.copy_block_hashes(self)
        return other

    def copy_block_hashes(self, parent: "Sequence") -> None:
        """Spares a fork from hashing the prompt again. `parent` must have computed nothing beyond the prompt."""
        self._hashes = parent._hashes.copy()

    def keep_whole(self, runs: list[range]) -> None:
        """Names the runs of tokens that depend on each other both ways, as some models' embeddings of an image do."""
        self.whole_runs = runs
        self.longest_whole_run = max(map(len, runs), default=0)

    def append(self, token_id: int) -> None:
        """Adds a generated token, or gives the pending one its id."""
        if not self.has_pending_token:
            self.append_pending()
        self.token_ids[-1] = token_id
        self.has_pending_token = False
        self.num_output_tokens += 1

    def append_pending(self) -> None:
        """Adds a token that is being sampled. The worker has now dropped the embeddings, since all are computed.

        It can be scheduled, but must have its id before that step is recorded, so no hash ever covers it.
        """
        self.token_ids.append(0)
        self.has_pending_token = True
        if self.encoder_inputs.has_any:
            self.encoder_inputs.reset()

    @property
    def is_sequel(self) -> bool:
        return self.arrival != self.id

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_uncached_tokens(self) -> int:
        """The prompt's tokens beyond its prefix hit."""
        return self.num_prompt_tokens - (self.num_cached_tokens or 0)

    @property
    def num_reusable_tokens(self) -> int:
        """How many tokens may come from the prefix cache: those before the first whose logits are needed."""
        return (self.unscored[0] if self.unscored else len(self.token_ids)) - 1

    @property
    def num_ready_tokens(self) -> int:
        """How many tokens could be computed now: those before the first absent embedding, or its whole run."""
        if (end := self.encoder_inputs.first_absent(self.num_computed_tokens)) is None:
            end = len(self.token_ids)
        elif run := self.run_around(end):
            end = run.start
        return end - self.num_computed_tokens

    @property
    def num_step_tokens(self) -> int:
        """How many of those one step may take."""
        num_ready = self.num_ready_tokens
        for end in self.step_ends:
            if end > self.num_computed_tokens:
                return min(num_ready, end - self.num_computed_tokens)
        return num_ready

    @property
    def is_decoding(self) -> bool:
        return self.num_computed_tokens + self.num_undone_tokens == len(self.token_ids) - 1 >= self.num_prompt_tokens

    def chunk(self, num_tokens: int, draft: list[int]) -> SequenceChunk:
        """Its next so many tokens and a draft after them, as the worker takes them."""
        start = self.num_computed_tokens
        end = start + num_tokens
        due = self.unscored[: bisect.bisect_right(self.unscored, end)]
        needs_logits = end == len(self.token_ids)
        return SequenceChunk(
            self.id,
            start,
            self.token_ids[start:end] + draft,
            self.block_tables[0].copy(),
            needs_logits,
            to_score=[PromptToken(index, self.token_ids[index]) for index in due],
            adapter=self.adapter,
            other_tables=[table.copy() for table in self.block_tables[1:]],
            state_slots=self.state_slots,
            num_draft_tokens=len(draft),
            has_pending_token=needs_logits and self.has_pending_token,
        )

    def slots_for(self, num_tokens: int) -> int:
        """How many slots of its blocks its first `num_tokens` fill."""
        if not self._cross_len:
            return num_tokens
        return max(0, num_tokens - self._cross_len) + min(num_tokens, self._cross_len) // self._cross_packing

    def tokens_in(self, num_slots: int) -> int:
        """How many of its tokens the first `num_slots` hold."""
        return num_slots + min(num_slots, self._cross_len // self._cross_packing) * (self._cross_packing - 1)

    def run_around(self, position: int) -> range | None:
        """The whole run that has tokens on both sides of a cut before the token `position`."""
        runs = self.whole_runs
        number = bisect.bisect_right(runs, position, key=_STOP)
        return runs[number] if number < len(runs) and runs[number].start < position else None

    def hashed_points(self, start: int, end: int, block_size: int) -> abc.Sequence[int]:
        """The positions in (start, end] at which prefixes are cached: the ends of blocks and of whole runs."""
        boundaries = range(start - start % block_size + block_size, end + 1, block_size)
        run_ends = [run.stop for run in self.whole_runs if start < run.stop <= end]
        return sorted({*boundaries, *run_ends}) if run_ends else boundaries

    def resume_points(self, limit: int, block_size: int) -> abc.Iterator[int]:
        """The positions up to `limit` at which a prefix hit may end, from the last to the first."""
        return (each for each in reversed(self.hashed_points(0, limit, block_size)) if not self.run_around(each))

    def prefix_hash(self, position: int, block_size: int) -> bytes:
        """Covers the adapter, and all tokens and media in the slots before `position`."""
        block, rest = divmod(position, block_size)
        self._hash_blocks(block, block_size)
        return self._extended(self._hashes[block], position - rest, position) if rest else self._hashes[block]

    def block_hashes(self, first: int, end: int, block_size: int) -> list[bytes]:
        """The prefix hashes at the ends of the blocks [first, end)."""
        self._hash_blocks(end, block_size)
        return self._hashes[first + 1 : end + 1]

    def _hash_blocks(self, num_blocks: int, block_size: int) -> None:
        for block in range(len(self._hashes) - 1, num_blocks):
            self._hashes.append(self._extended(self._hashes[-1], block * block_size, (block + 1) * block_size))

    def _extended(self, prefix_hash: bytes, first_slot: int, end_slot: int) -> bytes:
        start = self.tokens_in(first_slot)
        stop = self.tokens_in(end_slot)
        digest = hashlib.sha256(prefix_hash + array("I", self.token_ids[start:stop]).tobytes())
        for item in self.encoder_inputs.items_within(start, stop):
            if within := item.embeddings_within(start, stop):
                ends = item.token_indices[within[0]], item.token_indices[within[-1]]
                digest.update(b"%d %d %d %d " % (*ends, within.start, len(within)) + item.key)
        return digest.digest()
