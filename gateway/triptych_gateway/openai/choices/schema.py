"""The JSON of a text completion, and what it shares with a chat request."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from triptych_common.errors import InvalidRequest, Unsupported, quoted
from triptych_gateway.openai.schema import Count, Generation, Many, Positive, StreamOptions, either

_MAX_CHOICES = 128

SchemaOrText = Annotated[dict[str, Any] | str | None, either("a JSON Schema, as an object or as text")]


class JsonSchema(BaseModel):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _need_a_schema(self) -> Self:
        if self.type == "json_schema" and (not self.json_schema or self.json_schema.schema_ is None):
            raise InvalidRequest("A format of type json_schema needs a `schema`.", "response_format")
        return self


class StructuredOutputs(BaseModel):
    """vLLM's spelling."""

    model_config = ConfigDict(extra="allow")

    json_: SchemaOrText = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Many[str] | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        if name := next((name for name, value in (self.model_extra or {}).items() if value), None):
            message = f"structured_outputs takes json, json_object, regex or choice, not {quoted(name)}."
            raise Unsupported(message, "structured_outputs")
        return self


class ChoicesRequest(Generation):
    stream_options: StreamOptions | None = None
    n: Positive | None = None
    max_tokens: Count | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrText = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = Field(None, min_length=1)

    def formats(self) -> dict[str, tuple[Literal["json", "regex", "choice"], Any]]:
        """What each of the fields that were given asks for."""
        wanted, other = self.response_format, self.structured_outputs or StructuredOutputs.model_construct()
        schema: dict[str, Any] | None = {"type": "object"} if wanted and wanted.type == "json_object" else None
        if wanted and wanted.type == "json_schema" and wanted.json_schema:
            schema = wanted.json_schema.schema_
        formats: dict[str, tuple[Literal["json", "regex", "choice"], Any]] = {
            "response_format": ("json", schema),
            "structured_outputs.json": ("json", other.json_),
            "structured_outputs.json_object": ("json", {"type": "object"} if other.json_object else None),
            "structured_outputs.regex": ("regex", other.regex),
            "structured_outputs.choice": ("choice", other.choice),
            "guided_json": ("json", self.guided_json),
            "guided_regex": ("regex", self.guided_regex),
            "guided_choice": ("choice", self.guided_choice),
        }
        return {name: form for name, form in formats.items() if form[1] is not None}

    def locate(self, param: str) -> str:
        return next(iter(self.formats()), param) if param == "response_format" else param


class CompletionRequest(ChoicesRequest):
    neutral = ChoicesRequest.neutral | {"suffix": ("",), "add_special_tokens": (True,), "prompt_embeds": ()}

    prompt: Annotated[str | Many[str] | Many[Count] | Many[Many[Count]], either("text, token ids, or a list of either")]
    max_tokens: Count | None = 16
    logprobs: Count | None = None
    echo: bool | None = None
    best_of: Positive | None = None

    @property
    def prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_batch else [self.prompt]

    @model_validator(mode="after")
    def _refuse_combinations(self) -> Self:
        if len(self.prompts) > 1 and len(self.prompts) * (self.n or 1) > _MAX_CHOICES:
            raise InvalidRequest(f"The number of prompts times `n` must be at most {_MAX_CHOICES}.", "prompt")
        if self.best_of not in (None, 1, self.n):
            raise Unsupported("This server supports `best_of` only where it equals `n`.", "best_of")
        if self.echo and (self.logprobs is not None or not isinstance(self.prompts[0], str)):
            raise Unsupported("This server supports `echo` only for text, and without `logprobs`.", "echo")
        return self

    def locate(self, param: str) -> str:
        return "logprobs" if param == "top_logprobs" else super().locate(param)
