"""What a request wants to be told, besides its answer."""

from dataclasses import dataclass

from triptych_llm.request.checks import require

_MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class OutputOptions:
    """What the events of an answer hold."""

    skip_special_tokens: bool = True
    shows_doctags: bool = True  # They are skipped only if the request itself says to skip special tokens.
    top_logprobs: int | None = None  # How many of the likeliest tokens come with each of the answer's.
    prompt_logprobs: int | None = None  # The same for the prompt's.
    return_token_ids: bool = False  # The prompt's. The answer's always come.
    return_prompt_text: bool = False
    split_reasoning: bool = False  # Thinking then comes apart from the text, and only the text is held to a format.

    def __post_init__(self) -> None:
        require((self.top_logprobs or 0) <= _MAX_TOP_LOGPROBS, "top_logprobs", f"from 0 to {_MAX_TOP_LOGPROBS}")
        require((self.prompt_logprobs or 0) <= _MAX_TOP_LOGPROBS, "prompt_logprobs", f"from 0 to {_MAX_TOP_LOGPROBS}")

    @property
    def has_logprobs(self) -> bool:
        return self.top_logprobs is not None or self.prompt_logprobs is not None
