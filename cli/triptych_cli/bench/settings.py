"""The flags of `triptych bench`."""

import os
import re
import shlex
from dataclasses import dataclass
from typing import Any

from triptych_cli.rest import ServerSettings
from triptych_common.errors import StartupError
from triptych_common.settings import json_object, one_of, positive, setting, whole

_DAY_S = 86_400
_MILLISECONDS = positive(1000 * _DAY_S)


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)[x×](\d+)", text.lower())):
        raise ValueError("expected a size such as 1280x720")
    return whole(1, 16384)(match[1]), whole(1, 16384)(match[2])


def _paths(text: str) -> tuple[str, ...]:
    return tuple(os.path.expanduser(path) for path in shlex.split(text))


def _picture_path(text: str) -> str:
    if not text.lower().endswith((".png", ".svg", ".pdf")):
        raise ValueError("expected a name that ends in .png, .svg or .pdf")
    return os.path.expanduser(text)


@dataclass(frozen=True, kw_only=True)
class BenchSettings(ServerSettings):
    """The server to test, the load, the requests' content, and the report. Conflicting flags are refused."""

    served_model_name: str | None = setting(None, str, "NAME", "The model to ask. Default: the first in /v1/models.")
    endpoint: str = setting("chat", one_of("chat", "transcriptions"), "NAME", "chat or transcriptions.")

    requests: int = setting(100, whole(1), "N", "Requests to measure.")
    concurrency: int | None = setting(None, whole(1), "N", "Keep N requests in flight. Default: 1.")
    rate: float | None = setting(None, positive(1e6), "R", "Instead, start R a second, as Poisson arrivals.")
    request_timeout: float = setting(600, positive(_DAY_S), "SECONDS", "A request that takes longer has failed.")

    prompt_tokens: int = setting(128, whole(1), "N", "Words in each prompt; each is about one token.")
    output_tokens: int = setting(128, whole(1), "N", "Tokens in each answer.")
    images: int | None = setting(None, whole(1), "N", "Images in each request. Default: 0, or 1 with --image[-size].")
    image_size: tuple[int, int] | None = setting(None, _size, "WxH", "Of generated images. Default: 1024x768.")
    image: tuple[str, ...] = setting((), _paths, "FILE…", "Your own images, taken in turn.")
    detail: str = setting("auto", one_of("auto", "low", "high"), "DETAIL", "auto, low or high, for images.")
    audio_seconds: float | None = setting(None, positive(7200), "SECONDS", "Generated audio in each request.")
    audio: tuple[str, ...] = setting((), _paths, "FILE…", "Your own recordings, one a request, taken in turn.")
    repeat: str = setting("none", one_of("none", "media", "all"), "WHAT", "What caches may reuse: none, media or all.")
    seed: int | None = setting(None, whole(0), "N", "Fixes the requests and their arrivals. Default: a new one.")
    vllm_fields: bool = setting(True, bool, "", "Send ignore_eos or stream_include_usage, which OpenAI's API lacks.")
    extra_body: dict[str, Any] | None = setting(None, json_object, "JSON", "More request fields; null removes one.")

    goodput_ttft: float = setting(2000, _MILLISECONDS, "MS", "Goodput's limit on the time to the first token.")
    goodput_tpot: float = setting(100, _MILLISECONDS, "MS", "Goodput's limit on the time per output token.")
    goodput_total: float | None = setting(None, _MILLISECONDS, "MS", "Goodput's limit on a request's total time.")
    json: str | None = setting(None, os.path.expanduser, "FILE", "Write the report as JSON; - means stdout.")
    plot: str | None = setting(None, _picture_path, "FILE", "Draw the report as a .png, .svg or .pdf.")

    def __post_init__(self) -> None:
        if self.concurrency and self.rate:
            raise StartupError("give --concurrency or --rate, not both")
        if self.audio and self.audio_seconds:
            raise StartupError("give --audio or --audio-seconds, not both")
        if self.image and self.image_size:
            raise StartupError("give --image or --image-size, not both")
        if self.endpoint == "transcriptions" and (self.image_count or not self.has_audio):
            raise StartupError("--endpoint transcriptions needs --audio or --audio-seconds, and takes no images")

    @property
    def image_count(self) -> int:
        return self.images or int(bool(self.image or self.image_size))

    @property
    def has_audio(self) -> bool:
        return bool(self.audio or self.audio_seconds)
