"""LlmService's messages to and from the service's own types."""

from triptych_llm.api.translate.attempts import read_attempt, read_request_id
from triptych_llm.api.translate.capacity import read_workload, write_forecast
from triptych_llm.api.translate.events import EventWriter, write_media, write_usage
from triptych_llm.api.translate.live import read_live_options, write_live_error, write_live_event
from triptych_llm.api.translate.requests import has_many_parts, read_request
from triptych_llm.api.translate.speech import read_speech_request, write_speech_event

__all__ = [
    "EventWriter",
    "has_many_parts",
    "read_attempt",
    "read_live_options",
    "read_request",
    "read_request_id",
    "read_speech_request",
    "read_workload",
    "write_forecast",
    "write_live_error",
    "write_live_event",
    "write_media",
    "write_speech_event",
    "write_usage",
]
