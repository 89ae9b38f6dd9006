"""One of a request's answers, from the engine's tokens to what the caller gets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from triptych_llm.engine.core import Job, Token
from triptych_llm.structured_output.call_parser import CallDelta, CallParser
from triptych_llm.structured_output.logits_processor import GrammarGuide
from triptych_llm.usage import Usage

Ending = Literal["stop", "length", "tool_calls"]


class Logprob(NamedTuple):
    token_id: int
    text: bytes
    logprob: float


@dataclass(slots=True)
class Delta:
    index: int
    text: str
    token_ids: list[int]
    calls: Sequence[CallDelta] = ()
    logprobs: Sequence[Sequence[Logprob]] = ()  # For each token: its own, and then the likeliest.
    finish_reason: Ending | None = None
    usage: Usage | None = None


@dataclass
class Choice:
    job: Job
    guide: GrammarGuide | None
    parser: CallParser | None
    spell: Callable[[list[int]], bytes] | None  # If log probabilities are wanted.

    @property
    def ending(self) -> Ending:
        reason = self.job.answer.finish_reason
        assert reason
        return "tool_calls" if reason == "stop" and self.parser and self.parser.has_whole_calls else reason

    def delta(self, tokens: Sequence[Token]) -> Delta:
        last = tokens[-1].last
        if last and self.guide and self.guide.failure:
            raise self.guide.failure
        delta = Delta(self.job.choice, "".join(token.text for token in tokens), [token.id for token in tokens])
        if self.parser:
            delta.text, delta.calls = self.parser.add(delta.text, last)
        if spell := self.spell:
            scored = (token.scores for token in tokens if not self.job.answer.is_stop_token(token.id))
            delta.logprobs = [[Logprob(token, spell([token]), logprob) for token, logprob in each] for each in scored]
        if last:
            delta.finish_reason = self.ending
        return delta
