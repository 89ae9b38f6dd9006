"""Usage logs whose destination a test controls, and the bill that their lines add up to."""

import contextlib
import fcntl
import json
import os

from support.processes import TRIPTYCH, run
from triptych_common.telemetry.line_writer import LineWriter
from triptych_common.telemetry.shared_file import SharedFile

PIPE_BYTES = 4096


class Outlet:
    """A LineWriter on a descriptor that can be pointed elsewhere, as when a disk fills and is cleared again."""

    def __init__(self, file):
        self._file = file
        self._descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.writer = LineWriter(SharedFile(self._descriptor))

    def fill_disk(self):
        self._point_at("/dev/full")

    def mend(self):
        self._point_at(self._file)

    def lines(self):
        assert not self.writer.flush(60)
        return [json.loads(line) for line in self._file.read_text().splitlines()]

    def _point_at(self, path):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), self._descriptor)


@contextlib.contextmanager
def small_pipe():
    """Gives the reading end as a file and the writing end as a descriptor."""
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with open(reading, "rb") as reader, open(writing, "wb"):
        yield reader, writing


def documented_bill(lines):
    """The requests and tokens that `triptych usage` bills."""
    log = "".join(json.dumps(line) + "\n" for line in lines)
    rows = json.loads(run([*TRIPTYCH, "usage", "-", "--json"], input=log, check=True).stdout)
    return {name: sum(row[name] for row in rows) for name in ("requests", "prompt_tokens", "completion_tokens")}
