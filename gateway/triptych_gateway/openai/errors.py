"""Errors in OpenAI's format."""

from starlette.responses import JSONResponse

from triptych_common.errors import RequestError
from triptych_gateway.openai.types import Json

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def error_json(status: int, message: str, code: str, param: str | None = None) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: RequestError) -> JSONResponse:
    status = error.http_status
    return JSONResponse(error_json(status, error.message, error.code, error.param), status, _ERROR_HEADERS.get(status))
