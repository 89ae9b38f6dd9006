"""What is asked of the server before any line is sent: whether it can serve this batch, and how much at once."""

import asyncio
from collections.abc import Collection
from time import monotonic

from triptych_cli.batch.client import Client
from triptych_cli.batch.progress import Progress
from triptych_cli.batch.settings import BatchSettings
from triptych_cli.rest import one_line
from triptych_common.errors import StartupError, quoted

_USUAL_CONCURRENCY = 256  # For a server that does not tell: what vLLM runs at once by default.
_NOT_READY = (429, 502, 503, 504)


async def served_models(
    client: Client, settings: BatchSettings, wanted: Collection[str], progress: Progress
) -> set[str]:
    """The server's model names. It waits for a server that is starting, but not for one that is not there.

    `wanted` has the names in the batch, and "" if a line names none. At least one of them must be served.
    """
    deadline = monotonic() + settings.max_downtime
    while (reply := await client.get("/v1/models")).status in _NOT_READY and monotonic() < deadline:
        progress.trouble = reply.cause
        await asyncio.sleep(max(reply.retry_after_s or 0, 0.1))
    progress.trouble = ""
    if not reply.status:
        raise settings.no_answer(reply.problem)
    if reply.status in (401, 403):
        raise settings.key_refusal(reply.cause)
    if reply.problem:
        raise StartupError(f"{settings.url}/v1/models answered with {reply.cause}")
    try:
        served = {str(model["id"]) for model in (reply.body or {})["data"]}
    except (KeyError, TypeError):
        raise StartupError(f"{settings.url}/v1/models lists no model") from None
    if wanted and not any(name in served or not name for name in wanted):
        names = one_line(", ".join(sorted(served))) or "nothing"
        raise StartupError(f"{settings.url} serves {names}, not {quoted(min(wanted))}; --model overrides the lines")
    return served


async def full_load(client: Client, models: Collection[str]) -> int:
    """How many requests keep the server full: those that it runs at once, and a few that wait for their places.

    At least half of its queue is left to other clients.
    """
    loads = []
    for model in models:
        reply = await client.get("/v1/capacity", model=model, prompt_tokens=1, output_tokens=1)
        match reply.body:
            case {"max_concurrent_requests": int(running), "max_queued_requests": int(queued)} if running > 0:
                loads.append(running + min(max(running // 4, 4), queued // 2))
    return max(loads, default=_USUAL_CONCURRENCY)
