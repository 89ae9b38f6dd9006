"""A server process's standard output and standard error, arranged so that no thread waits for their readers."""

import atexit
import io
import logging
import os
import sys
from typing import Any

from triptych_common.errors import StartupError
from triptych_common.telemetry.line_writer import LineWriter
from triptych_common.telemetry.shared_file import SharedFile

_STDOUT = 1
_STDERR = 2
_MAX_LOG_BYTES = 4 << 20
_USAGE_FLUSH_S = 5.0
_LOG_FLUSH_S = 2.0

usage_writer: LineWriter | None = None
"""Where this process's usage lines go, once `reserve_standard_output` has run."""

_log_writer: LineWriter | None = None


class _QueuedLog(io.RawIOBase):
    """Standard error as a stream that never blocks. Past a bound it drops lines, and later says how many."""

    def __init__(self, writer: LineWriter) -> None:
        self._writer = writer
        self._num_dropped = 0

    def write(self, data: Any) -> int:
        lines = bytes(data).splitlines(keepends=True)
        if self._writer.backlog().size_bytes >= _MAX_LOG_BYTES:
            self._num_dropped += len(lines)
            return len(data)
        if self._num_dropped:
            self._writer.put(b"triptych: standard error fell behind, and lost %d lines\n" % self._num_dropped)
            self._num_dropped = 0
        for line in lines:
            self._writer.put(line)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return _STDERR

    def isatty(self) -> bool:
        return os.isatty(_STDERR)


class FlushOnCritical(logging.Handler):
    """A logging handler that calls `flush` on a critical record, which comes before an exit that skips all cleanup."""

    def __init__(self) -> None:
        super().__init__(logging.CRITICAL)

    def emit(self, record: logging.LogRecord) -> None:
        flush()


def queue_standard_error() -> None:
    """Puts a queue behind sys.stderr, and so behind logs, warnings and tracebacks. Call it before making a handler."""
    global _log_writer
    atexit.register(_before_exit)
    if sys.stderr is None:  # The process was started with it closed.
        return
    _log_writer = LineWriter(SharedFile(_STDERR, takes_turns=False))
    queued: Any = _QueuedLog(_log_writer)
    sys.stderr = io.TextIOWrapper(queued, sys.stderr.encoding, sys.stderr.errors, line_buffering=True)


def divert_standard_output() -> None:
    """Sends to standard error whatever Python, a native library or a child process prints from now on."""
    if sys.stdout is not None and sys.stderr is not None:
        os.dup2(_STDERR, _STDOUT)
        sys.stdout = sys.stderr


def reserve_standard_output() -> None:
    """Gives standard output to `usage_writer`, and to nothing else."""
    global usage_writer
    if sys.stdout is None:
        raise StartupError("standard output is closed, but the usage log goes there; to discard it, use >/dev/null")
    usage_writer = LineWriter(SharedFile(os.dup(_STDOUT)))
    divert_standard_output()


def flush() -> None:
    """Gives both queues a few seconds to empty. Usage lines that still wait then are copied to standard error."""
    unwritten = usage_writer.flush(_USAGE_FLUSH_S) if usage_writer else []
    if _log_writer:
        sys.stderr.flush()
        if unwritten:
            _log_writer.put(b"triptych: the usage log did not take these %d lines:\n" % len(unwritten))
        for line in unwritten:
            _log_writer.put(line)
        _log_writer.flush(_LOG_FLUSH_S)


def _before_exit() -> None:
    flush()
    sys.stdout = sys.__stdout__  # The writers' threads stop with the interpreter, which may still have things to say.
    sys.stderr = sys.__stderr__
