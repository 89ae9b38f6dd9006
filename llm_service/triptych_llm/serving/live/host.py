"""What a live session needs of its service."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from triptych_llm.request import SpeechRequest
from triptych_llm.serving.speech.events import SpeechEvent
from triptych_llm.telemetry.request_stats import RequestStats

Transcribe = Callable[[SpeechRequest], AsyncGenerator[SpeechEvent, None]]
"""One pass: it hears a file, and bills nothing."""


class Host(NamedTuple):
    """The service, as one session sees it."""

    transcribe: Transcribe
    is_loaded: Callable[[], bool]  # Whether the engine has no room for a pass that can be done without.
    admit: Callable[[str, str], AbstractContextManager[RequestStats]]  # An item, by its usage id and its user.
    logged: Callable[[], Awaitable[None]]  # Waits for the usage lines so far.
    hold_bytes: Callable[[int], None]  # It raises QueueFull. A negative number releases them.
