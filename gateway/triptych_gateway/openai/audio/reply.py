"""The reply to a transcription or translation, in each of OpenAI's formats."""

from collections.abc import AsyncIterator

from starlette.responses import JSONResponse, PlainTextResponse, Response

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError, Unsupported
from triptych_gateway.openai.audio.form import SpeechForm
from triptych_gateway.openai.audio.subtitles import Subtitles
from triptych_gateway.openai.reports import timings_json, transcript_usage_json
from triptych_gateway.openai.sse import DONE, error_event, sse_event
from triptych_gateway.openai.turns import taking_turns
from triptych_gateway.openai.types import Json

_FRAMES_PER_S = 100  # The unit of `seek`.
_SEGMENTS_PER_TURN = 4  # Dividing one into cues takes milliseconds.


class TranscriptReply:
    """Builds a transcript from Transcribe's events. `events` follows `accepted`, and ends with TranscriptEnd."""

    def __init__(
        self,
        form: SpeechForm,
        translated: bool,
        accepted: pb.TranscriptStart,
        events: AsyncIterator[pb.TranscribeResponse],
        fetch_ms: float,
    ) -> None:
        self._form = form
        self._translated = translated
        self._duration_s = accepted.duration_s
        self._input_usage = accepted.usage
        self._events = taking_turns(events, _SEGMENTS_PER_TURN, lambda event: event.HasField("segment"))
        self._fetch_ms = fetch_ms
        self._segments: list[pb.Segment] = []
        self._end = pb.TranscriptEnd()

    async def whole(self) -> Response:
        """Reads every event, and returns the transcript. Headers carry the usage, which the text formats cannot."""
        text = "".join([more async for more, _ in self._deltas()])
        counts = {"Input": self._end.usage.prompt_tokens, "Output": self._end.usage.completion_tokens}
        headers = {f"X-Usage-{side}-Tokens": str(count) for side, count in counts.items()}
        if self._end.truncated:
            headers["X-Transcript-Truncated"] = "true"
        match self._form.response_format:
            case "json":
                return JSONResponse(self._json(text), headers=headers)
            case "verbose_json":
                usage = {"type": "duration", "seconds": self._duration_s}
                return JSONResponse(self._json(text) | {"usage": usage}, headers=headers)
            case "text":
                return PlainTextResponse(text + "\n", headers=headers)
            case "srt":
                return PlainTextResponse(text, headers=headers)
        return PlainTextResponse(text, headers=headers, media_type="text/vtt")

    async def chunks(self) -> AsyncIterator[str]:
        """Yields the transcript as server-sent events, whose deltas add up to exactly the last event's text."""
        texts = []
        if self._form.stream_continuous_usage_stats:
            yield self._delta_event("", self._input_usage)
        try:
            async for text, usage in self._deltas():
                texts.append(text)
                yield self._delta_event(text, usage)
            yield sse_event({"type": "transcript.text.done"} | self._json("".join(texts)))
            yield DONE
        except RequestError as error:
            yield error_event(error)

    def _deltas(self) -> AsyncIterator[tuple[str, pb.Usage]]:
        """The format's text in pieces, each with the usage so far."""
        return self._subtitle_deltas() if self._form.wants_subtitles else self._text_deltas()

    async def _text_deltas(self) -> AsyncIterator[tuple[str, pb.Usage]]:
        """None is empty, and their sum is trimmed."""
        held = None  # Space at the end of the text so far.
        num_partial_chars = 0  # Of the next segment.
        async for part in self._parts():
            is_partial = isinstance(part, pb.PartialText)
            new = part.text if is_partial else part.text[num_partial_chars:]
            num_partial_chars = num_partial_chars + len(new) if is_partial else 0
            text = new.lstrip() if held is None else held + new
            if text:
                held = text[len(text.rstrip()) :]
            if text.rstrip():
                yield text.rstrip(), part.usage

    async def _subtitle_deltas(self) -> AsyncIterator[tuple[str, pb.Usage]]:
        """Each segment has one, which is empty if it completes no cue."""
        subtitles = Subtitles(self._form.response_format, self._duration_s)
        async for part in self._parts():
            if isinstance(part, pb.Segment):
                yield subtitles.add(part), part.usage
        yield subtitles.finish(), self._end.usage

    async def _parts(self) -> AsyncIterator[pb.PartialText | pb.Segment]:
        """Yields the events that have text, and keeps the segments and the end."""
        async for event in self._events:
            match event.WhichOneof("event"):
                case "partial":
                    yield event.partial
                case "segment":
                    if self._form.wants_words and event.segment.text.strip() and not event.segment.words:
                        message = "The LLM service is of an earlier release, which gives no word timestamps."
                        raise Unsupported(message, "timestamp_granularities")
                    self._segments.append(event.segment)
                    yield event.segment
                case "finished":
                    self._end = event.finished

    def _delta_event(self, text: str, usage: pb.Usage) -> str:
        position_s = round(self._segments[-1].end_s, 3) if self._segments else 0.0
        event = {"type": "transcript.text.delta", "delta": text, "position": position_s, "duration": self._duration_s}
        so_far = {"usage": transcript_usage_json(usage)} if self._form.stream_continuous_usage_stats else {}
        return sse_event(event | so_far)

    def _json(self, text: str) -> Json:
        """The fields of the `json` format, and those that `verbose_json` adds."""
        timings = timings_json(self._end.timings, self._fetch_ms)
        fields: Json = {"text": text, "usage": transcript_usage_json(self._end.usage), "timings": timings}
        if self._end.truncated:
            fields["truncated"] = True
        if self._form.response_format == "verbose_json":
            fields |= {
                "task": "translate" if self._translated else "transcribe",
                "language": "english" if self._translated else self._end.language_name,
                "duration": self._duration_s,
                "segments": [_segment_json(number, segment) for number, segment in enumerate(self._segments)],
            }
        if self._form.wants_words:
            words = (word for segment in self._segments for word in segment.words if word.text.strip())
            fields["words"] = list(map(_word_json, words))
        return fields


def _segment_json(number: int, segment: pb.Segment) -> Json:
    scores = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
    return {
        "id": number,
        "seek": round(segment.window_start_s * _FRAMES_PER_S),
        "start": round(segment.start_s, 3),
        "end": round(segment.end_s, 3),
        "text": segment.text,
        "language": segment.language_name,
        "tokens": list(segment.token_ids),
    } | {name: getattr(segment, name) for name in scores}


def _word_json(word: pb.Word) -> Json:
    return {"word": word.text.strip(), "start": round(word.start_s, 3), "end": round(word.end_s, 3)}
