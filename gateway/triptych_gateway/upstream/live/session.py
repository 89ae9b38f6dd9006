"""A live session: TranscribeLive, as one call that goes on when its replica does not."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError, Unavailable
from triptych_common.rpc.replicas import RETRIABLE, Route
from triptych_gateway.upstream.accounts import Account, Accounts
from triptych_gateway.upstream.catalog import Info
from triptych_gateway.upstream.live.backlog import Backlog
from triptych_gateway.upstream.live.call import LiveCall, error_of
from triptych_gateway.upstream.live.items import Item, Items
from triptych_gateway.upstream.live.outbox import Outbox, Request

Response = pb.TranscribeLiveResponse
Notify = Callable[[Response], Awaitable[None]]


class LiveSession:
    """One model's transcription of one stream of audio, in one format.

    After `connect`, one task awaits `run`, and another makes the requests, one at a time. If the replica is lost, full
    or stopping, another is sent what it left undone. An item of which the client has had text fails instead.
    """

    def __init__(
        self,
        options: pb.LiveOptions,
        route: Callable[[str], Route[Info]],
        accounts: Accounts,
        account: Account,
        hold_bytes: Callable[[int], None],
    ) -> None:
        self.model = options.transcription.model  # If it is empty, the first replica names it.
        self._new_route = route
        self._route = route(self.model)
        self._accounts = accounts
        self._account = account
        self._items = Items(options)
        self._backlog = Backlog(hold_bytes)
        self._outbox = Outbox(options, self._items, self._backlog)
        self._call: LiveCall  # From `connect` on.
        self._leaving = contextlib.ExitStack()  # Closing it ends the call.

    @property
    def has_audio(self) -> bool:
        """Whether any was ever appended."""
        return self._backlog.end > 0

    @property
    def is_in_turn(self) -> bool:
        return self._items.uncommitted is not None

    @property
    def owes_transcript(self) -> bool:
        return bool(self._items.committed)

    async def connect(self) -> None:
        """Starts a call on the next replica that accepts the options. Raises if they are wrong, or none is left."""
        options = self._outbox.options
        while True:
            replica = await self._route.next()
            self._leaving.close()
            call = self._call = LiveCall(self._account.try_on(replica), self._leaving)
            try:
                with call.sending():
                    await call.write(Request(options=options))
                if not (response := await call.read()):
                    raise _ended_early()
            except RETRIABLE as error:
                call.meter.outcome = error.code
                self._route.failed(replica, error)
            else:
                call.meter.is_finished = True  # From here on it is items that have lines.
                self.model = options.transcription.model = self.model or response.accepted.model
                return

    def append(self, audio: bytes) -> None:
        """Raises QueueFull if the gateway cannot hold it. Await `flush` next."""
        self._backlog.append(audio)

    async def flush(self) -> None:
        """Waits while the replica is behind."""
        await self._outbox.flush()

    async def configure(self, options: pb.LiveOptions) -> None:
        """Sets the options of the items that have not begun. Raises if the replica refuses them."""
        options.transcription.model = self.model
        await self._outbox.ask(Request(options=options))

    async def commit(self) -> None:
        await self._outbox.ask(Request(commit=pb.LiveCommit()))

    async def clear(self) -> None:
        await self._outbox.ask(Request(clear=pb.LiveClear()))

    def finish(self) -> None:
        """Commits what is left. `run` returns once that is answered."""
        self._outbox.finish()

    async def run(self, notify: Notify) -> None:
        """Passes on the items' events, with the session's numbers and times.

        If the session cannot go on, its items fail, and then the reason is raised.
        """
        try:
            while error := await self._follow(notify):
                await self._move(error, notify)
        except RequestError as error:
            for item in list(self._items.unfinished):
                await self._fail(item, error, notify)
            raise

    def close(self) -> None:
        """Ends the call, and sees that each unfinished item gets its usage line."""
        self._leaving.close()
        for item in self._items.unfinished:
            self._accounts.close(item.last_try)

    async def _follow(self, notify: Notify) -> RequestError | None:
        """Uses one call to its end. Returns why another is needed, if one is."""
        helpers = [asyncio.create_task(self._outbox.feed(self._call)), asyncio.create_task(self._leave_in_time())]
        try:
            while response := await self._call.read():
                if passed_on := self._take(response):
                    await notify(passed_on)
                self._outbox.trim()
                if self._should_leave():
                    self._leaving.close()
            return None if self._outbox.is_finishing and not self._items.unfinished else _ended_early()
        except RETRIABLE as error:
            return error
        finally:
            self._leaving.close()
            for task in helpers:
                task.cancel()

    def _take(self, response: Response) -> Response | None:
        """Takes note of an event. Returns it, in the session's terms, if it is about an item and news to the client."""
        match response.WhichOneof("event"):
            case "started":
                return self._take_start(response)
            case "failed" if isinstance(error_of(response.failed), RETRIABLE) and self._can_move_unnoticed():
                raise error_of(response.failed)
            case "committed" | "partial" | "completed" | "failed":
                return self._take_item_event(self._items.find(response.item), response)
            case "progress" if response.progress.settled_bytes:
                self._items.note(response.progress)
                self._route = self._new_route(self.model)  # A replica that failed earlier may be back by the next move.
            case "accepted":
                self._outbox.confirm("options")
            case "refused":
                self._outbox.refuse(error_of(response.refused))
            case "cleared":
                self._items.unfinished = self._items.committed
                self._items.settle(self._backlog.end)
                self._outbox.confirm("clear")
        return None

    def _take_start(self, response: Response) -> Response | None:
        this_try = self._call.try_of_item(response.started.usage_id, self._outbox.options.transcription.user)
        if item := self._items.restart(response):
            self._accounts.void(item.last_try)
            item.last_try = this_try
            return None
        item = self._items.add(response, self._outbox.options, this_try)
        response.item, response.started.start_s = item.number, self._items.seconds(item.start)
        return response

    def _take_item_event(self, item: Item, response: Response) -> Response | None:
        response.item = item.number
        meter = item.last_try.meter
        match response.WhichOneof("event"):
            case "committed":
                is_news = item.end is None
                end = item.end or self._items.commit(item, response.committed.end_s)
                meter.count_input(response.committed.usage, self._items.seconds(end - item.start))
                if not is_news:
                    return None
                if not response.committed.detected:
                    self._outbox.confirm("commit")
                response.committed.end_s = self._items.seconds(end)
            case "partial":
                item.has_text |= bool(response.partial.text)
                end = item.end or self._outbox.sent
                meter.count_input(response.partial.usage, self._items.seconds(end - item.start))
                meter.count(response)
            case _:
                self._items.unfinished.remove(item)
        return response

    def _can_retry(self, item: Item) -> bool:
        return not item.has_text and item.start >= self._backlog.start

    def _can_move_unnoticed(self) -> bool:
        return all(map(self._can_retry, self._items.unfinished)) and self._route.has_other_than(self._call.replica)

    def _should_leave(self) -> bool:
        """Whether the replica waits for its calls to end, and this one can without harm."""
        is_retiring = self._route.is_retiring(self._call.replica)
        return is_retiring and (not self._items.unfinished or self._can_move_unnoticed())

    async def _leave_in_time(self) -> None:
        """For a session that has no events when its replica starts to stop."""
        await self._route.until(self._should_leave)
        self._leaving.close()

    async def _move(self, error: RequestError, notify: Notify) -> None:
        """Starts the call that takes over. The audio of a turn that fails before its end is heard as a new item."""
        for item in self._items.unfinished:
            item.last_try.meter.outcome = error.code
        if self._items.settled < self._backlog.start:
            raise error
        if not self._route.is_retiring(self._call.replica):
            self._route.failed(self._call.replica, error)
        await self.connect()
        for item in [each for each in self._items.unfinished if not self._can_retry(each)]:
            await self._fail(item, error, notify, is_heard_again=item.end is None)
        self._items.begin_call()

    async def _fail(self, item: Item, error: RequestError, notify: Notify, is_heard_again: bool = False) -> None:
        self._items.unfinished.remove(item)
        item.last_try.meter.outcome = error.code
        (self._accounts.void if is_heard_again else self._accounts.close)(item.last_try)
        await notify(Response(item=item.number, failed=pb.LiveError(code=error.code, message=error.message)))


def _ended_early() -> Unavailable:
    return Unavailable("The LLM service ended the session early.")
