"""The file of --usage-log, which several processes append to and another may rotate."""

import contextlib
import fcntl
import json
import logging
import os
import time

logger = logging.getLogger(__name__)

_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT
_MODE = 0o640  # Its lines name customers.
_RETRY_S = 0.1
_ROTATION_S = 0.05  # The time that logrotate gets between renaming the file and creating the next.
_COMPRESSION_S = 0.5  # The time that it gets between compressing the last byte and deleting the file.
_LINE_START = b'{"time": '
_TAIL_BYTES = 1 << 16


class LogFile:
    """A regular file of whole usage lines, known by its path: each write goes to whichever file is there by then.

    Processes take turns by a record lock. Only one thread may append; any may read `failure`.
    """

    def __init__(self, path: str) -> None:
        """Creates the file if it is missing. Raises OSError if it cannot be opened."""
        self.failure: str | None = None  # Why the last write failed, if it did.
        self._path = os.path.abspath(path)
        self._descriptor = os.open(self._path, _FLAGS, _MODE)

    def append(self, lines: bytes) -> None:
        """Returns once all of `lines` is written, which may be never."""
        while lines:
            try:
                self._follow_path()
                lines = lines[self._append_in_turn(lines) :]
            except OSError as error:
                self.failure = f"{self._path}: {error.strerror}"
                time.sleep(_RETRY_S)
        self.failure = None

    def close(self) -> None:
        os.close(self._descriptor)

    def _follow_path(self) -> None:
        """Opens the path anew if the file was renamed or deleted."""
        if self._is_at_path():
            return
        if not os.path.exists(self._path):
            time.sleep(_ROTATION_S)  # logrotate would move aside a file that it had not created itself.
        stale = self._descriptor
        self._descriptor = os.open(self._path, _FLAGS, _MODE)
        os.close(stale)

    def _is_at_path(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.stat(self._path), os.fstat(self._descriptor))
        return False

    def _append_in_turn(self, lines: bytes) -> int:
        """Returns how many bytes are in the log. They are whole lines."""
        has_lock = self._lock(fcntl.LOCK_EX)
        try:
            self._end_last_line(may_remove=has_lock)
            sent_bytes = self._write_whole_lines(lines)
        finally:
            self._lock(fcntl.LOCK_UN)
        return sent_bytes if self._is_at_path() or self._outlives_rotation() else 0

    def _outlives_rotation(self) -> bool:
        """Whether a file that left the path during a write stays on the disk.

        If not, it may have been compressed just before the write. A line that is written twice is billed once.
        """
        if os.fstat(self._descriptor).st_nlink:
            time.sleep(_COMPRESSION_S)
        return os.fstat(self._descriptor).st_nlink > 0

    def _write_whole_lines(self, lines: bytes) -> int:
        """Writes as many lines as fit, and takes back one that fits in part. Raises OSError if none does."""
        sent_bytes = 0
        try:
            while sent_bytes < len(lines):
                sent_bytes += os.write(self._descriptor, lines[sent_bytes:])
        except OSError:
            whole_bytes = lines.rfind(b"\n", 0, sent_bytes) + 1
            self._remove_end(lines[whole_bytes:sent_bytes])
            if not whole_bytes:
                raise
            return whole_bytes
        return sent_bytes

    def _end_last_line(self, may_remove: bool) -> None:
        """Removes the half line of a process that was killed within its write. Any other text gets its newline."""
        if self._tail(1) in (b"", b"\n"):
            return
        _, _, unended = self._tail(_TAIL_BYTES).rpartition(b"\n")
        if may_remove and _is_half_a_line(unended) and self._remove_end(unended):
            logger.warning("Removed from %s the half line of a process that was killed: %r", self._path, unended)
        else:
            os.write(self._descriptor, b"\n")

    def _remove_end(self, end: bytes) -> bool:
        """False if the file has been emptied meanwhile, or is append-only."""
        size_bytes = os.fstat(self._descriptor).st_size
        if end and self._tail(len(end)) == end:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, size_bytes - len(end))
                return True
        return False

    def _tail(self, num_bytes: int) -> bytes:
        return os.pread(self._descriptor, num_bytes, max(0, os.fstat(self._descriptor).st_size - num_bytes))

    def _lock(self, operation: int) -> bool:
        with contextlib.suppress(OSError):  # Not every file system has locks.
            fcntl.lockf(self._descriptor, operation)
            return True
        return False


def _is_half_a_line(text: bytes) -> bool:
    """Whether it starts as a usage line does, and is not complete."""
    if not _LINE_START.startswith(text[: len(_LINE_START)]):
        return False
    try:
        json.loads(text)
    except ValueError:
        return True
    return False
