"""A file, pipe, socket or terminal to which several processes append lines."""

import contextlib
import fcntl
import os
import select
import stat
import time
from collections.abc import Iterator

_RETRY_S = 0.1


class SharedFile:
    """An open descriptor that takes whole lines, however often a write fails or is cut short.

    Processes that set `takes_turns` hold a lock from a line's first byte to its last, so none of them writes inside
    another's line. Only one thread may append; any may read `failure`.
    """

    def __init__(self, descriptor: int, takes_turns: bool = True) -> None:
        self.failure: str | None = None  # Why the last write failed, if it did.
        self._descriptor = descriptor
        mode = os.fstat(descriptor).st_mode
        self._takes_turns = takes_turns and not stat.S_ISCHR(mode)  # A lock on /dev/null would be the whole machine's.
        self._reader: int | None = None
        if takes_turns and stat.S_ISREG(mode):
            with contextlib.suppress(OSError):  # The right to write does not imply the right to read.
                self._reader = os.open(f"/dev/fd/{descriptor}", os.O_RDONLY)

    def append(self, lines: bytes) -> None:
        """Returns once all of `lines` is written, which may be never."""
        while True:
            with self._turn():
                # A process that ended on a full disk leaves half a line, which must not spoil the next.
                data = b"\n" + lines if self._last_byte() not in (None, b"", b"\n") else lines
                if sent_bytes := self._write(data):
                    self._finish(data, sent_bytes)
                    return
            self._until_worth_retrying()

    def _finish(self, data: bytes, sent_bytes: int) -> None:
        """Writes the rest of `data`. If the file is emptied meanwhile, the line that was cut starts again."""
        while sent_bytes < len(data):
            self._until_worth_retrying()
            if self._last_byte() == b"":
                sent_bytes = data.rfind(b"\n", 0, sent_bytes) + 1
            sent_bytes += self._write(data[sent_bytes:])

    def _write(self, data: bytes) -> int:
        """Tries once, and returns the number of bytes written."""
        try:
            sent_bytes = os.write(self._descriptor, data)
        except BlockingIOError:  # Whoever shares a descriptor can make it non-blocking.
            sent_bytes = 0
        except OSError as error:
            self.failure = error.strerror
            return 0
        self.failure = None
        return sent_bytes

    def _until_worth_retrying(self) -> None:
        if self.failure:
            time.sleep(_RETRY_S)
        else:
            poll = select.poll()
            poll.register(self._descriptor, select.POLLOUT)
            poll.poll()

    def _last_byte(self) -> bytes | None:
        """The byte with which a regular file ends, or no byte if it is empty. None if that cannot be read."""
        if self._reader is not None:
            with contextlib.suppress(OSError):
                return os.pread(self._reader, 1, max(0, os.fstat(self._reader).st_size - 1))
        return None

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Holds a record lock. Unlike flock's, it tells apart processes that inherited one descriptor."""
        self._lock(fcntl.LOCK_EX)
        try:
            yield
        finally:
            self._lock(fcntl.LOCK_UN)

    def _lock(self, operation: int) -> None:
        if self._takes_turns:
            with contextlib.suppress(OSError):  # Not every system locks every kind of file.
                fcntl.lockf(self._descriptor, operation)
