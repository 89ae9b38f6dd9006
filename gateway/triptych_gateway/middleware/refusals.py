"""The middleware that writes the usage line of a request that never reaches an LLM service."""

import json
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych_common.errors import RequestError
from triptych_common.telemetry.usage import Timings, Usage, UsageRecord
from triptych_common.telemetry.usage_log import UsageLog
from triptych_gateway.upstream.accounts import new_attempt, watching_handover

CALLS = {
    "/v1/chat/completions": "Generate",
    "/v1/completions": "Generate",
    "/v1/responses": "Generate",
    "/v1/audio/transcriptions": "Transcribe",
    "/v1/audio/translations": "Transcribe",
}
"""The routes that generate, each with the call that it makes."""


class RefusalRecorder:
    """ASGI middleware that gives one usage line to each generating request that ends before a replica is called.

    A WebSocket counts as one, which transcribes. The line's outcome is the code of the last error sent, or `abort` if
    the client left first. It needs RequestTelemetry outside it, and everything that can refuse a request inside.
    """

    def __init__(self, app: ASGIApp, usage_log: UsageLog) -> None:
        self._app = app
        self._usage_log = usage_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (call := _call_of(scope)):
            await self._app(scope, receive, send)
            return
        started = time.perf_counter()
        outcome = "abort"

        async def send_noting_error(message: Message) -> None:
            nonlocal outcome
            if not handover.happened and (content := message.get("body") or message.get("text")):
                outcome = json.loads(content).get("error", {}).get("code", outcome)
            await send(message)

        with watching_handover() as handover:
            try:
                await self._app(scope, receive, send_noting_error)
            except Exception:
                outcome = RequestError.code
                raise
            finally:
                if not handover.happened:
                    total_s = time.perf_counter() - started
                    timings = Timings(preprocess_s=total_s, first_token_s=total_s, total_s=total_s)
                    attempt = new_attempt(call, scope["state"]["id"])
                    self._usage_log.write(UsageRecord(attempt, "gateway", "", outcome, Usage(), timings))


def _call_of(scope: Scope) -> str | None:
    if scope["type"] == "websocket":
        return "Transcribe"
    return CALLS.get(scope["path"]) if scope.get("method") == "POST" else None
