"""Request bodies in a temporary file, so that none is built while the clock runs or held whole in memory."""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from typing import IO, NamedTuple

from triptych_common.errors import StartupError
from triptych_common.settings import MIB

_PIECE_BYTES = MIB // 4
_DISK_RESERVE_BYTES = 32 * MIB


class Body(NamedTuple):
    """One request body, as a range of bytes in the spool file."""

    file: IO[bytes]
    offset: int
    size: int

    async def pieces(self) -> AsyncIterator[bytes]:
        for start in range(0, self.size, _PIECE_BYTES):
            yield os.pread(self.file.fileno(), min(_PIECE_BYTES, self.size - start), self.offset + start)


def spool(file: IO[bytes], data: bytes) -> Body:
    """Appends a body to the file, or raises StartupError if the disk is nearly full."""
    if shutil.disk_usage(folder := tempfile.gettempdir()).free < len(data) + _DISK_RESERVE_BYTES:
        raise StartupError(f"the requests do not fit in {folder}; lower --requests or set TMPDIR")
    body = Body(file, file.tell(), len(data))
    file.write(data)
    file.flush()
    return body
