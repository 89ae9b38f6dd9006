"""The multipart form of a transcription or translation."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from typing import Literal

from pydantic import BaseModel, Field, ValidationError
from pydantic.json_schema import SkipJsonSchema
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import InvalidRequest, Unsupported
from triptych_common.telemetry.usage import MAX_USER_CHARS
from triptych_gateway.openai.fields import Seed, TopK
from triptych_gateway.openai.parsing import first_error

_PIECE_BYTES = 256 << 10
_MAX_FIELDS = 512  # Each keyword is one.
_REPEATED_FIELDS = ("timestamp_granularities", "keywords")
# Unsupported fields of OpenAI's and vLLM's APIs, each with the values that have no effect and so are accepted.
_NEUTRAL_VALUES: dict[str, tuple[str, ...]] = {
    "chunking_strategy": ("auto",),
    **dict.fromkeys(("include", "known_speaker_names", "known_speaker_references", "to_language"), ()),
    **dict.fromkeys(("languages", "transcript_mode", "max_completion_tokens"), ()),
    **dict.fromkeys(("use_beam_search", "ignore_eos", "watermarking"), ("false", "0")),
    "vllm_xargs": ("{}",),
}


class SpeechForm(BaseModel):
    """A recording to transcribe or translate, and the options for it."""

    file: bytes = Field(json_schema_extra={"format": "binary"})
    model: str = ""
    language: str = Field("", description="A code such as `de`. Default: detected.")
    prompt: str = ""
    hotwords: str = Field("", description="Names and terms to expect.")
    keywords: list[str] = Field([], description="More of them, one in each `keywords[]`.")
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = Field(
        [], description="`word` adds `words` to `verbose_json`, which always has `segments`."
    )
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: TopK = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: Seed | SkipJsonSchema[None] = Field(None, examples=[0])  # A form cannot send null.
    stream: bool = False
    stream_continuous_usage_stats: bool = Field(False, description="Puts the usage so far on every event.")
    cache_salt: str = ""
    safety_identifier: str = Field("", description="The end user, for the usage log.")
    user: str = Field("", description="The same, if there is no `safety_identifier`.")
    chunking_strategy: str = Field(
        "",
        description="`auto` cuts the recording at pauses into segments of at most 30 s, as `srt` and `vtt` always do.",
    )

    @property
    def wants_words(self) -> bool:
        return "word" in self.timestamp_granularities

    @property
    def wants_subtitles(self) -> bool:
        return self.response_format in ("srt", "vtt")

    def options(self, translate: bool, request_id: str) -> pb.TranscribeOptions:
        """Most have the same names there. Partial text is always asked for: a lost replica is billed by it."""
        shared = self.model_dump(include=set(pb.TranscribeOptions.DESCRIPTOR.fields_by_name))
        shared["user"] = (self.safety_identifier or self.user)[:MAX_USER_CHARS]
        shared["hotwords"] = ", ".join(filter(None, [self.hotwords, *self.keywords]))
        if self.wants_words:
            shared["word_times"] = pb.WORD_TIMES_ALIGNED
        elif self.wants_subtitles:
            shared["word_times"] = pb.WORD_TIMES_ALIGNED_OR_ESTIMATED
        is_cut = bool(self.chunking_strategy) or self.wants_subtitles
        return pb.TranscribeOptions(
            **shared, translate=translate, request_id=request_id, short_segments=is_cut, partial_text=True
        )


async def parse_form(headers: Headers, body: bytes) -> SpeechForm:
    """Parses and validates a multipart body that is already in memory. Failures are RequestErrors."""

    async def pieces() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(body), _PIECE_BYTES):
            yield body[start : start + _PIECE_BYTES]
            await asyncio.sleep(0)  # The parser itself never lets other requests run.

    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest("The body must be multipart/form-data, with the audio in the field `file`.")
    parser = MultiPartParser(headers, pieces(), max_files=1, max_fields=_MAX_FIELDS)
    parser.spool_max_size = len(body)  # It is in memory already, and need never reach a disk.
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise InvalidRequest(f"The form cannot be read: {getattr(error, 'message', error)}") from None
    try:
        if not isinstance(upload := form.get("file"), UploadFile):
            raise InvalidRequest("The form needs the audio as a file upload named `file`.", "file")
        fields = [(key.partition("[")[0], value) for key, value in form.multi_items() if value and key != "file"]
        _refuse_the_unsupported(fields)
        lists = {repeated: [value for name, value in fields if name == repeated] for repeated in _REPEATED_FIELDS}
        parsed = SpeechForm.model_validate(dict(fields) | lists | {"file": await upload.read()})
    except ValidationError as invalid:
        raise first_error(invalid) from None
    finally:
        await form.close()
    if parsed.wants_words and parsed.response_format != "verbose_json":
        raise InvalidRequest("Word timestamps need the `response_format` `verbose_json`.", "timestamp_granularities")
    return parsed


def _refuse_the_unsupported(fields: Iterable[tuple[str, object]]) -> None:
    """Clients write the same value differently in a form, so `False` passes for `false`."""
    for name, value in fields:
        if name in _NEUTRAL_VALUES and str(value).lower() not in _NEUTRAL_VALUES[name]:
            only = "".join(f", or use `{neutral}`" for neutral in _NEUTRAL_VALUES[name][:1])
            raise Unsupported(f"This server does not support that `{name}`; leave it out{only}.", name)
