"""Decides when an output ends."""

from typing import Literal

from triptych_llm.request import Stopping

FinishReason = Literal["stop", "length"]


class StopChecker:
    """Checks one output against its stop tokens, its length and its stop strings.

    For each token, call `add_token` and then `add_text`. No part of a stop string is ever let through.
    """

    def __init__(self, stopping: Stopping, eos_token_ids: frozenset[int], max_tokens: int) -> None:
        self.stop_token_ids = stopping.token_ids if stopping.ignore_eos else stopping.token_ids | eos_token_ids
        self.finish_reason: FinishReason | None = None
        self.num_tokens = 0
        self._stopping = stopping
        self._max_tokens = max_tokens
        self._held = ""  # The end of the text, while it could be the start of a stop string.

    def add_token(self, token_id: int, is_final: bool = False) -> None:
        """`is_final` says that a logits processor lets nothing follow it."""
        self.num_tokens += 1
        if is_final or token_id in self.stop_token_ids:
            self.finish_reason = "stop"
        elif self.num_tokens >= self._max_tokens:
            self.finish_reason = "length"

    def add_text(self, text: str) -> str:
        """Takes the token's text, and gives the text that can be sent now."""
        text = self._held + text
        stops = self._stopping.strings
        if self.num_tokens >= self._stopping.min_tokens and (found := [text.index(s) for s in stops if s in text]):
            self.finish_reason = "stop"
            return text[: min(found)]
        if self.finish_reason or not stops:
            return text
        endings = (text[i:] for i in range(len(text) + 1))
        self._held = next(end for end in endings if any(stop != end and stop.startswith(end) for stop in stops))
        return text.removesuffix(self._held)
