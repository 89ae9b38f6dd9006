"""The route of live transcription: its handshake, and what a request without one is told."""

from http import HTTPStatus

from fastapi import APIRouter, Response, WebSocket
from fastapi.responses import JSONResponse

from triptych_common.errors import InvalidRequest, Unavailable, Unsupported
from triptych_gateway.openai.errors import error_json
from triptych_gateway.openai.realtime.settings import Settings
from triptych_gateway.paths import REALTIME_PATH
from triptych_gateway.routes.backends import backends_of
from triptych_gateway.routes.realtime_session import RealtimeSession

router = APIRouter()

_SUBPROTOCOL = "realtime"


@router.websocket(REALTIME_PATH)
async def realtime(websocket: WebSocket) -> None:
    """Opens a transcription session. An error before `accept` is an HTTP response like any other."""
    query = websocket.query_params
    if query.get("intent", "transcription") != "transcription":
        raise Unsupported("This server has only transcription sessions; use `intent=transcription`.", "intent")
    if "call_id" in query:
        raise Unsupported("This server has no calls to join; leave out `call_id`.", "call_id")
    if websocket.app.state.draining:
        raise Unavailable("The gateway is shutting down.")
    await backends_of(websocket).llm.check_transcribes(model := query.get("model", ""))
    await websocket.accept(_SUBPROTOCOL if _SUBPROTOCOL in websocket.scope["subprotocols"] else None)
    await RealtimeSession(websocket, Settings().with_model(model)).serve()


@router.get(REALTIME_PATH, include_in_schema=False)
async def not_upgraded() -> Response:
    message = f"{REALTIME_PATH} is a WebSocket. If you did open one, a proxy has not passed on its `Upgrade` header."
    status = HTTPStatus.UPGRADE_REQUIRED
    return JSONResponse(error_json(status, message, InvalidRequest.code), status, {"Upgrade": "websocket"})
