"""Bodies wait on disk, so that none is built while the clock runs and none is held whole in memory."""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from typing import IO, NamedTuple

from triptych_common.errors import StartupError
from triptych_common.settings import MIB

_PIECE = MIB // 4
_DISK_RESERVE = 32 * MIB


class Body(NamedTuple):
    file: IO[bytes]
    offset: int
    size: int

    async def pieces(self) -> AsyncIterator[bytes]:
        for start in range(0, self.size, _PIECE):
            yield os.pread(self.file.fileno(), min(_PIECE, self.size - start), self.offset + start)


def spool(file: IO[bytes], data: bytes) -> Body:
    """Appends to a temporary file."""
    if shutil.disk_usage(folder := tempfile.gettempdir()).free < len(data) + _DISK_RESERVE:
        raise StartupError(f"the requests do not fit in {folder}; lower --requests or set TMPDIR")
    body = Body(file, file.tell(), len(data))
    file.write(data)
    file.flush()
    return body
