"""Turns generated tokens into text that is safe to send, and decides when the answer ends."""

from collections.abc import Sequence
from typing import Literal

from triptych_llm.request import Stopping
from triptych_llm.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]

_INCOMPLETE = "\ufffd"


class Detokenizer:
    """Decodes a sliding window, since a token's text can depend on its neighbours, and a character on several."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._window = [] if _INCOMPLETE in tokenizer.decode(prompt[-1:]) else list(prompt[-1:])
        self._settled = len(self._window)  # Tokens of the window that are there only as context.
        self._given = len(tokenizer.decode(self._window))  # Characters of the window already given out.

    def add(self, token: int) -> str:
        if not self._tokenizer.has_text(token):
            return ""
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        new = text.rstrip(_INCOMPLETE)[self._given :]
        self._given += len(new)
        if not text.endswith(_INCOMPLETE):
            del self._window[: self._settled]
            self._settled, self._given = len(self._window), len(self._tokenizer.decode(self._window))
        return new

    def flush(self) -> str:
        """What is left when the answer ends within a character."""
        return self._tokenizer.decode(self._window)[self._given :]


class Answer:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stopping: Stopping, eos: frozenset[int], max_tokens: int
    ) -> None:
        self.length = 0
        self.finish_reason: FinishReason | None = None
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._stopping, self._max_tokens = stopping, max_tokens
        self._stop_tokens = stopping.token_ids if stopping.ignore_eos else stopping.token_ids | eos
        self._held = ""  # The end of the text, while it could be the start of a stop string.

    @property
    def banned(self) -> frozenset[int]:
        """What the next token may not be."""
        return self._stop_tokens if self.length < self._stopping.min_tokens else frozenset()

    def is_stop_token(self, token: int) -> bool:
        return token in self._stop_tokens

    def add(self, token: int, completes: bool = False) -> str:
        """The text that can be sent now. A token that `completes` its guide's rules is the last."""
        self.length += 1
        text = self._held
        if token in self._stop_tokens:
            self.finish_reason = "stop"
        else:
            text += self._detokenizer.add(token)
            if completes or self.length >= self._max_tokens:
                self.finish_reason = "stop" if completes else "length"
        if self.finish_reason:
            text += self._detokenizer.flush()

        stops = self._stopping.strings
        if self.length >= self._stopping.min_tokens and (found := [text.index(s) for s in stops if s in text]):
            self.finish_reason = "stop"
            return text[: min(found)]
        if self.finish_reason or not stops:
            return text
        endings = (text[i:] for i in range(len(text) + 1))
        self._held = next(end for end in endings if any(stop != end and stop.startswith(end) for stop in stops))
        return text.removesuffix(self._held)
