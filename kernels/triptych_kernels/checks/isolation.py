"""Runs jobs in other processes, so that a crash, a hang or a device error ends only the job that caused it."""

import contextlib
import multiprocessing
import queue
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, Self, TypeVar

from triptych_kernels.interface import CannotLoad

Result = TypeVar("Result")

_LONGEST_MESSAGE = 400


class Failure(NamedTuple):
    """Why a job gave no result."""

    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Any but a message for users is cut to one line. A compiler's has its cause at the end."""
        if isinstance(error, CannotLoad):
            return cls(str(error))
        text = " ".join(str(error).split())
        half = _LONGEST_MESSAGE // 2
        return cls(f"{type(error).__name__}: {text if len(text) <= 2 * half else f'{text[:half]} … {text[-half:]}'}")


class Workers:
    """Processes for the length of a `with` block. Each takes job after job, and is replaced after one that fails."""

    def __init__(self, count: int = 1, timeout_s: float = 600) -> None:
        self._all = [_Worker(timeout_s) for _ in range(count)]
        self._idle = queue.SimpleQueue[_Worker]()
        for worker in self._all:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._all:
            worker.kill()
        self._threads.shutdown()

    def map(self, jobs: Iterable[Callable[[], Result]]) -> Iterator[Result | Failure]:
        """Their results, in order. Jobs and results are pickled."""
        return self._threads.map(self._run, jobs)

    def call(self, job: Callable[[], Result]) -> Result:
        """Raises CannotLoad if it fails."""
        (result,) = self.map([job])
        if isinstance(result, Failure):
            raise CannotLoad(result.message)
        return result

    def _run(self, job: Callable[[], Result]) -> Result | Failure:
        worker = self._idle.get()
        try:
            return worker.run(job)
        finally:
            self._idle.put(worker)


class _Worker:
    """A process that starts when it is needed."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._process: BaseProcess | None = None

    def run(self, job: Callable[[], Any]) -> Any:
        process = self._process or self._start()
        try:
            self._pipe.send(job)
            answered = self._pipe.poll(self._timeout_s)
            result = self._pipe.recv() if answered else Failure(f"no result after {self._timeout_s:g} s")
        except (EOFError, ConnectionError):
            process.join()
            status = process.exitcode or 0
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            result = Failure(f"its process ended: {cause}")
        if isinstance(result, Failure):  # After a device error, no later call of that process would work.
            self.kill()
        return result

    def kill(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.join()

    def _start(self) -> BaseProcess:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        with theirs:
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
        self._process = process
        return process


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            job = pipe.recv()
            try:
                result = job()
            except Exception as error:
                result = Failure.of(error)
            pipe.send(result)
