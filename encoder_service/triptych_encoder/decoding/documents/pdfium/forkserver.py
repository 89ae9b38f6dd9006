"""The program that forks a process for each PDF, and kills it when told to.

It reads no caller's file itself, so each fork starts clean, with PDFium and its fonts loaded. Its standard input is a
socket. Each message there is a process's name: with a connection and a file it starts that process, and alone it ends
it. When the socket closes, all end.
"""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from triptych_encoder.decoding.documents.pdfium import reader

_PR_SET_PDEATHSIG = 1
_MAX_NAME_BYTES = 64

_libc = ctypes.CDLL(None)


def main(memory_bytes: int) -> None:
    reader.warm_up()
    control = socket.socket(fileno=sys.stdin.fileno())
    own_pid = os.getpid()
    pids: dict[bytes, int] = {}  # None of them is reaped before it is ended, so no pid can be another process's.
    try:
        while (message := socket.recv_fds(control, _MAX_NAME_BYTES, 2))[0]:
            name, descriptors, *_ = message
            if descriptors:
                pids[name] = os.fork() or _run_fork(control, own_pid, memory_bytes, descriptors)
            elif name in pids:
                _end(pids.pop(name))
            for descriptor in descriptors:
                os.close(descriptor)
    finally:
        for pid in pids.values():
            _end(pid)


def _end(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _run_fork(control: socket.socket, parent_pid: int, memory_bytes: int, descriptors: list[int]) -> NoReturn:
    try:
        control.close()
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent_pid:  # Or else that came too late.
            connection, file = descriptors
            _limit(memory_bytes + os.fstat(file).st_size)
            reader.serve(socket.socket(fileno=connection), Path(f"/proc/self/fd/{file}"))
    except (ConnectionError, MemoryError):
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _limit(memory_bytes: int) -> None:
    """A crash leaves no core file, and if the machine runs out of memory, this process goes before the service."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # The service's own limit is lower.
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


if __name__ == "__main__":
    main(int(sys.argv[1]))
