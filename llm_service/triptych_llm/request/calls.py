"""The whole request of each call."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from triptych_llm.request.checks import require
from triptych_llm.request.decoding import SamplingParams, Stopping, TokenLimits
from triptych_llm.request.lora import BASE, LoraRequest
from triptych_llm.request.messages import MediaPart, Message
from triptych_llm.request.prompting import MediaOptions, PromptOptions
from triptych_llm.request.reporting import OutputOptions
from triptych_llm.request.structure import ResponseFormat, Tools

_MAX_CHOICES = 128
_MAX_GROUP_CHARS = 256
_MAX_PREDICTION_BYTES = 1 << 20
_HELD_PER_PREDICTION_BYTE = 26  # With its indexes.
_MAX_KEY_CHARS = 1024

Value = TypeVar("Value")
WordTimes = Literal["aligned", "aligned or estimated"]


@dataclass(frozen=True)
class Request:
    """A Generate request: either messages or a raw prompt."""

    messages: tuple[Message, ...] = ()
    raw_prompt: str | tuple[int, ...] | None = None
    prompt_options: PromptOptions = field(default_factory=PromptOptions)
    media_options: MediaOptions = field(default_factory=MediaOptions)
    sampling: SamplingParams = field(default_factory=SamplingParams)
    token_limits: TokenLimits = field(default_factory=TokenLimits)
    stopping: Stopping = field(default_factory=Stopping)
    output_options: OutputOptions = field(default_factory=OutputOptions)
    max_mm_tokens: int | None = None
    cache_salt: str = ""  # Scoped to the tenant, so whatever is keyed by it keeps tenants apart.
    prompt_cache_key: str = ""  # Requests with equal ones send their images to the same encoders.
    num_choices: int = 1
    response_format: ResponseFormat | None = None
    tools: Tools = field(default_factory=Tools)
    group: str = ""  # Requests of one group share places in the batch, as the choices of one request do.
    lora: LoraRequest = BASE
    prediction: str | None = None  # A guess at the answer's text.
    tenant: str = ""

    def __post_init__(self) -> None:
        require(1 <= self.num_choices <= _MAX_CHOICES, "n", f"from 1 to {_MAX_CHOICES}")
        is_scored = self.output_options.prompt_logprobs is not None
        require(is_scored or self.stopping.max_tokens != 0, "max_tokens", "at least 1, or 0 with `prompt_logprobs`")
        key_chars = len(self.prompt_cache_key)
        require(key_chars <= _MAX_KEY_CHARS, "prompt_cache_key", f"at most {_MAX_KEY_CHARS} characters")
        require(len(self.group) <= _MAX_GROUP_CHARS, "group", f"at most {_MAX_GROUP_CHARS} characters")
        guess = (self.prediction or "")[: _MAX_PREDICTION_BYTES + 1]
        require(len(guess.encode()) <= _MAX_PREDICTION_BYTES, "prediction", "at most 1 MiB of text, in UTF-8")
        if self.raw_prompt is None:
            require(bool(self.messages), "messages", "a list of at least one message")
        else:
            require(not self.messages, "prompt", "unset when there are messages")
            require(not self.tools.offered, "tools", "unset when there is a `prompt`")

    @functools.cached_property
    def characters(self) -> int:
        """The length of all the text that goes into the prompt."""
        texts = [text for tool in self.tools.offered for text in (tool.name, tool.description, tool.parameters)]
        for message in self.messages:
            texts += (message.name, message.call_id, message.reasoning)
            texts += (part for part in message.parts if isinstance(part, str))
            texts += (text for call in message.calls for text in (call.id, call.name, call.arguments))
        return len(self.raw_prompt or ()) + sum(map(len, texts))

    @property
    def size_bytes(self) -> int:
        form = self.response_format.texts if self.response_format else ()
        options = (self.prompt_options.chat_template_kwargs, *dataclasses.astuple(self.media_options))
        text_bytes = self.characters + sum(map(len, (*form, *options)))
        text_bytes += _HELD_PER_PREDICTION_BYTE * len((self.prediction or "").encode())
        media_bytes = sum(len(part.data) + len(part.uuid) for part in self.media())
        return text_bytes + self.token_limits.size_bytes + media_bytes

    def media(self) -> Iterator[MediaPart]:
        return (part for message in self.messages for part in message.parts if isinstance(part, MediaPart))

    def with_media(self, replacements: Iterable[Iterable[MediaPart]]) -> "Request":
        """A copy with each media part replaced by the next of these, which may be several parts or none."""
        remaining = iter(replacements)
        messages = []
        for message in self.messages:
            parts: list[str | MediaPart] = []
            for part in message.parts:
                parts += [part] if isinstance(part, str) else next(remaining)
            messages.append(dataclasses.replace(message, parts=tuple(parts)))
        return dataclasses.replace(self, messages=tuple(messages))

    def in_own_order(self, rearranged: "Request", values: Iterable[Value]) -> list[Value]:
        """A value for each media item of a rearranged copy of this request, in the order of this one's items."""
        by_part = dict(zip(map(id, rearranged.media()), values, strict=True))
        return [by_part[id(part)] for part in self.media()]


@dataclass(frozen=True)
class SpeechRequest:
    """A recording to transcribe, and how."""

    audio: MediaPart
    language: str = ""
    translate: bool = False
    prompt: str = ""
    sampling: SamplingParams = field(default_factory=lambda: SamplingParams(temperature=0))
    cache_salt: str = ""  # As in Request.
    lora: LoraRequest = BASE
    short_segments: bool = False  # Whether none may last over 30 seconds.
    partial_text: bool = False  # Whether a segment's text is also wanted while it is written.
    tenant: str = ""
    hotwords: str = ""
    word_times: WordTimes | None = None
    # For hearing live audio again as it grows:
    usual_language: str = ""  # Without a `language`: the code of the one to keep, unless another is surely spoken.
    said: str = ""  # The transcript is made to begin with this. It must lie within the first window.
    is_unfinished: bool = False  # The audio stops anywhere, even within a word. So each window gets one try.

    def __post_init__(self) -> None:
        require(self.sampling.temperature <= 2, "temperature", "from 0 to 2")

    @property
    def known_language(self) -> str:
        """Empty if it is to be detected. Text that has been `said` holds the rest to its language."""
        return self.language or (self.usual_language if self.said else "")
