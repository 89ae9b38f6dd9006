"""Turns the engine's tokens into the deltas that a caller gets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from triptych_llm.engine.sequence_state import TokenOutput
from triptych_llm.engine.stop_checker import StopReason
from triptych_llm.speculation.prediction import PredictionTally
from triptych_llm.structured_output.calls.parser import CallParser
from triptych_llm.structured_output.calls.stream import CallDelta
from triptych_llm.usage import PredictionUsage, Usage

ChoiceFinishReason = Literal["stop", "length", "tool_calls"]


class TokenLogprob(NamedTuple):
    token_id: int
    text: bytes  # Which need not be whole characters.
    logprob: float
    rank: int = 0  # Only in a prompt: its place among all tokens, from 1.


@dataclass(slots=True)
class Delta:
    """The next piece of one choice."""

    index: int
    text: str
    token_ids: list[int]
    calls: Sequence[CallDelta] = ()
    logprobs: Sequence[Sequence[TokenLogprob]] = ()  # For each token: its own, and then the likeliest.
    finish_reason: ChoiceFinishReason | None = None
    stop_reason: StopReason | None = None
    usage: Usage | None = None
    reasoning: str = ""  # More of the thinking, which comes before `text`.
    num_reasoning_tokens: int = 0  # Of the whole choice so far.
    predicted: PredictionUsage | None = None  # What it adds to the request's.


@dataclass
class OutputProcessor:
    """One choice on the event loop. It parses tool calls, spells out log probabilities and counts predicted tokens."""

    call_parser: CallParser | None
    token_bytes: Callable[[int], bytes] | None  # If log probabilities are wanted.
    tally: PredictionTally | None = None

    def process(self, tokens: Sequence[TokenOutput]) -> Delta:
        """`tokens` are the choice's next ones."""
        last = tokens[-1]
        delta = Delta(last.choice, "".join(token.text for token in tokens), [token.token_id for token in tokens])
        delta.finish_reason = last.finish_reason
        delta.stop_reason = last.stop_reason
        if last.num_reasoning_tokens:
            delta.reasoning = "".join(token.reasoning for token in tokens)
            delta.num_reasoning_tokens = last.num_reasoning_tokens
        if self.call_parser:
            delta.text, delta.calls = self.call_parser.add(delta.text, last.finish_reason is not None)
            if last.finish_reason == "stop" and self.call_parser.has_whole_calls:
                delta.finish_reason = "tool_calls"
        if token_bytes := self.token_bytes:
            delta.logprobs = [
                [TokenLogprob(token_id, token_bytes(token_id), logprob) for token_id, logprob in token.logprobs]
                for token in tokens
                if token.logprobs
            ]
        if tally := self.tally:
            num_accepted = tally.add(delta.token_ids)
            delta.predicted = PredictionUsage(num_accepted, tally.num_unused if delta.finish_reason else 0)
        return delta


class NoOutput:
    """Stands in for the OutputProcessor of a choice that may have no tokens. The engine makes one, which is dropped."""

    def process(self, tokens: Sequence[TokenOutput]) -> Delta:
        return Delta(tokens[-1].choice, "", [], finish_reason="length")
