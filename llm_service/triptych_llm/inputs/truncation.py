"""Cuts a prompt to the length that a request's `truncate_prompt_tokens` asks for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from triptych_common.errors import InvalidRequest
from triptych_llm.inputs.prompt import PromptLimits
from triptych_llm.request import Request, require
from triptych_llm.tokenizer import Tokenizer

_PARAM = "truncate_prompt_tokens"
_SPARE_TOKENS = 1024  # Near a cut in the text, tokens differ from those of the whole. These are thrown away.
_FIRST_CHARS_PER_TOKEN = 6


@dataclass(frozen=True)
class Truncation:
    """Removes tokens from one end of a prompt. It never removes media, nor what the tokenizer added at that end."""

    max_tokens: int
    from_left: bool
    num_added: int  # Tokens that the tokenizer added at that end, such as a beginning-of-text token.
    placeholder_ids: Collection[int]

    @classmethod
    def of(
        cls,
        request: Request,
        limits: PromptLimits,
        tokenizer: Tokenizer,
        placeholder_ids: Collection[int],
        adds_special_tokens: bool,
    ) -> Self | None:
        """None if the request asks for none, or for one that would leave no room for an answer."""
        options = request.prompt_options
        max_tokens = options.truncate_prompt_tokens
        if max_tokens is None or max_tokens >= limits.max_model_len:
            return None
        if max_tokens == -1:
            max_tokens = limits.max_model_len - _answer_tokens(request, limits)
            require(max_tokens >= 1, "max_tokens", f"below the context's {limits.max_model_len} when {_PARAM} is -1")
        from_left = options.truncation_side == "left"
        adds_tokens = adds_special_tokens and not isinstance(request.raw_prompt, tuple)
        num_before, num_after = tokenizer.num_added_tokens() if adds_tokens else (0, 0)
        has_media = any(request.media())
        return cls(max_tokens, from_left, num_before if from_left else num_after, placeholder_ids if has_media else ())

    def shorten(self, text: str, tokenizer: Tokenizer) -> str:
        """An end of the text that has all the tokens that will stay. The rest is never tokenized."""
        enough = self.max_tokens + _SPARE_TOKENS
        num_chars = enough * _FIRST_CHARS_PER_TOKEN
        while num_chars < len(text):
            end = text[-num_chars:] if self.from_left else text[:num_chars]
            if len(tokenizer.encode(end)) >= enough:
                return end
            num_chars *= 2
        return text

    def num_removable(self, token_ids: Sequence[int]) -> int:
        """How many tokens could go before a media item would."""
        inwards = token_ids if self.from_left else reversed(token_ids)
        placeholders = (index for index, token_id in enumerate(inwards) if token_id in self.placeholder_ids)
        return next(placeholders, len(token_ids)) - self.num_added

    def cut(self, token_ids: list[int], length: int, num_removable: int) -> list[int]:
        """Removes as many tokens as `length` is over the limit. It is more than theirs if placeholders will repeat."""
        excess = length - self.max_tokens
        if excess <= 0:
            return token_ids
        if excess > num_removable:
            raise self.reaches_media()
        start = self.num_added if self.from_left else len(token_ids) - self.num_added - excess
        return token_ids[:start] + token_ids[start + excess :]

    def reaches_media(self) -> InvalidRequest:
        return InvalidRequest(
            f"Cutting the prompt to {self.max_tokens} tokens would cut off media. Raise {_PARAM}, leave the media out, "
            "or shrink it with max_mm_tokens.",
            _PARAM,
        )


def _answer_tokens(request: Request, limits: PromptLimits) -> int:
    """The context to leave for the answer. Beside media, it is no less than any prompt with media must leave."""
    max_tokens = request.stopping.max_tokens
    if any(request.media()):
        return max(max_tokens or 0, limits.min_output_tokens)
    return min(limits.min_output_tokens, limits.max_model_len // 2) if max_tokens is None else max(max_tokens, 1)
