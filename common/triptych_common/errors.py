"""Every error that a caller can see. Each has one gRPC code and one HTTP status."""

import contextlib
from collections.abc import Iterator
from typing import ClassVar


class StartupError(Exception):
    """A service cannot start. The message is one line, for the person who typed the command."""


@contextlib.contextmanager
def as_startup_error(kind: type[Exception]) -> Iterator[None]:
    """Raises a StartupError in place of an error of that kind, whose message must be fit for one."""
    try:
        yield
    except kind as error:
        raise StartupError(str(error)) from None


class RequestError(Exception):
    """The base of the errors that fail one request, and itself an internal error.

    `param` is the path of the field at fault, such as `messages[0].content[1]`. Each subclass declares a `code`, by
    which it is rebuilt on the other side of a gRPC call.
    """

    code: ClassVar[str] = "internal_error"
    grpc_code: ClassVar[str] = "INTERNAL"
    http_status: ClassVar[int] = 500
    by_code: ClassVar[dict[str, type["RequestError"]]] = {}

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param

    def __init_subclass__(cls, code: str, grpc_code: str = "INVALID_ARGUMENT", http_status: int = 400) -> None:
        cls.code = code
        cls.grpc_code = grpc_code
        cls.http_status = http_status
        RequestError.by_code[code] = cls

    def anew(self) -> "RequestError":
        """A copy with no traceback, to store or to raise again.

        A raised error's traceback keeps its request in memory, and grows with each raise.
        """
        return type(self)(self.message, self.param)

    def at(self, param: str) -> "RequestError":
        """A copy with this `param`. An error that is not the input's fault (429 and above) is returned as it is."""
        return type(self)(self.message, param) if self.http_status < 429 else self


class InvalidRequest(RequestError, code="invalid_request"):
    """A field is missing or out of range."""


class Unsupported(RequestError, code="unsupported"):
    """The request is well formed, but this server or model cannot honour it."""


class InvalidMedia(RequestError, code="invalid_media"):
    """A media item cannot be fetched or decoded."""


class MediaNotCached(RequestError, code="media_not_cached"):
    """A part names its media by a uuid that the server does not hold."""


class ContextLengthExceeded(RequestError, code="context_length_exceeded"):
    """The prompt leaves no room for an answer."""


class MediaBudgetExceeded(RequestError, code="media_budget_exceeded"):
    """The media does not fit `max_mm_tokens` at its smallest sizes."""


class InvalidApiKey(RequestError, code="invalid_api_key", grpc_code="UNAUTHENTICATED", http_status=401):
    """The key is missing or wrong."""


class ForbiddenUrl(RequestError, code="forbidden_url", grpc_code="PERMISSION_DENIED", http_status=403):
    """A media URL points where the server may not go."""


class ModelNotFound(RequestError, code="model_not_found", grpc_code="NOT_FOUND", http_status=404):
    """No model is served under that name."""


class Stalled(RequestError, code="stalled", grpc_code="DEADLINE_EXCEEDED", http_status=408):
    """The client stopped sending its request."""


class TooLarge(RequestError, code="too_large", grpc_code="OUT_OF_RANGE", http_status=413):
    """A body, file or image is over its limit."""


class QueueFull(RequestError, code="queue_full", grpc_code="RESOURCE_EXHAUSTED", http_status=429):
    """Too many requests are waiting."""


class ModelMismatch(RequestError, code="model_mismatch", grpc_code="FAILED_PRECONDITION", http_status=503):
    """A replica holds another checkpoint than its caller expects."""


class Unavailable(RequestError, code="unavailable", grpc_code="UNAVAILABLE", http_status=503):
    """A service does not answer."""


def overflow(network: str, outputs: str) -> RequestError:
    """The error for a request on which a network's arithmetic left the range of its type."""
    return RequestError(
        f"The {network} overflowed on this input: its {outputs} are NaN or infinite. "
        "If the model runs in float16, serve it with --dtype bfloat16 or float32."
    )


def quoted(text: str, limit: int = 80) -> str:
    """Quotes a user's text for an error message, truncated and with control characters escaped."""
    return repr(text if len(text) <= limit else text[:limit] + "…")
