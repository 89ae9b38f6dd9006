"""The routes that describe the stack: models, capacity, health and metrics."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from triptych.v1 import common_pb2, llm_pb2
from triptych_common import VERSION
from triptych_common.errors import InvalidRequest, ModelNotFound, RequestError, quoted
from triptych_common.rpc import wire
from triptych_common.settings import image_size as parse_size
from triptych_common.telemetry import metrics
from triptych_gateway.openai.reports import Json
from triptych_gateway.routes.backends import Backends, backends_of

router = APIRouter()

_Count = Annotated[int, Query(ge=0, lt=2**31)]


def _abilities(info: llm_pb2.LlmServiceInfoResponse) -> Json:
    modalities = [wire.read_modality(number) for number in info.modalities]
    return {
        "root": info.model.name,
        "max_model_len": info.max_model_len,
        "modalities": modalities,
        "transcribes": info.transcribes,
    }


async def _models(backends: Backends) -> dict[str, Json]:
    infos = await backends.llm.models()
    common = {"object": "model", "created": backends.started, "owned_by": "triptych"}
    return {name: {"id": name, **common, **_abilities(info)} for info in infos for name in info.served_names}


@router.get("/v1/models")
async def list_models(request: Request) -> Json:
    return {"object": "list", "data": list((await _models(backends_of(request))).values())}


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, request: Request) -> Json:
    if (model := (await _models(backends_of(request))).get(name)) is None:
        raise ModelNotFound(f"The model {quoted(name)} does not exist.", "model")
    return model


def _service(address: str, problem: str | None) -> Json:
    return {"address": address, "serving": problem is None, "problem": problem}


@router.get("/health")
async def health(request: Request) -> Response:
    """200 while an LLM service answers and the gateway is not draining. "degraded" means that some service does not."""
    llms: list[Json] = []
    encoders: dict[str, Json] = {}
    for address, state in (await backends_of(request).llm.survey()).items():
        if isinstance(state, RequestError):
            llms.append(_service(address, state.message))
            continue
        llms.append(_service(address, None) | {"models": list(state.served_names)})
        for each in state.encoders:
            if encoders.get(each.address, {"serving": True})["serving"]:  # Any caller's trouble shows.
                encoders[each.address] = _service(each.address, each.problem or None)
    answering = any(llm["serving"] for llm in llms)
    whole = all(service["serving"] for service in (*llms, *encoders.values()))
    status = "ok" if whole else "degraded" if answering else "unavailable"
    if request.app.state.draining:
        status, answering = "draining", False
    return JSONResponse({"status": status, "llm": llms, "encoder": list(encoders.values())}, 200 if answering else 503)


@router.get("/ping")
@router.post("/ping", include_in_schema=False)
async def ping() -> Json:
    """200 while the gateway's process lives."""
    return {"status": "ok"}


@router.get("/version")
async def version() -> Json:
    return {"version": VERSION}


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
) -> Json:
    """How many such requests run at once without preemption, and how fast. `prompt_tokens` is of text."""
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


@router.get("/metrics")
async def stack_metrics(request: Request) -> Response:
    """The metrics of every service that answers, for Prometheus."""
    backends = backends_of(request)
    texts = {"": backends.metrics.text()} | await backends.llm.metrics()
    page = await asyncio.to_thread(metrics.merge, backends.settings.metrics_prefix, texts)
    return Response(page, media_type=metrics.CONTENT_TYPE)
