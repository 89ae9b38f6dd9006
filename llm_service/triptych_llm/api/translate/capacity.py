"""Reads and writes the messages of Capacity."""

from triptych.v1 import llm_pb2 as pb
from triptych_common.media import Size
from triptych_common.rpc import wire
from triptych_llm.serving.capacity.fit import Workload
from triptych_llm.serving.capacity.forecast import Forecast


def read_workload(request: pb.CapacityRequest) -> Workload:
    size = (
        Size(request.image_size.width, request.image_size.height)
        if request.HasField("image_size")
        else Workload.image_size
    )
    media = request.images, size, wire.read_detail(request.detail), request.audio_seconds
    return Workload(request.prompt_tokens, request.output_tokens, *media, transcription=request.transcription)


def write_forecast(forecast: Forecast, kv_tokens: int, max_queued: int) -> pb.CapacityResponse:
    return pb.CapacityResponse(
        max_concurrent_requests=forecast.fit.requests,
        limited_by=forecast.fit.limited_by,
        kv_cache_tokens=kv_tokens,
        max_queued_requests=max_queued,
        encoder_tokens=forecast.fit.encoder_tokens,
        tokens_per_second_per_request=forecast.tokens_per_s,
        first_token_ms=forecast.first_token_s and forecast.first_token_s * 1e3,
    )
