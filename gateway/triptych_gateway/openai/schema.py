"""The request fields that chat, text completions and Responses share.

The schemas check types only. The LLM service checks ranges, so that gRPC callers get the same checks.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from triptych_common.errors import Unsupported
from triptych_common.telemetry.usage import MAX_USER_CHARS
from triptych_gateway.openai import spellings
from triptych_gateway.openai.fields import FAIL_FAST, Count, Many, Seed, TopK, as_label, either

NeutralValues = dict[str, tuple[Any, ...]]

_MAX_ID_CHARS = 128


def _as_list(stop: Any) -> Any:
    return ([stop] if stop else []) if isinstance(stop, str) else stop


def _usable_id(given: Any) -> str | None:
    """An id is only a label, so one that is too long for every chunk to repeat is dropped, not refused."""
    return given if isinstance(given, str) and len(given) <= _MAX_ID_CHARS else None


def _as_user(given: Any) -> str | None:
    label = as_label(given)
    return label and label[:MAX_USER_CHARS]


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(BaseModel):
    """The base of every body that asks for generation: the model, sampling and stopping.

    Unknown fields are ignored, except those in `neutral_values` and those that `spellings` names.
    """

    model_config = ConfigDict(extra="allow")

    # Unsupported fields of OpenAI's and vLLM's APIs, each with the values that have no effect and so are accepted.
    neutral_values: ClassVar[NeutralValues] = {
        "length_penalty": (1,),
        "vllm_xargs": ({},),
        "thinking_token_budget": (-1,),
        "repetition_detection": ({}, {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0}),
        **dict.fromkeys(("logits_processors", "logprob_token_ids"), ([],)),
        **dict.fromkeys(("use_beam_search", "watermarking", "return_weight_versions"), (False,)),
        **dict.fromkeys(("stop_regex", "moderation"), ()),
    }
    # How this API spells what others spell differently.
    format_advice: ClassVar[str]
    media_advice: ClassVar[str]
    system_advice: ClassVar[str]
    length_field: ClassVar[str]

    model: str | None = None
    stream: bool | None = None
    min_tokens: Count | None = None
    stop: Annotated[Many[str] | None, BeforeValidator(_as_list, str | Many[str] | None)] = None
    stop_token_ids: Many[Count] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: TopK | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: Seed | None = None
    logit_bias: Annotated[
        Annotated[dict[Count, float], FAIL_FAST] | None, either("an object from token ids to numbers")
    ] = None
    bad_words: Many[str] | None = None
    allowed_token_ids: Many[Count] | None = Field(None, min_length=1)
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**63)] | None = Field(
        None, description="Cuts a longer prompt to this many tokens. -1 means what the context leaves."
    )
    truncation_side: Literal["left", "right"] | None = None
    max_mm_tokens: Count | None = Field(None, description="A bound on the encoder tokens; images and video shrink.")
    cache_salt: str | None = None
    prompt_cache_key: str | None = Field(
        None, description="Requests with the same one send their images to the same encoder, to share its tiles."
    )
    request_id: Annotated[str | None, BeforeValidator(_usable_id)] = Field(
        None, description="For the reply's `id`, unless there is an X-Request-Id."
    )
    safety_identifier: Annotated[str | None, BeforeValidator(_as_user)] = Field(
        None, description="The end user, for the usage log."
    )
    user: Annotated[str | None, BeforeValidator(_as_user)] = Field(
        None, description="The same, if there is no `safety_identifier`."
    )

    @property
    def end_user(self) -> str:
        return self.safety_identifier or self.user or ""

    @model_validator(mode="after")
    def _refuse_the_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in self.neutral_values and value is not None and value not in self.neutral_values[name]:
                raise Unsupported(f"This server does not support `{name}`; leave it out.", name)
        return self

    @model_validator(mode="after")
    def _refuse_other_spellings(self) -> Self:
        if unknown := self.model_extra:
            advice = self._advice()
            spellings.refuse_spellings(unknown, advice)
            for wrapper in spellings.WRAPPER_FIELDS:
                spellings.refuse_spellings(unknown.get(wrapper), advice, f"{wrapper}.")
        return self

    def _advice(self) -> spellings.Advice:
        """The advice for other servers' fields. Their limits are harmless beside this API's own."""
        advice = {
            **dict.fromkeys(spellings.FORMAT_FIELDS, self.format_advice),
            **dict.fromkeys(spellings.MEDIA_FIELDS, self.media_advice),
            "system": self.system_advice,
        }
        if self.model_fields_set.isdisjoint(type(self).model_fields.keys() & spellings.LENGTH_FIELDS):
            advice |= dict.fromkeys(spellings.LENGTH_FIELDS, f"use `{self.length_field}`")
        if not self.stop:
            advice |= dict.fromkeys(spellings.STOP_FIELDS, "use `stop`")
        return advice

    def locate(self, param: str) -> str:
        """Maps a path in the GenerateRequest that was built from this body to the path in the body itself."""
        return param
