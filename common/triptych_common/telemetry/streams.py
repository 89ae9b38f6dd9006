"""A server process's usage lines and standard error, arranged so that no thread waits for a disk or a reader."""

import atexit
import contextlib
import errno
import io
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from triptych_common.errors import StartupError, quoted
from triptych_common.telemetry.line_writer import LineFile, LineWriter
from triptych_common.telemetry.log_file import LogFile
from triptych_common.telemetry.shared_file import SharedFile

_STDOUT = 1
_STDERR = 2
_STDOUT_NAMES = ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")
_MAX_LOG_BYTES = 4 << 20
_USAGE_FLUSH_S = 5.0
_LOG_FLUSH_S = 2.0

usage_writer: LineWriter | None = None
"""Where this process's usage lines go, once `open_usage_log` has run."""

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


def open_usage_log(path: str | None) -> None:
    """Gives `usage_writer` that file, or else standard output. Either way nothing else gets standard output."""
    global usage_writer
    usage_writer = LineWriter(_standard_output() if path is None or path in _STDOUT_NAMES else _open(path))
    divert_standard_output()


def check_usage_log(path: str | None) -> None:
    """Raises the StartupError that `open_usage_log` would. It leaves a pipe alone, whose reader would see its end."""
    if path is not None and path not in _STDOUT_NAMES and not _is_pipe_or_device(path):
        with _explaining_failure(path):
            LogFile(path).close()


def _standard_output() -> LineFile:
    if sys.stdout is None:
        raise StartupError("standard output is closed, but the usage log goes there; to discard it, use >/dev/null")
    return SharedFile(os.dup(_STDOUT))


def _open(path: str) -> LineFile:
    with _explaining_failure(path):
        if _is_pipe_or_device(path):
            return SharedFile(os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY))
        return LogFile(path)


def _is_pipe_or_device(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextlib.contextmanager
def _explaining_failure(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        plainer = {errno.ENOENT: "its folder does not exist", errno.ENXIO: "it is a socket, or a pipe with no reader"}
        cause = plainer.get(error.errno or 0, error.strerror)
        raise StartupError(f"--usage-log {quoted(path, 400)} cannot be opened: {cause}") from None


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
