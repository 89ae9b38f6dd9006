"""A request's settings for making its prompt."""

from dataclasses import dataclass
from typing import Literal

from triptych_llm.request.checks import require


@dataclass(frozen=True)
class PromptOptions:
    """How messages or text become the prompt's tokens."""

    chat_template_kwargs: str = ""  # JSON text, which is parsed and checked off the event loop.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # If None, only where the model's processor does.
    truncate_prompt_tokens: int | None = None  # -1 means what the context leaves beside the answer.
    truncation_side: Literal["left", "right"] = "left"

    def __post_init__(self) -> None:
        opens_and_continues = self.add_generation_prompt and self.continue_final_message
        require(not opens_and_continues, "add_generation_prompt", "false when `continue_final_message` is set")
        most = self.truncate_prompt_tokens
        require(most is None or most == -1 or most >= 1, "truncate_prompt_tokens", "at least 1, or -1")


@dataclass(frozen=True)
class MediaOptions:
    """A request's own settings for its media. Each is JSON text, which is parsed and checked off the event loop."""

    mm_processor_kwargs: str = ""
    media_io_kwargs: str = ""
