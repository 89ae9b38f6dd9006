"""Reads and writes the messages of Transcribe."""

from triptych.v1 import llm_pb2 as pb
from triptych_common.media import Detail, Modality
from triptych_llm.api.translate.events import write_usage
from triptych_llm.api.translate.requests import read_salt, read_sampling
from triptych_llm.request import LoraRequest, MediaPart, SamplingParams, SpeechRequest, WordTimes, require
from triptych_llm.serving.speech.events import PartialText, SpeechEvent, Started, Transcript, Word
from triptych_llm.serving.speech.languages import language_name

_WORD_TIMES: dict[int, WordTimes | None] = {
    pb.WORD_TIMES_UNSPECIFIED: None,
    pb.WORD_TIMES_ALIGNED: "aligned",
    pb.WORD_TIMES_ALIGNED_OR_ESTIMATED: "aligned or estimated",
}


def read_speech_request(
    options: pb.TranscribeOptions, data: bytes, lora: LoraRequest, tenant: str = ""
) -> SpeechRequest:
    audio = MediaPart(Modality.AUDIO, data, Detail.HIGH, "file")
    require(options.word_times in _WORD_TIMES, "word_times", "one of WordTimes")
    sampling = read_sampling(options, SamplingParams(temperature=0))
    return SpeechRequest(
        audio,
        options.language,
        options.translate,
        options.prompt,
        sampling,
        read_salt(options.cache_salt, tenant),
        lora,
        options.short_segments,
        options.partial_text,
        tenant,
        options.hotwords,
        _WORD_TIMES[options.word_times],
    )


def write_speech_event(event: SpeechEvent, request_id: str, model: str) -> pb.TranscribeResponse:
    if isinstance(event, Started):
        usage = write_usage(event.usage)
        start = pb.TranscriptStart(request_id=request_id, model=model, usage=usage, duration_s=event.duration_s)
        return pb.TranscribeResponse(accepted=start)
    if isinstance(event, PartialText):
        return pb.TranscribeResponse(partial=pb.PartialText(text=event.text, usage=write_usage(event.usage)))
    if isinstance(event, Transcript):
        return pb.TranscribeResponse(finished=write_transcript(event))
    segment = pb.Segment(
        start_s=event.start_s,
        end_s=event.end_s,
        text=event.text,
        token_ids=event.tokens,
        window_start_s=event.window_start_s,
        temperature=event.scores.temperature,
        avg_logprob=event.scores.avg_logprob,
        compression_ratio=event.scores.compression_ratio,
        no_speech_prob=event.scores.no_speech_prob,
        usage=write_usage(event.usage),
        language=event.language,
        language_name=language_name(event.language),
        words=map(write_word, event.words),
    )
    return pb.TranscribeResponse(segment=segment)


def write_transcript(transcript: Transcript) -> pb.TranscriptEnd:
    return pb.TranscriptEnd(
        text=transcript.text,
        language=transcript.language,
        language_name=language_name(transcript.language),
        usage=write_usage(transcript.usage),
        timings=pb.Timings(**transcript.timings.as_ms()),
        truncated=transcript.truncated,
    )


def write_word(word: Word) -> pb.Word:
    return pb.Word(text=word.text, start_s=word.start_s, end_s=word.end_s)
