"""Sends a batch's lines, and decides which replies are results.

A result is final, since no later run sends its line again. So only a reply that is about the line itself becomes one.
Trouble with the server is waited out, or stops the run.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from time import monotonic

from triptych_cli.batch import payloads
from triptych_cli.batch.client import Client, Reply, Upload
from triptych_cli.batch.input_file import Fault, InputFile, Line
from triptych_cli.batch.output_file import Result, result_of
from triptych_cli.batch.progress import Progress
from triptych_cli.batch.settings import BatchSettings
from triptych_cli.batch.window import Window
from triptych_common.errors import InvalidRequest, MediaNotCached, StartupError

_UPLOADS = 4  # The bodies in memory at once.
_FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF_S = 8.0
_TRIES_OF_A_500 = 3
_TRIES_ALONE = 8  # Of a line that fails while the server seems well.


class Sender:
    """One run's requests. `record` takes each result, and `served` has the models that the server had at the start."""

    def __init__(
        self,
        settings: BatchSettings,
        client: Client,
        source: InputFile,
        served: Collection[str],
        concurrency: int,
        record: Callable[[Result], None],
        progress: Progress,
    ) -> None:
        self._settings = settings
        self._client = client
        self._source = source
        self._served = served
        self._concurrency = concurrency
        self._record = record
        self._progress = progress
        self._window = Window(concurrency)
        self._uploads = asyncio.Semaphore(_UPLOADS)
        self._down_since: float | None = None  # The time of the first failure since the last answer.
        self._unheard: dict[int, asyncio.Event] = {}  # By number, the lines in hand that the server may not have read.

    async def send(self, lines: Sequence[Line]) -> None:
        """Raises StartupError if the run cannot go on, once the requests in flight have ended."""
        queue = iter(lines)
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(self._concurrency, len(lines))):
                    workers.create_task(self._work(queue))
        except* StartupError as failures:
            raise failures.exceptions[0] from None

    async def _work(self, queue: Iterator[Line]) -> None:
        try:
            for line in queue:
                self._unheard[line.number] = asyncio.Event()
                await self._settle(line)
                self._note_heard(line)
        except StartupError:
            await self._window.close()
            raise

    async def _settle(self, line: Line) -> None:
        """Tries a line until it has a result, or until it is plain that only this line gets no answer."""
        backoff_s = _FIRST_BACKOFF_S
        num_500s = 0
        tries_alone = 0
        while True:
            try:
                reply = await self._post(line)
            except InvalidRequest as error:
                self._record(result_of(line, None, Fault(error.code, error.message)))
                return
            if reply.status == 401 or (reply.status == 403 and reply.body is None):
                raise self._settings.key_refusal(reply.cause)
            if _error_code(reply) == MediaNotCached.code and line.number in self._unheard:
                await self._follow_earlier_lines(line)
                continue
            num_500s += reply.status == 500
            if self._is_about_the_line(reply, line) or num_500s == _TRIES_OF_A_500:
                self._answered(line, reply)
                return
            wait_s = reply.retry_after_s or backoff_s
            self._hold_back(line, reply, wait_s)
            tries_alone += await self._fails_alone(reply)
            if tries_alone == _TRIES_ALONE:
                self._progress.skip(line.number, reply.cause)
                return
            await asyncio.sleep(wait_s)
            backoff_s = min(2 * backoff_s, _LONGEST_BACKOFF_S)

    async def _follow_earlier_lines(self, line: Line) -> None:
        """Waits until the server has read them. A small line may have overtaken the one that sends its uuid's media."""
        self._note_heard(line)
        for heard in [event for number, event in self._unheard.items() if number < line.number]:
            await heard.wait()

    def _note_heard(self, line: Line) -> None:
        if heard := self._unheard.pop(line.number, None):
            heard.set()

    async def _post(self, line: Line) -> Reply:
        """One try. The body is read only when it can be sent at once."""
        with contextlib.ExitStack() as turn:
            await self._uploads.acquire()
            turn.callback(self._uploads.release)
            async with self._window.place():
                return await self._client.post(*await self._upload(line, on_sent=turn.close))

    async def _upload(self, line: Line, on_sent: Callable[[], None]) -> tuple[str, Upload]:
        route, body = self._source.request(line)
        return route, Upload(*await payloads.encode(route, body), on_sent)

    def _is_about_the_line(self, reply: Reply, line: Line) -> bool:
        if reply.status == 404:  # For a model that was there, it comes from a proxy or from another server on the port.
            return bool(line.model) and line.model not in self._served
        return not reply.problem or (400 <= reply.status < 500 and reply.status not in (407, 408, 429))

    def _answered(self, line: Line, reply: Reply) -> None:
        response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
        self._record(result_of(line, response, Fault(_error_code(reply), reply.problem) if reply.problem else None))
        self._down_since = None
        self._progress.trouble = ""
        self._window.widen()

    async def _fails_alone(self, reply: Reply) -> bool:
        """Whether the server seems well, as when a proxy gives up on one slow request."""
        return reply.status not in (404, 429, 503) and not (await self._client.get("/v1/models")).problem

    def _hold_back(self, line: Line, reply: Reply, wait_s: float) -> None:
        """Slows the whole run as a failure asks, and stops it if the server has been down for too long."""
        self._progress.trouble = reply.cause
        if reply.status == 429 or reply.retry_after_s:
            self._window.pause(wait_s)
        if reply.status == 429:
            self._window.narrow(wait_s)
            self._down_since = None
        elif self._down_since is None:
            self._down_since = monotonic()
        elif monotonic() - self._down_since > self._settings.max_downtime:
            raise StartupError(
                f"{self._settings.url} has answered nothing for {self._settings.max_downtime:g} s (--max-downtime). "
                f"Line {line.number}: {reply.cause}"
            )


def _error_code(reply: Reply) -> str:
    match reply.body:
        case {"error": {"code": str(code)}}:
            return code
    return f"http_{reply.status}"
