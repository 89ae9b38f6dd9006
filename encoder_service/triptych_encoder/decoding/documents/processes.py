"""The processes in which PDFium runs, as the service sees them. Everything here is called on the event loop.

A process serves one stream's file and is then killed, so nothing passes from one caller to another. `pdfium/` has the
program that forks them, and the requests that they take.
"""

import asyncio
import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, BinaryIO

from triptych_common.errors import RequestError
from triptych_common.settings import GIB, MIB
from triptych_encoder.turns import TenantPlaces

MEMORY_BYTES = GIB  # The address space of each, beside the file.
_QUICK_PLACES = 4
_SLOW_PLACES = 4
_MAX_IDLE = 24
_START_TIMEOUT_S = 60.0
_READ_BYTES = MIB
_PROGRAM = (sys.executable, "-P", "-m", "triptych_encoder.decoding.documents.pdfium.forkserver")
_VARIABLES = ("PYTHON", "LD_", "HOME")  # The prefixes of those that it is given. Others may hold keys.


class Crashed(Exception):
    """A process ended before it had answered."""


class Process:
    """The connection to one process."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, server: "_ForkServer", name: bytes
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._server = server
        self._name = name
        self._has_answered = False

    @property
    def died_of_request(self) -> bool:
        """After a crash: whether nothing else explains it. What has served before may have met anything since."""
        return not self._has_answered and self._server.is_running

    def send(self, request: Sequence[object]) -> None:
        self._writer.write(json.dumps(request).encode() + b"\n")

    async def answer(self, pixel_bytes: int) -> dict[str, Any]:
        """The answer to the last request, with that many bytes of pixels as its `result`, if any. Raises Crashed."""
        try:
            answer: dict[str, Any] = json.loads(await self._reader.readline())
            if pixel_bytes and "result" in answer:
                answer["result"] = await self._reader.readexactly(pixel_bytes)
        except (ValueError, EOFError, ConnectionError):
            raise Crashed from None
        self._has_answered = True
        return answer

    def end(self) -> None:
        self._writer.close()
        self._server.kill(self._name)


class _ForkServer:
    """The program that forks the processes. It ends, and so do they, when this side closes or the service dies."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        self._names = (b"%d" % number for number in itertools.count())
        variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
        # In a session of its own, since Ctrl-C lets open requests finish. Not the event loop's own subprocess: uvloop
        # forks, which copies the page tables of the whole model.
        with theirs:
            self._program = subprocess.Popen(
                [*_PROGRAM, str(MEMORY_BYTES)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=variables,
                start_new_session=True,
            )

    @property
    def is_running(self) -> bool:
        return self._program.poll() is None

    async def fork(self, file: BinaryIO) -> Process | None:
        """A new process for the PDF in that file, or None if the program is gone or stuck."""
        name = next(self._names)
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            with theirs:
                self._send(name, [theirs.fileno(), file.fileno()])
            on_failure.callback(self.kill, name)
            reader, writer = await asyncio.open_unix_connection(sock=ours, limit=_READ_BYTES)
            on_failure.callback(writer.close)
            with contextlib.suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(_START_TIMEOUT_S):
                    if await reader.readline():
                        on_failure.pop_all()
                        return Process(reader, writer, self, name)
        return None

    def kill(self, name: bytes) -> None:
        self._send(name, [])

    async def aclose(self) -> None:
        self._control.close()
        await asyncio.to_thread(self._wait)

    def _send(self, name: bytes, descriptors: list[int]) -> None:
        try:
            socket.send_fds(self._control, [name], descriptors)
        except OSError:  # It is gone, or stuck. Its processes die with it.
            self._program.kill()

    def _wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._program.wait(5)
        self._program.kill()
        self._program.wait()


class Processes:
    """All of an encoder's PDF processes, and the bounds on their number.

    One that works has a place among the `quick` or the `slow`. The others wait here for their files' next pages, and
    the one that has waited longest makes way.
    """

    def __init__(self) -> None:
        self.asking = TenantPlaces(_QUICK_PLACES)  # Held while one waits for a quick place, or has it.
        self.quick = asyncio.Semaphore(_QUICK_PLACES)
        self.slow = asyncio.Semaphore(_SLOW_PLACES)
        self._idle: dict[BinaryIO, Process] = {}
        self._server: _ForkServer | None = None  # From the first PDF on.

    async def take(self, file: BinaryIO) -> Process:
        """The process that has this file open, or else a new one. The caller must end it or `keep` it."""
        if process := self._idle.pop(file, None):
            return process
        for _ in range(2):
            server = self._server = self._server or _ForkServer()
            if process := await server.fork(file):
                return process
            if self._server is server:
                self._server = None
                await server.aclose()
        raise RequestError("The encoder cannot start a process to read PDFs; its log has the cause.")

    def keep(self, file: BinaryIO, process: Process) -> None:
        self._idle[file] = process
        if len(self._idle) > _MAX_IDLE:
            self.forget(next(iter(self._idle)))

    def forget(self, file: BinaryIO) -> None:
        """Ends the file's idle process, if it has one."""
        if process := self._idle.pop(file, None):
            process.end()

    async def aclose(self) -> None:
        if self._server:
            await self._server.aclose()
