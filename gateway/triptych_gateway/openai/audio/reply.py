"""The reply to a transcription or translation, in each of OpenAI's formats."""

import html
from collections.abc import AsyncIterator, Sequence

from starlette.responses import JSONResponse, PlainTextResponse, Response

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError
from triptych_gateway.openai.reports import timings_json, transcript_usage_json
from triptych_gateway.openai.sse import DONE, error_event, sse_event
from triptych_gateway.openai.types import Json

_FRAMES_PER_S = 100  # The unit of `seek`.


class TranscriptReply:
    """Builds a transcript from Transcribe's events. `events` follows `accepted`, and ends with TranscriptEnd."""

    def __init__(
        self, accepted: pb.TranscriptStart, events: AsyncIterator[pb.TranscribeResponse], fetch_ms: float
    ) -> None:
        self._duration_s = accepted.duration_s
        self._input_usage = accepted.usage
        self._events = events
        self._fetch_ms = fetch_ms

    async def whole(self, response_format: str, translated: bool) -> Response:
        """Reads every event, and returns the transcript. Headers carry the usage, which the text formats cannot."""
        events = [event async for event in self._events]
        segments = [event.segment for event in events if event.HasField("segment")]
        end = events[-1].finished
        counts = {"Input": end.usage.prompt_tokens, "Output": end.usage.completion_tokens}
        headers = {f"X-Usage-{side}-Tokens": str(count) for side, count in counts.items()}
        if end.truncated:
            headers["X-Transcript-Truncated"] = "true"
        match response_format:
            case "json":
                return JSONResponse(self._summary(end), headers=headers)
            case "verbose_json":
                return JSONResponse(self._summary(end) | self._details(segments, end, translated), headers=headers)
            case "text":
                return PlainTextResponse(end.text + "\n", headers=headers)
            case "srt":
                return PlainTextResponse(_srt(segments), headers=headers)
        return PlainTextResponse(_vtt(segments), headers=headers, media_type="text/vtt")

    async def chunks(self, continuous_usage: bool = False) -> AsyncIterator[str]:
        """Yields the transcript as server-sent events, whose deltas add up to exactly the final, trimmed text."""

        def delta(text: str, usage: pb.Usage) -> str:
            so_far = {"usage": transcript_usage_json(usage)} if continuous_usage else {}
            return sse_event({"type": "transcript.text.delta", "delta": text} | so_far)

        if continuous_usage:
            yield delta("", self._input_usage)
        held = None  # Space at the end of the text so far.
        num_partial_chars = 0  # Of the next segment.
        try:
            async for event in self._events:
                if (kind := event.WhichOneof("event")) in ("partial", "segment"):
                    piece = getattr(event, kind)
                    new = piece.text if kind == "partial" else piece.text[num_partial_chars:]
                    num_partial_chars = num_partial_chars + len(new) if kind == "partial" else 0
                    text = new.lstrip() if held is None else held + new
                    held = text[len(text.rstrip()) :]
                    if text.rstrip():
                        yield delta(text.rstrip(), piece.usage)
                elif kind == "finished":
                    yield sse_event({"type": "transcript.text.done"} | self._summary(event.finished))
            yield DONE
        except RequestError as error:
            yield error_event(error)

    def _summary(self, end: pb.TranscriptEnd) -> Json:
        """The fields of the `json` format."""
        timings = timings_json(end.timings, self._fetch_ms)
        truncated = {"truncated": True} if end.truncated else {}
        return {"text": end.text, "usage": transcript_usage_json(end.usage), "timings": timings} | truncated

    def _details(self, segments: Sequence[pb.Segment], end: pb.TranscriptEnd, translated: bool) -> Json:
        """The fields that `verbose_json` adds or replaces."""
        return {
            "task": "translate" if translated else "transcribe",
            "language": "english" if translated else end.language_name,
            "duration": self._duration_s,
            "segments": [_segment_json(number, segment) for number, segment in enumerate(segments)],
            "usage": {"type": "duration", "seconds": self._duration_s},
        }


def _segment_json(number: int, segment: pb.Segment) -> Json:
    scores = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
    return {
        "id": number,
        "seek": round(segment.window_start_s * _FRAMES_PER_S),
        "start": round(segment.start_s, 3),
        "end": round(segment.end_s, 3),
        "text": segment.text,
        "tokens": list(segment.token_ids),
    } | {name: getattr(segment, name) for name in scores}


def _times(segment: pb.Segment, decimal_mark: str) -> str:
    def clock(ms: int) -> str:
        return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{decimal_mark}{ms % 1000:03}"

    return f"{clock(round(segment.start_s * 1000))} --> {clock(round(segment.end_s * 1000))}"


def _one_line(segment: pb.Segment) -> str:
    """A segment's text made safe for subtitles, where a blank line or an arrow would start another cue."""
    return " ".join(segment.text.split()).replace("-->", "→")


def _srt(segments: Sequence[pb.Segment]) -> str:
    return "".join(f"{n}\n{_times(each, ',')}\n{_one_line(each)}\n\n" for n, each in enumerate(segments, 1))


def _vtt(segments: Sequence[pb.Segment]) -> str:
    cues = (f"{_times(each, '.')}\n{html.escape(_one_line(each), quote=False)}\n\n" for each in segments)
    return "WEBVTT\n\n" + "".join(cues)
