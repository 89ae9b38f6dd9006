"""The usage log: which lines wait for it, when it counts as failing, and when a service must stop taking work."""

import asyncio
import contextlib
import logging
import time
from typing import NamedTuple

from triptych_common.errors import InvalidApiKey, Unavailable
from triptych_common.telemetry.line_writer import Backlog, LineWriter
from triptych_common.telemetry.logs import USAGE_LOGGER
from triptych_common.telemetry.metrics import Metrics
from triptych_common.telemetry.usage import UsageRecord

logger = logging.getLogger(__name__)

_FULL_BYTES = 64 << 20
_TOKENLESS_BYTES = 16 << 20  # Well below full, so that refused requests can never stop the service.
_KEYLESS_LINES_AN_HOUR = 10_000  # Anyone can cause these, and they must not fill a disk or rotate other lines away.
_HOUR_S = 3600
_STALLED_S = 2.0
_PROMPT_WRITE_S = 0.25


class UsageLogState(NamedTuple):
    """Whether a usage log is being written."""

    problem: str  # Empty if it is.
    waiting_lines: int
    full: bool  # Whether new work is refused.


class UsageLog:
    """One service's usage log. It never blocks, and never drops a line that has tokens.

    Its memory is bounded as long as the service calls `check_room` before it takes work. With no `writer`, as in a
    service that runs inside another program, the lines go to the logger named USAGE_LOGGER.
    """

    def __init__(self, writer: LineWriter | None, metrics: Metrics) -> None:
        self._writer = writer
        self._was_failing = False
        self._hour_ends_at = 0.0
        self._keyless_lines = 0  # In this hour.
        self._dropped = metrics.counter("usage_log_dropped_lines", "Lines without tokens that were left out.")
        metrics.gauge("usage_log_waiting_lines", "Lines that are not written yet.", lambda: self._backlog().lines)
        metrics.gauge("usage_log_failing", "1 while writes fail or stall.", lambda: bool(_problem(self._backlog())))

    def write(self, record: UsageRecord) -> None:
        """Queues the record's line. One without tokens is only counted if there are too many."""
        backlog = self._backlog()
        self._log_change(_problem(backlog))
        if not (record.usage.total_tokens or self._takes_tokenless(record.outcome, backlog)):
            self._dropped.inc()
        elif self._writer:
            self._writer.put(f"{record.as_line()}\n".encode())
        else:
            logging.getLogger(USAGE_LOGGER).info("%s", record.as_line())

    async def written(self) -> None:
        """Waits a moment for the lines queued so far, unless the log is behind anyway.

        Await it before an answer's last event, so that a process killed just after has still billed that answer.
        """
        backlog = self._backlog()
        patience_s = _PROMPT_WRITE_S - backlog.age_s
        if self._writer and backlog.lines and not backlog.failure and patience_s > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(self._writer.written()), patience_s)

    def check_room(self) -> None:
        """Raises Unavailable if so many lines wait that new work could not be billed."""
        if (state := self.state()).full:
            raise Unavailable(state.problem)

    def state(self) -> UsageLogState:
        backlog = self._backlog()
        problem = _problem(backlog)
        self._log_change(problem)
        return UsageLogState(problem, backlog.lines, backlog.size_bytes >= _FULL_BYTES)

    def _backlog(self) -> Backlog:
        return self._writer.backlog() if self._writer else Backlog()

    def _takes_tokenless(self, outcome: str, backlog: Backlog) -> bool:
        if backlog.size_bytes >= _TOKENLESS_BYTES:
            return False
        if outcome != InvalidApiKey.code:
            return True
        if (now := time.monotonic()) >= self._hour_ends_at:
            self._hour_ends_at = now + _HOUR_S
            self._keyless_lines = 0
        self._keyless_lines += 1
        return self._keyless_lines <= _KEYLESS_LINES_AN_HOUR

    def _log_change(self, problem: str) -> None:
        if problem and not self._was_failing:
            logger.error("%s", problem)
        elif self._was_failing and not problem:
            logger.info("The usage log is being written again.")
        self._was_failing = bool(problem)


def _problem(backlog: Backlog) -> str:
    """Why lines are not being written, or the empty string if they are."""
    is_full = backlog.size_bytes >= _FULL_BYTES
    if not (backlog.failure or is_full or backlog.age_s >= _STALLED_S):
        return ""
    cause = backlog.failure or f"its reader or disk is {backlog.age_s:.0f} s behind"
    effect = "Requests are refused until it can." if is_full else "Its lines wait in memory."
    return f"The usage log cannot be written ({cause}). {effect}"
