"""The requests of a load test and their arrival times."""

import base64
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from triptych_cli.bench import media
from triptych_cli.bench.settings import BenchSettings

DEFAULT_IMAGE_SIZE = (1024, 768)

# Common enough to be one token each in any English vocabulary.
_WORDS_TEXT = """time year people way day man thing woman life child world school state family student group country
problem hand part place case week company system program question work night point home water room mother area money
story fact month lot right study book eye job word business issue side kind head house service friend father power
hour game line end member law car city name team minute idea body back parent face level office door health person art
war history party result change morning reason research girl moment air teacher force foot boy age music market sense
plan college interest death course field role rate heart show leader light voice wife police mind price report son
view town road arm value building action model season player record paper space ground form event matter center"""
_WORDS = _WORDS_TEXT.split()
_BOUNDARY = "triptych-bench-5f0c2b9e7a4d41c8b6e3"
_TEXT, _IMAGE, _AUDIO, _ARRIVALS = range(4)


@dataclass(frozen=True)
class Workload:
    """A generator of request bodies and arrivals, which depend only on the settings, the model and the seed."""

    settings: BenchSettings
    model: str
    seed: int

    @property
    def route(self) -> str:
        return "/v1/chat/completions" if self.settings.endpoint == "chat" else "/v1/audio/transcriptions"

    @property
    def content_type(self) -> str:
        return "application/json" if self.settings.endpoint == "chat" else f"multipart/form-data; boundary={_BOUNDARY}"

    def body(self, index: int) -> bytes:
        return self._chat(index) if self.settings.endpoint == "chat" else self._transcription(index)

    def arrivals(self, rate: float) -> list[float]:
        """Each request's arrival, in seconds from the start.

        The gaps are exponential, and scaled so that every seed offers exactly the same mean rate.
        """
        gaps = self._rng(_ARRIVALS).exponential(size=self.settings.requests - 1)
        return [0.0, *(gaps.cumsum() / gaps.sum() * len(gaps) / rate).tolist()]

    def _rng(self, *key: int) -> np.random.Generator:
        """A random generator that is independent for each key, so that bodies can be built in any order."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def _chat(self, index: int) -> bytes:
        settings = self.settings
        parts: list[dict[str, Any]] = []
        for position in range(settings.image_count):
            kind, data = self._image(index, position)
            url = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
            parts.append({"type": "image_url", "image_url": {"url": url, "detail": settings.detail}})
        if settings.has_audio:
            kind, data = self._audio(index)
            clip = {"data": base64.b64encode(data).decode(), "format": kind}
            parts.append({"type": "input_audio", "input_audio": clip})
        rng = self._rng(_TEXT, 0 if settings.repeat == "all" else index)
        text = " ".join(rng.choice(_WORDS, settings.prompt_tokens))
        fields = self._fields(
            messages=[{"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}],
            max_tokens=settings.output_tokens,
            stream_options={"include_usage": True},
            ignore_eos=settings.vllm_fields or None,
        )
        return json.dumps(fields).encode()

    def _transcription(self, index: int) -> bytes:
        kind, data = self._audio(index)
        opening = f"--{_BOUNDARY}\r\nContent-Disposition: form-data; name="
        head = "".join(
            f'{opening}"{name}"\r\n\r\n{value if isinstance(value, str) else json.dumps(value)}\r\n'
            for name, value in self._fields(stream_include_usage=self.settings.vllm_fields or None).items()
        )
        head += f'{opening}"file"; filename="audio.{kind}"\r\nContent-Type: audio/{kind}\r\n\r\n'
        return head.encode() + data + f"\r\n--{_BOUNDARY}--\r\n".encode()

    def _fields(self, **own: Any) -> dict[str, Any]:
        """A request's fields with --extra-body laid over them, less those that are None."""
        fields = {"model": self.model, "stream": True, "temperature": 0} | own | (self.settings.extra_body or {})
        return {name: value for name, value in fields.items() if value is not None}

    def _image(self, index: int, position: int) -> media.Media:
        settings = self.settings
        distinct = settings.repeat == "none"
        rng = self._rng(_IMAGE, index if distinct else 0, position)
        if files := settings.image:
            path = files[(index * settings.image_count + position) % len(files)]
            return media.image_file(path, rng if distinct else None)
        return media.generated_image(settings.image_size or DEFAULT_IMAGE_SIZE, rng)

    def _audio(self, index: int) -> media.Media:
        settings = self.settings
        distinct = settings.repeat == "none"
        rng = self._rng(_AUDIO, index if distinct else 0)
        if settings.audio_seconds:
            return media.generated_audio(settings.audio_seconds, rng)
        return media.audio_file(settings.audio[index % len(settings.audio)], rng if distinct else None)
