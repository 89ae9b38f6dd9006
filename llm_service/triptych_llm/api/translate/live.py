"""Reads and writes the messages of TranscribeLive."""

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError
from triptych_common.telemetry.usage import MAX_USER_CHARS
from triptych_llm.api.translate.events import write_usage
from triptych_llm.api.translate.speech import read_speech_request, write_transcript, write_word
from triptych_llm.request import LoraRequest, require
from triptych_llm.serving.live import events
from triptych_llm.serving.live.audio import AudioFormat, Encoding
from triptych_llm.serving.live.options import LiveOptions, TurnDetection

_ENCODINGS: dict[int, tuple[Encoding, int]] = {  # Each with its default rate.
    pb.AUDIO_ENCODING_UNSPECIFIED: ("pcm_s16le", 24_000),
    pb.AUDIO_ENCODING_PCM16: ("pcm_s16le", 24_000),
    pb.AUDIO_ENCODING_G711_ULAW: ("pcm_mulaw", 8_000),
    pb.AUDIO_ENCODING_G711_ALAW: ("pcm_alaw", 8_000),
}


def read_live_options(options: pb.LiveOptions, lora: LoraRequest, tenant: str) -> LiveOptions:
    require(options.encoding in _ENCODINGS, "encoding", "one of AudioEncoding")
    encoding, default_rate = _ENCODINGS[options.encoding]
    detection = {field.name: value for field, value in options.turn_detection.ListFields()}
    return LiveOptions(
        read_speech_request(options.transcription, b"", lora, tenant),
        AudioFormat(encoding, options.sample_rate or default_rate),
        TurnDetection(**detection) if options.HasField("turn_detection") else None,
        options.transcription.user[:MAX_USER_CHARS],
    )


def write_live_event(item: int, event: events.LiveEvent, request_id: str, model: str) -> pb.TranscribeLiveResponse:
    response = pb.TranscribeLiveResponse
    match event:
        case events.Accepted():
            return response(accepted=pb.LiveAccepted(request_id=request_id, model=model))
        case events.ItemStarted(start_s, usage_id):
            return response(item=item, started=pb.ItemStart(start_s=start_s, usage_id=usage_id))
        case events.ItemCommitted(end_s, is_detected, usage):
            commit = pb.ItemCommit(end_s=end_s, detected=is_detected, usage=write_usage(usage))
            return response(item=item, committed=commit)
        case events.ItemText(text, usage):
            return response(item=item, partial=pb.PartialText(text=text, usage=write_usage(usage)))
        case events.ItemCompleted(transcript, words):
            end = pb.ItemEnd(
                transcript=write_transcript(transcript),
                duration_s=transcript.usage.audio_seconds,
                words=map(write_word, words),
            )
            return response(item=item, completed=end)
        case events.ItemFailed(error):
            return response(item=item, failed=write_live_error(error))
        case events.Cleared():
            return response(item=item, cleared=pb.LiveCleared())
        case events.Refused(error):
            return response(refused=write_live_error(error))
        case events.Progress(size_bytes, duration_s):
            return response(progress=pb.LiveProgress(settled_bytes=size_bytes, settled_s=duration_s))


def write_live_error(error: RequestError) -> pb.LiveError:
    return pb.LiveError(code=error.code, message=error.message, param=error.param or "")
