"""A bound on the bytes that a service's open requests hold together."""

import contextlib
from collections.abc import Callable, Iterator

from triptych_common.errors import QueueFull


class ByteBudget:
    """A count of the bytes held by all open requests, with a limit. It is not thread-safe."""

    def __init__(self, limit_bytes: int) -> None:
        self.used_bytes = 0
        self._limit_bytes = limit_bytes

    @contextlib.contextmanager
    def claim(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that charges bytes to one request. Leaving the block releases them all.

        The function raises QueueFull over the limit, unless no other request holds anything: a large request could
        otherwise never run. A negative number releases bytes early.
        """
        own_bytes = 0

        def take(size_bytes: int) -> None:
            nonlocal own_bytes
            if size_bytes > 0 and self.used_bytes > own_bytes and self.used_bytes + size_bytes > self._limit_bytes:
                raise QueueFull(f"Open requests hold too much data already (--max-queued-bytes {self._limit_bytes}).")
            own_bytes += size_bytes
            self.used_bytes += size_bytes

        try:
            yield take
        finally:
            self.used_bytes -= own_bytes
