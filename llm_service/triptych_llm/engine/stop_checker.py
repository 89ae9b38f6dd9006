"""Decides when an output ends."""

from typing import Literal

from triptych_llm.request import Stopping

FinishReason = Literal["stop", "length"]
StopReason = str | int  # One of a request's stop strings or stop tokens.


class StopChecker:
    """Checks one output against its stop tokens, its length and its stop strings.

    For each token, call `add_token` and then `add_text`. Nothing after a stop string is ever let through, and no part
    of it unless the request includes its stop.
    """

    def __init__(self, stopping: Stopping, eos_token_ids: frozenset[int], max_tokens: int) -> None:
        self.finish_reason: FinishReason | None = None
        self.stop_reason: StopReason | None = None
        self.num_tokens = 0
        self.max_tokens = max_tokens
        self._stopping = stopping
        self._eos_token_ids = eos_token_ids
        self._stop_token_ids = stopping.stop_token_ids(eos_token_ids)
        self._held = ""  # The end of the text, while it could be the start of a stop string.

    def add_token(self, token_id: int, is_final: bool = False) -> bool:
        """Says whether the token is part of the text. `is_final` says that a logits processor lets nothing follow."""
        self.num_tokens += 1
        if token_id in self._stop_token_ids or (is_final and token_id in self._eos_token_ids):
            self.finish_reason = "stop"
            self.stop_reason = token_id if token_id in self._stopping.token_ids else None
            return self._stopping.include_stop
        if is_final:
            self.finish_reason = "stop"
        elif self.num_tokens >= self.max_tokens:
            self.finish_reason = "length"
        return True

    def add_text(self, text: str) -> str:
        """Takes the token's text, and gives the text that can be sent now."""
        if not (stops := self._stopping.strings):
            return text
        text = self._held + text
        found = [(text.index(stop), stop) for stop in stops if stop in text]
        if found and self.num_tokens >= self._stopping.min_tokens:
            start, stop = min(found)
            self.finish_reason = "stop"
            self.stop_reason = stop
            return text[:start] + stop if self._stopping.include_stop else text[:start]
        if self.finish_reason:
            return text
        endings = (text[i:] for i in range(len(text) + 1))
        self._held = next(end for end in endings if any(stop != end and stop.startswith(end) for stop in stops))
        return text.removesuffix(self._held)
