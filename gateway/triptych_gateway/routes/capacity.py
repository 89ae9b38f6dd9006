"""The route that forecasts how many requests of a given size the LLM services can run."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request

from triptych.v1 import common_pb2, llm_pb2
from triptych_common.errors import InvalidRequest
from triptych_common.rpc import wire
from triptych_common.settings import image_size as parse_size
from triptych_gateway.openai.types import Json
from triptych_gateway.routes.backends import backends_of

router = APIRouter()
_Count = Annotated[int, Query(ge=0, lt=2**31)]


@router.get("/v1/capacity")
async def capacity(
    request: Request,
    prompt_tokens: _Count,
    output_tokens: _Count,
    model: str = "",
    images: _Count = 0,
    image_size: str = "1280x720",
    detail: Literal["auto", "low", "high"] = "auto",
    audio_seconds: float = 0.0,
    concurrency: _Count = 0,
    transcription: bool = False,
) -> Json:
    """Forecasts how many such requests run at once without preemption, and how fast.

    `prompt_tokens` counts text only. Counts are summed over the model's replicas, and speeds are those of the replica
    that runs the fewest.
    """
    try:
        size = wire.write_size(parse_size(image_size))
    except ValueError as error:
        raise InvalidRequest(f"image_size: {error}.", "image_size") from None
    call = llm_pb2.CapacityRequest(
        model=model,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        images=images,
        image_size=size,
        detail=common_pb2.DETAIL_LOW if detail == "low" else common_pb2.DETAIL_HIGH,
        audio_seconds=audio_seconds,
        concurrency=concurrency,
        transcription=transcription,
    )
    replies = await backends_of(request).llm.capacities(call)
    smallest = min(replies, key=lambda reply: reply.max_concurrent_requests)
    totals = ("max_concurrent_requests", "kv_cache_tokens", "max_queued_requests")
    speeds = ("tokens_per_second_per_request", "first_token_ms")
    return (
        {name: sum(getattr(reply, name) for reply in replies) for name in totals}
        | {"limited_by": smallest.limited_by, "encoder_tokens": smallest.encoder_tokens, "replicas": len(replies)}
        | {name: round(getattr(smallest, name), 2) or None for name in speeds}
    )
