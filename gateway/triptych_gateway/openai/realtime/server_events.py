"""The events that the server sends."""

import secrets

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError
from triptych_gateway.openai.errors import error_json
from triptych_gateway.openai.realtime.settings import Settings
from triptych_gateway.openai.reports import transcript_usage_json
from triptych_gateway.openai.types import Json

_TRANSCRIPTION = "conversation.item.input_audio_transcription"


class ServerEvents:
    """Makes the events of one session. It names the session and its items, and knows which item came last."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self._last_item_id: str | None = None

    def session(self, change: str, settings: Settings) -> Json:
        """`change` is "created" or "updated"."""
        identity = {"id": f"sess_{self._name}", "object": "realtime.transcription_session"}
        return _event(f"session.{change}", session=identity | settings.model_dump())

    def of_item(self, response: pb.TranscribeLiveResponse, settings: Settings) -> list[Json]:
        """Those that stand for one of TranscribeLive's events about an item."""
        item_id = f"item_{self._name}_{response.item}"
        part = {"item_id": item_id, "content_index": 0}
        finds_turns = settings.audio.input.turn_detection is not None
        match response.WhichOneof("event"):
            case "started" if finds_turns:
                start_ms = round(response.started.start_s * 1000)
                return [_event("input_audio_buffer.speech_started", item_id=item_id, audio_start_ms=start_ms)]
            case "committed" if finds_turns and response.committed.detected:
                end_ms = round(response.committed.end_s * 1000)
                stopped = _event("input_audio_buffer.speech_stopped", item_id=item_id, audio_end_ms=end_ms)
                return [stopped, *self._committed(item_id)]
            case "committed":
                return self._committed(item_id)
            case "partial" if response.partial.text:
                return [_event(f"{_TRANSCRIPTION}.delta", **part, delta=response.partial.text)]
            case "completed":
                return [_event(f"{_TRANSCRIPTION}.completed", **part, **_transcript(response.completed.transcript))]
            case "failed":
                failed = response.failed
                status = RequestError.by_code.get(failed.code, RequestError).http_status
                error = error_json(status, failed.message, failed.code, failed.param or None)
                return [_event(f"{_TRANSCRIPTION}.failed", **part, **error)]
        return []

    def _committed(self, item_id: str) -> list[Json]:
        previous, self._last_item_id = self._last_item_id, item_id
        item = {"id": item_id, "object": "realtime.item", "type": "message", "status": "completed", "role": "user"}
        content = {"content": [{"type": "input_audio", "transcript": None}]}
        return [
            _event("input_audio_buffer.committed", item_id=item_id, previous_item_id=previous),
            _event("conversation.item.added", item=item | content, previous_item_id=previous),
            _event("conversation.item.done", item=item | content, previous_item_id=previous),
        ]


def cleared_event() -> Json:
    return _event("input_audio_buffer.cleared")


def error_event(error: RequestError, client_event_id: str | None = None, code: str = "") -> Json:
    """`code` replaces the error's own, where clients look for one of OpenAI's."""
    details = error_json(error.http_status, error.message, code or error.code, error.param)["error"]
    return _event("error", error=details | {"event_id": client_event_id})


def _transcript(end: pb.TranscriptEnd) -> Json:
    languages = [{"code": end.language}] if end.language else []
    truncated = {"truncated": True} if end.truncated else {}
    return {"transcript": end.text, "usage": transcript_usage_json(end.usage), "languages": languages} | truncated


def _event(kind: str, **fields: object) -> Json:
    return {"type": kind, "event_id": f"event_{secrets.token_hex(10)}", **fields}
