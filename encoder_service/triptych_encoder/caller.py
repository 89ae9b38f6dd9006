"""The incoming side of an Encode stream."""

import asyncio
import hashlib
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import grpc

from triptych.v1 import encoder_pb2 as pb
from triptych_common.errors import InvalidMedia, InvalidRequest
from triptych_common.rpc import status, wire
from triptych_common.rpc.tenants import current_caller, encoder_salt

_MAX_WAITING_RANGES = 4096


def cache_salt(opening: pb.OpenMedia) -> bytes:
    """What keeps callers apart. The key of every entry in every cache of the encoder covers it."""
    return hashlib.sha256(encoder_salt(opening.cache_salt).encode()).digest()


class Caller:
    """The incoming side of one Encode stream, and the MediaFile that it carries.

    The file's pieces and requests for ranges may interleave, so each kind is kept while the other is awaited.
    """

    def __init__(self, context: status.Context, opening: pb.OpenMedia, hold_bytes: Callable[[int], None]) -> None:
        self.modality = wire.read_modality(opening.modality)
        self.salt = cache_salt(opening)
        self.tenant: Hashable = (current_caller.get().tenant, opening.group)
        self.key = hashlib.sha256(opening.sha256 + self.salt).digest()
        self.is_transient = opening.transient
        self._sha256 = opening.sha256
        self._context = context
        self._hold_bytes = hold_bytes
        self._missing_bytes = opening.size_bytes
        self._unclaimed_bytes = opening.size_bytes
        self._pieces: list[bytes] = []
        self._data: bytes | None = None
        self._ranges: deque[pb.RowRange] = deque()
        self._may_decode = False

    async def read(self) -> bytes:
        if self._data is None:
            if self._missing_bytes:
                self._claim()
                await self._context.write(pb.EncodeResponse(data_needed=pb.DataNeeded()))
            while self._missing_bytes:
                if not await self._receive():
                    raise InvalidMedia(f"The stream ended {self._missing_bytes} bytes short of size_bytes.")
            data = b"".join(self._pieces)
            self._pieces = []
            if (await asyncio.to_thread(hashlib.sha256, data)).digest() != self._sha256:
                raise InvalidMedia("The data does not match its sha256.")
            self._data = data
        return self._data

    async def may_decode(self) -> bool:
        """Waits until the caller says to decode the file, or asks for a range. False if it closes its side first."""
        while not (self._may_decode or self._ranges):
            if not await self._receive():
                return False
        return True

    async def next_range(self) -> pb.RowRange | None:
        """The next range of embeddings that the caller asks for, or None once it has closed its side."""
        while not self._ranges:
            if not await self._receive():
                return None
        return self._ranges.popleft()

    def _claim(self) -> None:
        """Takes the whole file's size from the byte budget. It comes first, so that no data is sent in vain."""
        self._hold_bytes(self._unclaimed_bytes)
        self._unclaimed_bytes = 0

    async def _receive(self) -> bool:
        """Reads one message and keeps its content. Returns false at the end of the stream."""
        request: Any = await self._context.read()
        if request is grpc.aio.EOF:
            return False
        match request.WhichOneof("message"):
            case "data" if len(piece := request.data.data) <= self._missing_bytes:
                self._claim()
                self._pieces += [piece] if piece else []
                self._missing_bytes -= len(piece)
            case "data":
                raise InvalidMedia("The data is longer than size_bytes.")
            case "rows" if len(self._ranges) < _MAX_WAITING_RANGES:
                self._ranges.append(request.rows)
            case "rows":
                raise InvalidRequest(f"More than {_MAX_WAITING_RANGES} ranges came before the data.")
            case "decode":
                self._may_decode = True
            case _:
                raise InvalidRequest("After `open`, a stream takes only `data`, `decode` and `rows`.")
        return True
