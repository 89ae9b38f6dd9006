"""A batch's output, which is also its only record of what has been done.

Results are only appended, each as one line, by the one process that holds the file's lock. So a run that is killed
leaves whole results, and after them at most the start of one more, which the next run cuts off.
"""

import contextlib
import fcntl
import json
import os
import stat
from collections.abc import Iterator
from typing import Any

from triptych_cli.batch.input_file import ID_PREFIX, Fault, InputFile, Line
from triptych_cli.files import writing
from triptych_common.errors import StartupError

Result = dict[str, Any]

_RESULT_START = f'{{"id": "{ID_PREFIX}'.encode()


def result_of(line: Line, response: dict[str, Any] | None, fault: Fault | None) -> Result:
    """A line of OpenAI's output format. Any failure has an `error`, also one that came as a `response`."""
    error = fault and {"code": fault.code, "message": fault.message, "line": line.number}
    return {"id": line.result_id, "custom_id": line.custom_id, "response": response, "error": error}


class OutputFile:
    """A locked file of results. Read all of `earlier_results` before the first `append`."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path = path
        self._descriptor = descriptor

    def earlier_results(self) -> Iterator[Result]:
        """Yields what the file holds, and mends its end. A file with anything else in it is refused unchanged."""
        text = b"\n"
        with writing(self.path), open(self._descriptor, "rb", closefd=False) as file:
            for number, text in enumerate(file, 1):
                if result := _parse(text):
                    yield result
                elif _is_cut_off(text):
                    os.ftruncate(self._descriptor, file.tell() - len(text))
                    return
                elif not text.isspace():
                    raise StartupError(
                        f"line {number} of {self.path} is not a batch's result, so nothing is added to that file; "
                        "name another with -o, or remove the line"
                    )
            if not text.endswith(b"\n"):
                os.write(self._descriptor, b"\n")

    def append(self, result: Result) -> None:
        rest = memoryview(json.dumps(result).encode() + b"\n")
        with writing(self.path):
            before = os.fstat(self._descriptor)
            if not before.st_nlink:
                raise StartupError(f"{self.path} was deleted or replaced during the run")
            try:
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
            except BaseException:
                os.ftruncate(self._descriptor, before.st_size)  # Or the next result would be joined to this part.
                raise


@contextlib.contextmanager
def open_output(path: str, source: InputFile) -> Iterator[OutputFile]:
    """Opens or creates the file, and locks it until the block or the process ends."""
    with writing(path):
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        with writing(path):
            _claim(path, descriptor, source)
        yield OutputFile(path, descriptor)
        with writing(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _claim(path: str, descriptor: int, source: InputFile) -> None:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise StartupError(f"{path} must be a regular file, since the next run reads it to know what is done")
    if os.path.samestat(status, source.stat):
        raise StartupError(f"{path} is the input; name another file with -o")
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartupError(f"another `triptych batch` is writing {path}") from None


def _parse(text: bytes) -> Result | None:
    try:
        result = json.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    if not isinstance(result, dict) or not result.keys() >= {"id", "custom_id", "response"}:
        return None
    shapes = {"id": str, "custom_id": str, "response": dict}
    return result if all(result[key] is None or isinstance(result[key], kind) for key, kind in shapes.items()) else None


def _is_cut_off(text: bytes) -> bool:
    return not text.endswith(b"\n") and _RESULT_START.startswith(text[: len(_RESULT_START)])
