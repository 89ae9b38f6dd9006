"""The usage log: one line of JSON for each request. Users store these lines, so a field never changes or goes."""

import json
import logging
from datetime import UTC, datetime

from triptych_common.telemetry import tracing
from triptych_common.telemetry.logs import USAGE_LOGGER
from triptych_llm.usage import Timings, Usage

_logger = logging.getLogger(USAGE_LOGGER)


def log_usage(request_id: str, model: str, call: str, outcome: str, usage: Usage, timings: Timings) -> None:
    line = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "request_id": request_id,
        "trace_id": tracing.trace_id(),
        "model": model,
        "call": call,
        "outcome": outcome,
        "usage": usage.as_dict(),
        "timings": {name: round(ms, 3) for name, ms in timings.as_ms().items()},
    }
    _logger.info("%s", json.dumps(line))
