"""The request that a log line is about."""

import contextvars
import json
import logging

current_request: contextvars.ContextVar[str] = contextvars.ContextVar("request", default="")
"""Each call has a task of its own, so setting it there is enough."""

USAGE_LOGGER = "triptych_usage"


def name_the_request(record: logging.LogRecord) -> bool:
    """A filter that adds the field `request`. A caller chose the id, so it is quoted."""
    record.request = f" request={json.dumps(request_id)}" if (request_id := current_request.get()) else ""
    return True
