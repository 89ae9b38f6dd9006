"""One output in the making."""

import copy
from collections import abc
from typing import Any, NamedTuple

from triptych_llm.engine.detokenizer import Detokenizer
from triptych_llm.engine.stop_checker import FinishReason, StopChecker, StopReason
from triptych_llm.reasoning.parser import ReasoningParser
from triptych_llm.scheduler.encoder_inputs import EncoderInput
from triptych_llm.scheduler.sequence import Sequence
from triptych_llm.scheduler.speculation import Speculation
from triptych_llm.speculation.drafter import Drafter
from triptych_llm.telemetry.request_stats import SequenceTimes
from triptych_llm.worker.layout import Layout
from triptych_llm.worker.protocol import Alignment, Logprob, SampledToken, ScoredToken
from triptych_llm.worker.sampler import SamplerConfig


class TokenOutput(NamedTuple):
    """A generated token, as the engine gives it out."""

    choice: int  # Which of its request's outputs it belongs to.
    token_id: int
    text: str  # What can be sent now, which may be less or more than this token's own.
    logprobs: abc.Sequence[Logprob]  # Empty for a stop token that is no part of the text.
    finish_reason: FinishReason | None
    stop_reason: StopReason | None
    gap_s: float  # Since the token before, or zero. The tokens of one step share its gap equally.
    reasoning: str = ""  # Like `text`, of the thinking that comes before it.
    num_reasoning_tokens: int = 0  # Of the whole output so far.


class SequenceState(Sequence):
    """A sequence, with all that the engine needs to turn it into an output.

    The engine's thread owns it from `EngineCore.add` on. Others may then only read its counts and times, and once its
    first token is out, its `prompt_scores` and `alignment_scores`.
    """

    def __init__(
        self,
        prompt_token_ids: abc.Sequence[int],
        media: abc.Sequence[EncoderInput],
        layout: Layout,
        sampler: SamplerConfig,
        detokenizer: Detokenizer,
        stop_checker: StopChecker,
        cache_salt: str = "",
        adapter: int = 0,
        tenant: abc.Hashable = "",
    ) -> None:
        super().__init__(prompt_token_ids, media, cache_salt, layout.cross_len, layout.cross_packing, adapter, tenant)
        self.layout = layout
        self.sampler = sampler
        self.choice = 0
        self.forks: list[SequenceState] = []  # The request's other choices. They start once this prompt is computed.
        self.times = SequenceTimes()
        self.prompt_scores: dict[int, ScoredToken] = {}  # By token index.
        self.alignment: Alignment | None = None
        self.alignment_scores: Any = None  # As in WorkerOutput.aligned.
        self.reasoning: ReasoningParser | None = None  # If the output may think. Stop strings see only its answer.
        self._detokenizer = detokenizer
        self._stop_checker = stop_checker

    def add_fork(self, sampler: SamplerConfig) -> None:
        """Adds a choice that differs only in its sampling."""
        other = self.fork()
        other.sampler = sampler
        other.choice = len(self.forks) + 1
        other.forks = []
        other.times = SequenceTimes()
        other.prompt_scores = {}
        other.reasoning = copy.copy(self.reasoning)
        other._detokenizer = copy.copy(self._detokenizer)
        other._stop_checker = copy.copy(self._stop_checker)
        self.forks.append(other)

    def draft_with(self, drafter: Drafter) -> None:
        """Lets it speculate. Each of `with_forks` needs a drafter of its own, once all forks have been added."""
        self.speculation = Speculation(drafter, self.num_prompt_tokens + self._stop_checker.max_tokens)

    def ask_for_alignment(self, alignment: Alignment) -> None:
        """It then ends with its prompt. Its tokens are compared with each other, so one step computes them all."""
        self.alignment = alignment
        self.keep_whole([range(self.layout.cross_len, self.num_prompt_tokens)])

    @property
    def with_forks(self) -> list["SequenceState"]:
        return [self, *self.forks]

    @property
    def num_reasoning_tokens(self) -> int:
        return self.reasoning.num_tokens if self.reasoning else 0

    @property
    def ends_with_next_token(self) -> bool:
        """Whether that is its last, whichever it is."""
        return self.num_output_tokens + 1 >= self._stop_checker.max_tokens

    def add_prompt_scores(self, scores: abc.Sequence[ScoredToken]) -> None:
        """Takes those of the first tokens that are `unscored`."""
        self.prompt_scores.update(zip(self.unscored, scores, strict=False))
        del self.unscored[: len(scores)]

    def add_outputs(self, tokens: abc.Sequence[SampledToken], now: float) -> list[TokenOutput]:
        """Takes the tokens of one step. Any after the output's end are dropped."""
        outputs = []
        gap_s = self.times.add_token(now) / len(tokens)
        for sampled in tokens:
            outputs.append(self.add_output(sampled, gap_s))
            if outputs[-1].finish_reason:
                break
        return outputs

    def add_output(self, sampled: SampledToken, gap_s: float) -> TokenOutput:
        token_id = sampled.token_id
        self.append(token_id)
        checker = self._stop_checker
        is_in_text = checker.add_token(token_id, sampled.is_final)
        text = self._detokenizer.add(token_id) if is_in_text else ""
        if checker.finish_reason:
            text += self._detokenizer.flush()
        reasoning = ""
        if self.reasoning:
            reasoning, text = self.reasoning.add(token_id, text, is_last=checker.finish_reason is not None)
        text = checker.add_text(text)
        logprobs = sampled.logprobs if is_in_text else ()
        ending = checker.finish_reason, checker.stop_reason
        return TokenOutput(self.choice, token_id, text, logprobs, *ending, gap_s, reasoning, self.num_reasoning_tokens)
