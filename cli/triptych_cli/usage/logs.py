"""Reading usage logs line by line, past whatever is damaged."""

import codecs
import contextlib
import errno
import gzip
import io
import itertools
import json
import os
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence

from triptych_cli.usage.line import Charge, parse_line
from triptych_common.errors import StartupError

_STDIN = "-"
_GZIP_START = b"\x1f"  # One byte, since a pipe may have no more to peek at. No JSON starts with it.
_BUFFER_BYTES = 1 << 16
_MAX_LINE_BYTES = 1 << 20
_MAX_REPORTS_A_LOG = 100


class Logs:
    """The charges of all lines in several files. `report` gets a message on each place that is left out.

    A file that cannot be opened or read raises StartupError, since a bill without it would be wrong.
    """

    def __init__(self, paths: Sequence[str], report: Callable[[str], None]) -> None:
        self.num_damaged = 0
        self._paths = list(dict.fromkeys(paths))
        self._report = report
        for path in self._paths:  # A mistyped name must not wait for the logs before it.
            with _explaining_failure(path):
                if path != _STDIN and stat.S_ISDIR(os.stat(path).st_mode):
                    raise OSError(errno.EISDIR, "it is a folder; name the logs in it")

    def __iter__(self) -> Iterator[Charge]:
        for path in self._paths:
            with _explaining_failure(path), _open(path) as file:
                is_archive = file.peek(1).startswith(_GZIP_START)
                log = _Log(_name(path), gzip.GzipFile(fileobj=file) if is_archive else file, self._report)
                yield from log.charges(may_be_growing=not is_archive)
                self.num_damaged += log.num_damaged


class _Log:
    """One open log."""

    def __init__(self, name: str, file: io.BufferedIOBase, report: Callable[[str], None]) -> None:
        self.num_damaged = 0
        self._name = name
        self._file = file
        self._report = report

    def charges(self, may_be_growing: bool) -> Iterator[Charge]:
        for number, text in self._texts():
            try:
                yield parse_line(text)
            except ValueError as error:
                if may_be_growing and _is_unfinished(text):
                    self._report(f"{self._name}:{number}: left out the last line, which is not finished")
                elif text.strip():
                    self._damaged(number, str(error))

    def _texts(self) -> Iterator[tuple[int, bytes]]:
        """Each line and its number. It stops at one with no newline, whose rest would pass for a line of its own."""
        try:
            for number in itertools.count(1):
                text = self._file.readline(_MAX_LINE_BYTES)
                is_ended = text.endswith(b"\n")
                if not is_ended and len(text) == _MAX_LINE_BYTES:
                    self._damaged(number, f"not a usage line (longer than {_MAX_LINE_BYTES >> 20} MiB)")
                    self._skip_line()
                    continue
                yield number, text.removeprefix(codecs.BOM_UTF8)  # On any line, since logs get concatenated.
                if not is_ended:
                    return
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            self._damaged(number, f"the gzip data is damaged, and nothing from here on can be read ({error})")

    def _skip_line(self) -> None:
        while (piece := self._file.readline(_MAX_LINE_BYTES)) and not piece.endswith(b"\n"):
            pass

    def _damaged(self, number: int, cause: str) -> None:
        self.num_damaged += 1
        if self.num_damaged <= _MAX_REPORTS_A_LOG:
            self._report(f"{self._name}:{number}: {cause}")
        elif self.num_damaged == _MAX_REPORTS_A_LOG + 1:
            self._report(f"{self._name}:{number}: from here on, this log's damaged lines are only counted")


def _is_unfinished(text: bytes) -> bool:
    """Whether it opens an object, and the file ends before that is closed."""
    if not text.startswith(b"{") or text.endswith(b"\n"):
        return False
    try:
        json.JSONDecoder().raw_decode(text.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return False


def _open(path: str) -> io.BufferedReader:
    return io.BufferedReader(io.FileIO(0, closefd=False) if path == _STDIN else io.FileIO(path), _BUFFER_BYTES)


def _name(path: str) -> str:
    return "standard input" if path == _STDIN else path if path.isprintable() else repr(path)


@contextlib.contextmanager
def _explaining_failure(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"{_name(path)} cannot be read: {error.strerror}") from None
