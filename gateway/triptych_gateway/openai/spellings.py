"""Other servers' names for formats, media and limits. To ignore one would answer another question than was asked.

Where a schema has no field of that name, the request is refused with advice on how to spell it here.
"""

from typing import Any, ClassVar

from pydantic import BaseModel, model_validator
from pydantic_core import PydanticCustomError

Advice = dict[str, str]
"""From a field's name to what its sender should do instead."""

MISSPELLED = "misspelled"
"""The type of pydantic's error for such a field. Its context has the `field`, relative to the error's location."""

FORMAT_FIELDS = (
    *("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice"),  # OpenAI, vLLM
    *("json_schema", "schema", "format", "regex", "choice"),  # llama.cpp, Ollama, SGLang
    *("output_format", "response_schema", "responseSchema", "responseJsonSchema"),  # Anthropic, Gemini
    *("response_mime_type", "responseMimeType"),
    *("grammar", "grammar_string", "guided_grammar", "ebnf", "structural_tag"),  # llama.cpp, TabbyAPI, vLLM, SGLang
)
MEDIA_FIELDS = (
    *("image", "images", "image_url", "image_urls", "image_data", "image_base64"),
    *("audio", "audios", "audio_url", "audio_data", "input_audio"),
    *("video", "videos", "video_url", "video_data"),
    *("multi_modal_data", "multimodal_data", "attachments", "experimental_attachments"),
)
PART_FIELDS = (
    *("image", "images", "audio", "video", "source", "inline_data", "inlineData"),
    *("image_pil", "image_embeds", "audio_embeds", "video_embeds", "prompt_embeds"),
)
LENGTH_FIELDS = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens"),
    *("max_new_tokens", "n_predict", "num_predict"),
)
STOP_FIELDS = ("stop_sequences", "stopSequences")
TOOL_SCHEMA_FIELDS = ("input_schema", "inputSchema", "schema")
WRAPPER_FIELDS = (
    *("extra_body", "nvext", "options", "parameters", "sampling_params"),
    *("generation_config", "generationConfig", "output_config", "text"),
)
"""Objects in which other servers take such fields."""

MEDIA_SIZE_ADVICE: Advice = {
    **dict.fromkeys(
        ("min_pixels", "max_pixels", "total_pixels", "resized_width", "resized_height", "max_dynamic_patch"),
        "set the size with `detail`, or with the request's `max_mm_tokens` or `mm_processor_kwargs`",
    ),
    **dict.fromkeys(
        ("fps", "num_frames", "nframes", "min_frames", "max_frames"),
        "choose the frames with the request's `media_io_kwargs`, or send them as data:video/jpeg;base64,A,B,C",
    ),
    **dict.fromkeys(("video_start", "video_end"), "cut the video before you send it"),
}
FILE_ADVICE: Advice = {"file_id": "this server stores no files, so send it as `file_data`, with a `uuid` to reuse it"}
TOOL_ADVICE: Advice = dict.fromkeys(TOOL_SCHEMA_FIELDS, "name it `parameters`")

_NO_EFFECT: tuple[Any, ...] = (None, False, -1, "", [], {}, "text", "text/plain", {"type": "text"}, {"url": ""})


def has_effect(value: Any) -> bool:
    """Whether a value asks for anything. Many clients send every field that they know, most of them empty."""
    return value not in _NO_EFFECT


def misspelled(field: str, advice: str) -> PydanticCustomError:
    context = {"field": field, "advice": advice}
    return PydanticCustomError(MISSPELLED, "This server does not take that here; {advice}", context)


def refuse_spellings(fields: Any, advice: Advice, prefix: str = "") -> None:
    """Within a validator, refuses an object that sets a field which `advice` names. Other values pass."""
    if isinstance(fields, dict) and not advice.keys().isdisjoint(fields.keys()):
        for name in sorted(advice.keys() & fields.keys()):
            if has_effect(fields[name]):
                raise misspelled(prefix + name, advice[name])


class SpellChecked(BaseModel):
    """An object within a body that ignores unknown fields, except those in `advice`."""

    advice: ClassVar[Advice] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_spellings(cls, fields: Any) -> Any:
        refuse_spellings(fields, cls.advice)
        return fields
