"""A queue of lines and the thread that writes them, so that no other thread waits for a disk or a reader."""

import contextlib
import select
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple, Protocol


class LineFile(Protocol):
    """Where a LineWriter's lines go."""

    failure: str | None  # Why the last write failed, if it did.

    def append(self, lines: bytes) -> None:
        """Returns once all of `lines` is written, which may be never."""


class Backlog(NamedTuple):
    """The lines that wait to be written."""

    lines: int = 0
    size_bytes: int = 0
    age_s: float = 0.0  # Of the oldest.
    failure: str | None = None  # Why the last write failed, if it did.


class _Line(NamedTuple):
    data: bytes
    queued_at: float


class LineWriter:
    """Writes lines to a file in order, each exactly once. Safe on any thread.

    It drops nothing, so its user bounds it by looking at `backlog`.
    """

    def __init__(self, file: LineFile) -> None:
        self._file = file
        self._changed = threading.Condition()
        self._lines: deque[_Line] = deque()  # A line stays here until it is written.
        self._size_bytes = 0
        self._num_written = 0
        self._waiters: deque[tuple[int, Future[None]]] = deque()  # Each waits for `_num_written` to reach its number.
        threading.Thread(target=self._run, name="line writer", daemon=True).start()

    def put(self, line: bytes) -> None:
        """Queues a line, which includes its newline."""
        with self._changed:
            self._lines.append(_Line(line, time.monotonic()))
            self._size_bytes += len(line)
            self._changed.notify()

    def backlog(self) -> Backlog:
        with self._changed:
            if not self._lines:
                return Backlog()
            age_s = time.monotonic() - self._lines[0].queued_at
            return Backlog(len(self._lines), self._size_bytes, age_s, self._file.failure)

    def written(self) -> Future[None]:
        """A future that is done once every line queued so far is written. Cancelling it affects no line."""
        future: Future[None] = Future()
        with self._changed:
            self._waiters.append((self._num_written + len(self._lines), future))
            self._wake_waiters()
        return future

    def flush(self, timeout_s: float) -> list[bytes]:
        """Waits for the lines queued so far, but no longer than that. Returns the lines that still wait."""
        with contextlib.suppress(TimeoutError):
            self.written().result(timeout_s)
        with self._changed:
            return [line.data for line in self._lines]

    def _run(self) -> None:
        while True:
            batch = self._next_batch()
            self._file.append(b"".join(batch))
            with self._changed:
                for _ in batch:
                    self._size_bytes -= len(self._lines.popleft().data)
                self._num_written += len(batch)
                self._wake_waiters()

    def _next_batch(self) -> list[bytes]:
        """Waits for a line, and returns as many as a pipe takes in one piece, or else that one alone."""
        batch: list[bytes] = []
        room_bytes = select.PIPE_BUF
        with self._changed:
            self._changed.wait_for(lambda: self._lines)
            for line in self._lines:
                room_bytes -= len(line.data)
                if batch and room_bytes < 0:
                    break
                batch.append(line.data)
        return batch

    def _wake_waiters(self) -> None:
        while self._waiters and self._waiters[0][0] <= self._num_written:
            _, future = self._waiters.popleft()
            if future.set_running_or_notify_cancel():
                future.set_result(None)
