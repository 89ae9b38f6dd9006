"""An LLM service of several ranks, as the processes that a user would start."""

import contextlib
import os
import pathlib
import subprocess
import time
from dataclasses import dataclass
from functools import partial

import psutil
import pytest

from support.faulty_ranks import sitecustomize
from support.forks import forked
from support.processes import TRIPTYCH, free_ports, is_gone, is_listening, started, wait_for
from support.stack import Llm, Lockstep
from triptych.v1 import llm_pb2_grpc
from triptych_common.rpc import channels
from triptych_kernels import Kernels

_FAULTY = pathlib.Path(__file__).with_name("faulty_ranks")


@dataclass
class Machine:
    """One `triptych llm` or `triptych serve`."""

    process: psutil.Process
    port: int
    folder: pathlib.Path

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def wait_until_serving(self):
        wait_for(lambda: is_listening(self.port), self.process)
        return self

    def order(self, place, rank, what):
        """What that rank does when it next comes to that place. faulty_ranks/sitecustomize.py has the choices."""
        (self.folder / "order").write_text(what)
        return (self.folder / "order").rename(self.folder / f"{place}-{rank}")

    @contextlib.asynccontextmanager
    async def client(self):
        address = f"127.0.0.1:{self.port}"
        async with channels.open_channel(address) as channel:
            yield Llm(address, llm_pb2_grpc.LlmServiceStub(channel))


@contextlib.contextmanager
def machine(folder, model, *flags, serve_in=None, faulty=False, lockstep=0, overlaps=False):
    """Starts `triptych llm`, with -tp 2 on the CPU unless `flags` differ.

    With `serve_in`, the words of a command that runs another or none, it starts `triptych serve` through that.
    Otherwise `lockstep` is the number of requests that a `Lockstep` in its process waits for, and with `overlaps` it
    schedules as for a card.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (port,) = free_ports(1)
    defaults = {"port": port, "device": "cpu", "tensor_parallel_size": 2, "kv_cache_memory": "8MiB"}
    environment = os.environ | {f"TRIPTYCH_{name.upper()}": str(value) for name, value in defaults.items()}
    if faulty:
        path = os.pathsep.join(filter(None, [str(_FAULTY), os.environ.get("PYTHONPATH")]))
        environment |= {"PYTHONPATH": path, "RANK_FAULTS": str(folder)}
    with (folder / "log").open("w") as log:
        if serve_in is None:
            starting = forked(
                ["llm", model, *flags], environment, log.name, partial(_prepare, faulty, lockstep, overlaps)
            )
        else:
            command = [*serve_in, *TRIPTYCH, "serve", model, *flags]
            starting = started(command, env=environment, stdout=subprocess.DEVNULL, stderr=log)
        with starting as process:
            try:
                yield Machine(process, port, folder)
            finally:
                print((folder / "log").read_text())


def _prepare(faulty, lockstep, overlaps):
    if overlaps:
        Kernels.queues_work = True
    if faulty:
        sitecustomize.install()
    if lockstep:
        Lockstep(pytest.MonkeyPatch(), lockstep)


@contextlib.contextmanager
def machines(folder, model, count, *flags, **options):
    """A replica of `count` machines on loopback, with a rank each. No rank then has to import anything."""
    (port,) = free_ports(1)
    flags = ("-tp", count, "--nnodes", count, "--master-port", port, *flags)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(machine(folder / str(number), model, "--node-rank", number, *flags, **options))
            for number in range(count)
        ]


def seconds_until_gone(processes):
    since = time.monotonic()
    wait_for(lambda: all(map(is_gone, processes)))
    return time.monotonic() - since
