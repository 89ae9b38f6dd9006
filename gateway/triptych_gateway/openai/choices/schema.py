"""The request fields that chat and text completions share."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from triptych_common.errors import InvalidRequest, Unsupported, quoted
from triptych_gateway.openai.fields import Count, Many, Positive, either
from triptych_gateway.openai.schema import GenerationRequest, StreamOptions

SchemaOrText = Annotated[dict[str, Any] | str | None, either("a JSON Schema, as an object or as text")]


class JsonSchema(BaseModel):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    """The format that the answer must have, in OpenAI's form."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _need_a_schema(self) -> Self:
        if self.type == "json_schema" and (not self.json_schema or self.json_schema.schema_ is None):
            raise InvalidRequest("A format of type json_schema needs a `schema`.", "response_format")
        return self


class StructuredOutputs(BaseModel):
    """The format that the answer must have, in vLLM's form."""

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


class ChoicesRequest(GenerationRequest):
    """The base of chat and text completion requests."""

    stream_options: StreamOptions | None = None
    n: Positive | None = None
    max_tokens: Count | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrText = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = Field(None, min_length=1)

    def formats(self) -> dict[str, tuple[Literal["json", "regex", "choice"], Any]]:
        """The output constraints that the body sets, as (kind, value) by field name. A valid body has at most one."""
        wanted = self.response_format
        structured = self.structured_outputs or StructuredOutputs.model_construct()
        schema: dict[str, Any] | None = {"type": "object"} if wanted and wanted.type == "json_object" else None
        if wanted and wanted.type == "json_schema" and wanted.json_schema:
            schema = wanted.json_schema.schema_
        formats: dict[str, tuple[Literal["json", "regex", "choice"], Any]] = {
            "response_format": ("json", schema),
            "structured_outputs.json": ("json", structured.json_),
            "structured_outputs.json_object": ("json", {"type": "object"} if structured.json_object else None),
            "structured_outputs.regex": ("regex", structured.regex),
            "structured_outputs.choice": ("choice", structured.choice),
            "guided_json": ("json", self.guided_json),
            "guided_regex": ("regex", self.guided_regex),
            "guided_choice": ("choice", self.guided_choice),
        }
        return {name: form for name, form in formats.items() if form[1] is not None}

    def locate(self, param: str) -> str:
        return next(iter(self.formats()), param) if param == "response_format" else param
