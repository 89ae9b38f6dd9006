"""Request ids in log lines, and the name of the usage log."""

import contextvars
import json
import logging

current_request: contextvars.ContextVar[str] = contextvars.ContextVar("request", default="")
"""The id of the request being served. Each call runs in its own task, so it never needs to be reset."""

USAGE_LOGGER = "triptych_usage"


def name_the_request(record: logging.LogRecord) -> bool:
    """A logging filter that adds the field `request`. The id is quoted, since a client may have chosen it."""
    record.request = f" request={json.dumps(request_id)}" if (request_id := current_request.get()) else ""
    return True
