"""What a request cost, as JSON: its usage, and the `media` and `timings` that Triptych adds to replies."""

from typing import Any

from triptych.v1 import common_pb2
from triptych.v1 import llm_pb2 as pb
from triptych_common.media import SAMPLE_RATE
from triptych_gateway.openai.types import Json


def fields_json(message: Any) -> Json:
    """A protobuf message as a dict with every field, zeros included, but for those that may be unset and are."""
    return {
        field.name: fields_json(getattr(message, field.name)) if field.message_type else getattr(message, field.name)
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def transcript_usage_json(usage: pb.Usage) -> Json:
    """Usage in the shape that OpenAI gives it for a transcript."""
    details = usage.prompt_tokens_details
    return {
        "type": "tokens",
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "input_token_details": {"audio_tokens": details.audio_tokens, "text_tokens": details.text_tokens},
    }


def media_json(report: pb.MediaReport) -> Json:
    """One media item's entry in a reply: its tokens, its size as encoded, and what the caches spared."""
    kind = common_pb2.Modality.Name(report.modality).removeprefix("MODALITY_").lower()
    size = {field.name: value for field, value in report.size.ListFields()}
    if samples := size.pop("samples", 0):
        size["duration_s"] = samples / SAMPLE_RATE
    entry = {"type": kind, "tokens": report.tokens, **size, "downsized": report.downsized}
    entry |= {name: count for name in ("pages", "omitted_pages") if (count := getattr(report, name))}
    if report.cache:  # A count has none.
        entry["cache"] = pb.CacheOutcome.Name(report.cache).removeprefix("CACHE_OUTCOME_").lower()
    if report.cache and report.tiles:  # An older LLM service does not count them.
        entry |= {"tiles": report.tiles, "reused_tiles": report.reused_tiles}
    return entry


def timings_json(timings: pb.Timings, fetch_ms: float) -> Json:
    """The LLM service's timings, with the gateway's time to parse and fetch added as a stage and to the totals."""
    stages = {"fetch_ms": fetch_ms} | fields_json(timings)
    for since_arrival in ("first_token_ms", "total_ms"):
        stages[since_arrival] += fetch_ms
    return {name: round(value, 3) for name, value in stages.items()}


def report_json(finished: pb.Finished, fetch_ms: float) -> Json:
    return {"media": list(map(media_json, finished.media)), "timings": timings_json(finished.timings, fetch_ms)}
