"""What the JSON bodies share. They check types; the LLM service checks ranges, for gRPC callers too."""

import codecs
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic_core import PydanticCustomError

from triptych_common.errors import InvalidRequest, Unsupported

Body = TypeVar("Body", bound=BaseModel)
Item = TypeVar("Item")
FAIL_FAST = Field(fail_fast=True)  # An error for each of many wrong items would take far more memory than the body.
Many = Annotated[list[Item], FAIL_FAST]
Count = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[int, Field(ge=1, lt=2**32)]
Neutral = dict[str, tuple[Any, ...]]


def either(forms: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("either", "Input should be {forms}", {"forms": forms}) from None

    return WrapValidator(validate)


def _as_list(stop: Any) -> Any:
    return ([stop] if stop else []) if isinstance(stop, str) else stop


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(BaseModel):
    """The fields of every route that generates."""

    model_config = ConfigDict(extra="allow")

    # Fields of OpenAI's and vLLM's that would change the answer, with the values that do not.
    neutral: ClassVar[Neutral] = {
        "length_penalty": (1,),
        "skip_special_tokens": (True,),
        **dict.fromkeys(("bad_words", "logits_processors"), ([],)),
        **dict.fromkeys(("chat_template_kwargs", "mm_processor_kwargs"), ({},)),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "return_token_ids"), (False,)),
        **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "truncate_prompt_tokens", "guided_grammar"), ()),
        "moderation": (),
    }

    model: str | None = None
    stream: bool | None = None
    min_tokens: Count | None = None
    stop: Annotated[Many[str] | None, BeforeValidator(_as_list, str | Many[str] | None)] = None
    stop_token_ids: Many[Count] | None = None
    ignore_eos: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    logit_bias: Annotated[
        Annotated[dict[Count, float], FAIL_FAST] | None, either("an object from token ids to numbers")
    ] = None
    max_mm_tokens: Count | None = Field(None, description="A bound on the encoder tokens; images and video shrink.")
    cache_salt: str | None = None

    @model_validator(mode="after")
    def _refuse_the_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in self.neutral and value is not None and value not in self.neutral[name]:
                raise Unsupported(f"This server does not support `{name}`; leave it out.", name)
        return self

    def locate(self, param: str) -> str:
        """This body's name for a place in the GenerateRequest that was made of it."""
        return param


class DetokenizeRequest(BaseModel):
    model: str | None = None
    tokens: Many[Count]


BODIES: list[type[BaseModel]] = []
"""The routes parse their own bodies, so FastAPI must be told their schemas."""


def json_body(kind: type[BaseModel]) -> dict[str, Any]:
    BODIES.append(kind)
    content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
    return {"requestBody": {"required": True, "content": content}}


def first_fault(invalid: ValidationError) -> InvalidRequest:
    first = invalid.errors(include_input=False)[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
    return InvalidRequest(f"{param or 'The body'}: {first['msg']}.", param or None)


def parse(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as invalid:
        raise first_fault(invalid) from None
