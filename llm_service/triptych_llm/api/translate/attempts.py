"""Reads what names a request, and each try of it."""

import dataclasses
import re
import uuid

from triptych.v1 import llm_pb2 as pb
from triptych_common.rpc.tenants import Caller
from triptych_common.telemetry.usage import MAX_USER_CHARS, Attempt
from triptych_llm.request import require

_MAX_REQUEST_ID_CHARS = 256
_USAGE_ID = re.compile("[0-9a-f]{32}")


def read_request_id(text: str) -> str:
    require(len(text) <= _MAX_REQUEST_ID_CHARS, "request_id", f"at most {_MAX_REQUEST_ID_CHARS} characters")
    return text or uuid.uuid4().hex


def read_attempt(call: str, request: pb.GenerateRequest | pb.TranscribeOptions, caller: Caller) -> Attempt:
    """Tries with one id are billed once, so only a trusted caller chooses it. Another's are each a new request."""
    attempt = Attempt(
        call, read_request_id(request.request_id), tenant=caller.tenant, user=request.user[:MAX_USER_CHARS]
    )
    if not request.HasField("attempt"):
        return attempt
    require(bool(_USAGE_ID.fullmatch(request.attempt.id)), "attempt.id", "32 lower-case hexadecimal digits")
    require(request.attempt.number >= 1, "attempt.number", "at least 1")
    if not caller.is_trusted:
        return attempt
    return dataclasses.replace(attempt, usage_id=request.attempt.id, number=request.attempt.number)
