"""A line of the usage log in the format of any release, and the part of it that a bill needs."""

import hashlib
from datetime import UTC, date, datetime
from typing import Annotated

import msgspec

US_A_SECOND = 10**6

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]


class _PromptDetails(msgspec.Struct, frozen=True, gc=False):
    encoder_tokens: _Count = 0
    cached_tokens: _Count = 0


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: _Count
    completion_tokens: _Count
    prompt_tokens_details: _PromptDetails = _PromptDetails()


class _Line(msgspec.Struct, gc=False):
    """The fields that format 1 lacks have defaults, as any that is added later must. Unknown fields are ignored."""

    time: Annotated[datetime, msgspec.Meta(tz=True)]
    usage: _Usage
    model: str = ""
    outcome: str = ""
    id: str = ""
    attempt: _Count = 1
    source: str = "llm"
    tenant: str = ""
    user: str = ""
    audio_seconds: Annotated[float, msgspec.Meta(ge=0, le=10**9)] = 0.0


class Charge(msgspec.Struct, order=True, array_like=True, gc=False):
    """What one line would bill. Of one request's charges the greatest is billed, so the fields' order is the rule.

    The first two decide. The rest only keep the order of the logs from mattering.
    """

    attempt: int
    is_gateways: bool
    prompt_tokens: int
    completion_tokens: int
    encoder_tokens: int
    cached_tokens: int
    audio_us: int  # Whole numbers add up to the same in any order.
    time: datetime  # In UTC.
    tenant: str
    id: str
    user: str
    model: str
    outcome: str

    @property
    def day(self) -> date:
        return self.time.date()


_DECODER = msgspec.json.Decoder(_Line, strict=False)  # A log store may give 81 back as 81.0 or "81".


def parse_line(text: bytes) -> Charge:
    """Raises ValueError with the cause if it is no usage line.

    A line of format 1 gets a digest as its `id`. Its time and timings set it apart from all but a copy of itself.
    """
    try:
        line = _DECODER.decode(text)
        time = line.time.astimezone(UTC)
    except (msgspec.ValidationError, OverflowError) as error:
        raise ValueError(f"not a usage line ({error})") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"not a line of JSON in UTF-8 ({error})") from None
    usage = line.usage
    return Charge(
        line.attempt,
        line.source == "gateway",
        usage.prompt_tokens,
        usage.completion_tokens,
        usage.prompt_tokens_details.encoder_tokens,
        usage.prompt_tokens_details.cached_tokens,
        round(line.audio_seconds * US_A_SECOND),
        time,
        line.tenant,
        line.id or hashlib.blake2b(text.strip(), digest_size=16).hexdigest(),
        line.user,
        line.model,
        line.outcome,
    )
