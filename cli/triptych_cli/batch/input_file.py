"""A batch's input. It is checked once, and then only each line's place is kept, so no body waits in memory."""

import codecs
import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from triptych_cli.batch.payloads import ROUTES
from triptych_common.errors import StartupError, quoted

ID_PREFIX = "batch_req_"


class Fault(NamedTuple):
    """Why a line has no answer."""

    code: str
    message: str


@dataclass(slots=True)
class Line:
    """A line that is not blank. One with a `fault` is never sent."""

    number: int
    offset: int
    size: int
    digest: str
    repeats: int  # How many lines before it have the same text.
    custom_id: str | None = None  # Only if it is valid, and no earlier line has it.
    model: str | None = None
    fault: Fault | None = None

    @property
    def result_id(self) -> str:
        """Follows from the text alone. By it, the next run finds the result of a line that has no `custom_id`."""
        return ID_PREFIX + self.digest + (f"_{self.repeats}" if self.repeats else "")


class _BadLine(Exception):
    """Its arguments are those of a `Fault`."""


class InputFile:
    """The `lines` of an open batch file. A `model` replaces the one in each body."""

    def __init__(self, path: str, file: IO[bytes], model: str | None) -> None:
        self.path = path
        self.stat = os.fstat(file.fileno())
        self._file = file
        self._override = {"model": model} if model else {}
        self.lines = list(self._checked_lines())
        if not self.lines:
            raise StartupError(f"{path} has no requests")
        if not any(line.custom_id for line in self.lines):
            first = self.lines[0]
            assert first.fault
            raise StartupError(f"{path} is not a batch file. Line {first.number}: {first.fault.message}")

    def request(self, line: Line) -> tuple[str, dict[str, Any]]:
        """Reads a line's route and body again."""
        try:
            text = os.pread(self._file.fileno(), line.size, line.offset)
        except OSError as error:
            raise StartupError(f"cannot read {self.path}: {error.strerror}") from None
        if _digest(text) != line.digest:
            raise StartupError(f"{self.path} was changed during the run")
        request = _parse(text)
        return request["url"], request["body"] | self._override

    def _checked_lines(self) -> Iterator[Line]:
        offset = 0
        digests: Counter[str] = Counter()
        owners: dict[str, int] = {}  # The number of the line that has each custom_id.
        texts = (text for chunk in self._file for text in chunk.splitlines(keepends=True))
        for number, text in enumerate(texts, 1):
            if text.removeprefix(codecs.BOM_UTF8).strip():
                digest = _digest(text)
                line = Line(number, offset, len(text), digest, digests[digest])
                digests[digest] += 1
                try:
                    request = _parse(text)
                    line.custom_id = _new_custom_id(request, owners)
                    owners[line.custom_id] = number
                    line.model = str((_body(request) | self._override).get("model") or "")
                except _BadLine as bad:
                    line.fault = Fault(*bad.args)
                yield line
            offset += len(text)


@contextlib.contextmanager
def open_input(path: str, model: str | None) -> Iterator[InputFile]:
    """Opens and checks the file. A pipe is first copied to a temporary one, since lines are read twice."""
    with contextlib.ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(open(path, "rb"))
            if not file.seekable():
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy)
                file = copy
            file.seek(0)
            source = InputFile(path, file, model)
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
        yield source


def _digest(text: bytes) -> str:
    return hashlib.sha256(text.strip()).hexdigest()[:32]


def _parse(text: bytes) -> dict[str, Any]:
    try:
        decoded = text.decode("utf-8-sig").rstrip()
        request = json.loads(decoded)
    except UnicodeDecodeError:
        raise _BadLine("invalid_json_line", "The text is not UTF-8. Save the file in that encoding.") from None
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep or long"
        message = f"Each line must be one JSON object, but {quoted(decoded, 30)} is not ({cause})."
        raise _BadLine("invalid_json_line", message) from None
    if not isinstance(request, dict):
        hint = " `jq -c '.[]'` writes an array's items as lines." if isinstance(request, list) else ""
        raise _BadLine("invalid_json_line", f"Each line must be one JSON object.{hint}")
    return request


def _new_custom_id(request: dict[str, Any], owners: dict[str, int]) -> str:
    custom_id = request.get("custom_id")
    if not custom_id or not isinstance(custom_id, str):
        raise _BadLine("invalid_custom_id", "A request needs a `custom_id`, which is a string.")
    if custom_id in owners:
        raise _BadLine("duplicate_custom_id", f"Line {owners[custom_id]} has the `custom_id` {quoted(custom_id)} too.")
    return custom_id


def _body(request: dict[str, Any]) -> dict[str, Any]:
    """The body of a request that can be sent."""
    if (method := request.get("method", "POST")) not in ("POST", "post"):
        raise _BadLine("invalid_method", f"`method` must be POST, not {quoted(str(method))}.")
    if (url := request.get("url", "")) not in ROUTES:
        raise _BadLine("invalid_url", f"`url` must be one of {', '.join(ROUTES)}, not {quoted(str(url))}.")
    body = request.get("body")
    if not isinstance(body, dict):
        raise _BadLine("invalid_request", "A request needs a `body`, which is an object.")
    if body.get("stream") not in (None, False):
        raise _BadLine("invalid_request", "A batch cannot stream. Leave `stream` out.")
    return body
