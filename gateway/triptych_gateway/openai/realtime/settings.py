"""A transcription session's settings, and how `session.update` changes them."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError, Unsupported
from triptych_common.telemetry.usage import MAX_USER_CHARS
from triptych_gateway.openai.fields import Count, Many
from triptych_gateway.openai.parsing import first_error
from triptych_gateway.openai.types import Json

MODEL_PATH = "session.audio.input.transcription.model"
FORMAT_PATH = "session.audio.input.format"

_ENCODINGS = {
    "audio/pcm": pb.AUDIO_ENCODING_PCM16,
    "audio/pcmu": pb.AUDIO_ENCODING_G711_ULAW,
    "audio/pcma": pb.AUDIO_ENCODING_G711_ALAW,
}
_NULL_MEANS_OFF = ("turn_detection", "transcription")  # For any other field, it means the default.
_NO_EFFECT = ("id", "object", "expires_at", "create_response", "interrupt_response")
# OpenAI's fields that cannot be obeyed in full, each with the values that can be.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "session.type": ("transcription",),
    "session.include": ([],),
    "session.audio.input.noise_reduction": (),
    "session.audio.input.transcription.delay": (),
    "session.audio.input.turn_detection.type": ("server_vad",),
    "session.audio.input.turn_detection.idle_timeout_ms": (),
}
_PATHS = {  # By the last name in the `param` of the LLM service's error.
    **{name: f"session.audio.input.transcription.{name}" for name in ("model", "language", "prompt")},
    "hotwords": "session.audio.input.transcription.keywords",
    **{name: f"session.audio.input.turn_detection.{name}" for name in pb.TurnDetection.DESCRIPTOR.fields_by_name},
    "cache_salt": "session.cache_salt",
}


class _Section(BaseModel):
    """As with OpenAI, an unknown field is refused. It may be one of a conversation, or of the beta protocol."""

    model_config = ConfigDict(extra="forbid")


class _Format(_Section):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Annotated[int, Field(ge=8000, le=48_000)] = 0  # Until it gets its type's default.

    @model_validator(mode="after")
    def _with_rate(self) -> Self:
        self.rate = self.rate or (24_000 if self.type == "audio/pcm" else 8000)
        return self


class _Transcription(_Section):
    model: str = ""
    language: str = ""
    languages: Annotated[Many[str], Field(max_length=1)] | None = None
    prompt: str = ""
    keywords: Many[str] | None = None


class _TurnDetection(_Section):
    type: Literal["server_vad"] = "server_vad"
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
    prefix_padding_ms: Count = 300
    silence_duration_ms: Count = 500


class _Input(_Section):
    format: _Format = _Format()
    transcription: _Transcription = _Transcription()
    turn_detection: _TurnDetection | None = _TurnDetection()


class _Audio(_Section):
    input: _Input = _Input()


class Settings(_Section):
    """The `session` of OpenAI's events. `cache_salt` and the end user's name are Triptych's own."""

    type: Literal["transcription"] = "transcription"
    audio: _Audio = _Audio()
    include: Many[str] | None = None
    cache_salt: str = ""
    safety_identifier: str = ""
    user: str = ""

    def updated(self, update: Json) -> "Settings":
        """A copy with the fields that `update` names, at any depth. Raises a RequestError for a bad one."""
        try:
            return _Update.model_validate({"session": _merged(self.model_dump(), update, "session")}).session
        except ValidationError as invalid:
            raise first_error(invalid) from None

    def with_model(self, model: str) -> "Settings":
        return self.updated({"audio": {"input": {"transcription": {"model": model}}}})

    def options(self, request_id: str) -> pb.LiveOptions:
        heard, wanted = self.audio.input, self.audio.input.transcription
        if wanted.language and wanted.languages:
            raise Unsupported("Set `language` or `languages`, and make the other null.", _PATHS["language"])
        transcription = pb.TranscribeOptions(
            model=wanted.model,
            language=wanted.languages[0] if wanted.languages else wanted.language,
            prompt=wanted.prompt,
            hotwords=", ".join(wanted.keywords or ()),
            cache_salt=self.cache_salt,
            user=(self.safety_identifier or self.user)[:MAX_USER_CHARS],
            request_id=request_id,
            partial_text=True,
        )
        detection = heard.turn_detection
        return pb.LiveOptions(
            transcription=transcription,
            encoding=_ENCODINGS[heard.format.type],
            sample_rate=heard.format.rate,
            turn_detection=pb.TurnDetection(**detection.model_dump(exclude={"type"})) if detection else None,
        )


class _Update(BaseModel):
    """Makes the paths in errors start as the event's do."""

    session: Settings


@contextlib.contextmanager
def locating_errors() -> Iterator[None]:
    """Rewrites the `param` of an error in the block from the field of LiveOptions to that of `session.update`."""
    try:
        yield
    except RequestError as error:
        path = _PATHS.get((error.param or "").rpartition(".")[2])
        raise (error.at(path) if path else error) from None


def _merged(current: Json, update: Json, path: str) -> Json:
    """An object whose `type` changes starts from its defaults."""
    merged = dict(current) if update.get("type") in (None, current.get("type")) else {}
    for name, value in update.items():
        if name in _NO_EFFECT or (value is None and name not in _NULL_MEANS_OFF):
            merged.pop(name, None)
            continue
        _refuse_the_unsupported(f"{path}.{name}", value)
        old = merged.get(name)
        is_object = isinstance(value, dict)
        merged[name] = _merged(old if isinstance(old, dict) else {}, value, f"{path}.{name}") if is_object else value
    return merged


def _refuse_the_unsupported(path: str, value: Any) -> None:
    if path in _SUPPORTED_VALUES and value not in _SUPPORTED_VALUES[path]:
        only = "".join(f", or use `{each}`" for each in _SUPPORTED_VALUES[path])
        raise Unsupported(f"This server does not support that `{path}`; leave it out{only}.", path)
