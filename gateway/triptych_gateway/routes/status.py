"""The routes for probes and monitoring: health, liveness, version and metrics."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from triptych_common import VERSION
from triptych_common.errors import RequestError
from triptych_common.telemetry import metrics
from triptych_gateway.openai.types import Json
from triptych_gateway.routes.backends import backends_of

router = APIRouter()


def _service(address: str, problem: str | None) -> Json:
    return {"address": address, "serving": problem is None, "problem": problem}


@router.get("/health")
async def health(request: Request) -> Response:
    """Reports the state of every service.

    It returns 200 while at least one LLM service answers and the gateway is not draining, and 503 otherwise. The status
    "degraded" means that some other service does not answer.
    """
    llms: list[Json] = []
    encoders: dict[str, Json] = {}
    for address, state in (await backends_of(request).llm.replica_states()).items():
        if isinstance(state, RequestError):
            llms.append(_service(address, state.message))
            continue
        llms.append(_service(address, None) | {"models": list(state.served_names)})
        for each in state.encoders:
            if encoders.get(each.address, {"serving": True})["serving"]:  # A problem that any LLM service sees wins.
                encoders[each.address] = _service(each.address, each.problem or None)
    answering = any(llm["serving"] for llm in llms)
    all_serving = all(service["serving"] for service in (*llms, *encoders.values()))
    status = "ok" if all_serving else "degraded" if answering else "unavailable"
    if request.app.state.draining:
        status = "draining"
        answering = False
    return JSONResponse({"status": status, "llm": llms, "encoder": list(encoders.values())}, 200 if answering else 503)


@router.get("/ping")
@router.post("/ping", include_in_schema=False)
async def ping() -> Json:
    """Returns 200 as long as the gateway's process is alive."""
    return {"status": "ok"}


@router.get("/version")
async def version() -> Json:
    return {"version": VERSION}


@router.get("/metrics")
async def stack_metrics(request: Request) -> Response:
    """Returns the Prometheus metrics of every service that answers."""
    backends = backends_of(request)
    texts = {"": backends.metrics.text()} | await backends.llm.metrics()
    page = await asyncio.to_thread(metrics.merge, backends.settings.metrics_prefix, texts)
    return Response(page, media_type=metrics.CONTENT_TYPE)
