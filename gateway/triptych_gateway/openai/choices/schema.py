"""The request fields that chat and text completions share."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from triptych_common.errors import InvalidRequest, Unsupported, quoted
from triptych_gateway.openai.fields import Count, Many, Positive, either
from triptych_gateway.openai.schema import GenerationRequest, StreamOptions
from triptych_gateway.openai.spellings import SpellChecked, has_effect, misspelled

SchemaOrText = Annotated[dict[str, Any] | str | None, either("a JSON Schema, as an object or as text")]
Format = tuple[Literal["json", "regex", "choice"], Any]

_ANY_OBJECT = {"type": "object"}
_WRAPPER_KEYS = ("schema", "json_schema")
_FORMAT_ADVICE = (
    'set `response_format` to {"type": "json_schema", "json_schema": {"schema": ...}}, '
    'or `structured_outputs` to {"regex": ...} or {"choice": [...]}'
)


class JsonSchema(BaseModel):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(SpellChecked):
    """The format that the answer must have, in OpenAI's form or with the `schema` beside the `type`."""

    advice = dict.fromkeys(("value", "grammar", "regex", "pattern"), _FORMAT_ADVICE)

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _refuse_a_bare_schema(cls, fields: Any) -> Any:
        wrapper = fields.get("json_schema") if isinstance(fields, dict) else None
        if isinstance(wrapper, dict) and "schema" not in wrapper and wrapper.keys() - {"name", "description", "strict"}:
            raise misspelled("json_schema", "put the JSON Schema one level down, in `json_schema.schema`")
        return fields

    @model_validator(mode="after")
    def _need_one_schema(self) -> Self:
        schemas = self._schemas()
        if self.type == "json_schema" and not schemas:
            raise InvalidRequest("A format of type json_schema needs a `schema`.", "response_format")
        if self.type == "text" and any(schemas):
            raise InvalidRequest("A format with a `schema` needs the type json_schema, not text.", "response_format")
        if schemas and schemas[0] != schemas[-1]:
            raise InvalidRequest("Give only one of `json_schema.schema` and `schema`.", "response_format")
        return self

    def required_schema(self) -> dict[str, Any] | None:
        """The schema that the answer must match, or None for free text."""
        if self.type == "text":
            return None
        schema = next(iter(self._schemas()), None)
        return schema if self.type == "json_schema" else schema or _ANY_OBJECT

    def _schemas(self) -> list[dict[str, Any]]:
        given = (self.json_schema.schema_ if self.json_schema else None, self.schema_)
        return [schema for schema in given if schema is not None]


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

    format_advice = _FORMAT_ADVICE
    length_field = "max_tokens"

    stream_options: StreamOptions | None = None
    n: Positive | None = None
    max_tokens: Count | None = Field(default=None, validation_alias=AliasChoices("max_tokens", "max_output_tokens"))
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrText = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = Field(None, min_length=1)
    json_schema: SchemaOrText = Field(None, description="As llama.cpp and SGLang spell `guided_json`.")
    regex: str | None = Field(None, description="As SGLang spells `guided_regex`.")
    format: Annotated[Literal["json", "text", ""] | dict[str, Any] | None, either("'json' or a JSON Schema")] = Field(
        None, description="As Ollama spells `response_format`."
    )

    @model_validator(mode="after")
    def _refuse_a_wrapped_schema(self) -> Self:
        """OpenAI's wrappers would pass for schemas that allow anything."""
        for name in ("json_schema", "format"):
            if isinstance(schema := getattr(self, name), dict) and not schema.keys().isdisjoint(_WRAPPER_KEYS):
                raise misspelled(name, _FORMAT_ADVICE)
        return self

    def formats(self) -> dict[str, Format]:
        """The output constraints that the body sets, by field name, less repeats. A valid body has at most one."""
        structured = self.structured_outputs or StructuredOutputs.model_construct()
        ollama_schema = self.format if has_effect(self.format) else None
        given: dict[str, Format] = {
            "response_format": ("json", self.response_format.required_schema() if self.response_format else None),
            "structured_outputs.json": ("json", structured.json_),
            "structured_outputs.json_object": ("json", _ANY_OBJECT if structured.json_object else None),
            "structured_outputs.regex": ("regex", structured.regex),
            "structured_outputs.choice": ("choice", structured.choice),
            "guided_json": ("json", self.guided_json),
            "guided_regex": ("regex", self.guided_regex),
            "guided_choice": ("choice", self.guided_choice),
            "json_schema": ("json", self.json_schema or None),
            "regex": ("regex", self.regex or None),
            "format": ("json", _ANY_OBJECT if ollama_schema == "json" else ollama_schema),
        }
        formats: dict[str, Format] = {}
        for name, form in given.items():
            if form[1] is not None and form not in formats.values():
                formats[name] = form
        return formats

    def locate(self, param: str) -> str:
        return next(iter(self.formats()), param) if param == "response_format" else param
