"""The sending side of a live session."""

import asyncio

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError
from triptych_gateway.upstream.live.backlog import Backlog
from triptych_gateway.upstream.live.call import LiveCall
from triptych_gateway.upstream.live.items import Items

Request = pb.TranscribeLiveRequest

_PIECE_BYTES = 64 << 10
_MAX_KEPT_BYTES = 32 << 20  # Of audio that has been sent: 11 minutes of PCM at 24 kHz.


class Outbox:
    """The client's requests, which come one at a time and are kept until a replica is done with them.

    A *question* is a request that is answered: options, a commit or a clear.
    """

    def __init__(self, options: pb.LiveOptions, items: Items, backlog: Backlog) -> None:
        self.options = options  # The last that were accepted.
        self.sent = 0  # The position in the backlog that the current call has reached.
        self.is_finishing = False
        self._items = items
        self._backlog = backlog
        self._question: tuple[Request, asyncio.Future[RequestError | None]] | None = None
        self._num_own_options = 0  # Those that the call has yet to answer, and that the client did not ask for.
        self._has_news = asyncio.Event()
        self._is_sent = asyncio.Event()

    async def flush(self) -> None:
        """Returns once a replica has taken all of the backlog."""
        self._is_sent.clear()
        self._has_news.set()
        await self._is_sent.wait()

    async def ask(self, request: Request) -> None:
        """Returns once the question is answered, or raises its refusal."""
        self._question = request, asyncio.get_running_loop().create_future()
        self._has_news.set()
        if refusal := await self._question[1]:
            raise refusal

    def finish(self) -> None:
        self.is_finishing = True
        self._has_news.set()

    def confirm(self, kind: str) -> None:
        """Takes the replica's word that a request of that kind has had its effect."""
        if kind == "options" and self._num_own_options:
            self._num_own_options -= 1
        elif self._question and self._question[0].WhichOneof("message") == kind:
            (request, answer), self._question = self._question, None
            if kind == "options":
                self.options = request.options
            answer.set_result(None)

    def refuse(self, error: RequestError) -> None:
        """Takes the replica's refusal of a request. It is raised if the request was not the client's."""
        if self._num_own_options or not self._question:
            raise error
        (_, answer), self._question = self._question, None
        answer.set_result(error)

    def trim(self) -> None:
        """Drops the audio that no other replica would need, or that is too much to keep."""
        self._backlog.drop_before(min(self.sent, max(self._items.first_needed, self.sent - _MAX_KEPT_BYTES)))

    async def feed(self, call: LiveCall) -> None:
        """Sends a call what earlier ones left undone, and then each request as it is made."""
        with call.sending():
            await self._send_again(call)
            while not self.is_finishing:
                self._has_news.clear()
                self._is_sent.set()
                if self._question:
                    await call.write(self._question[0])
                await self._has_news.wait()
                await self._send_audio(call, self.sent)
            await call.finish()

    async def _send_again(self, call: LiveCall) -> None:
        """A committed item is sent as it was cut, since another replica might find other turns."""
        self.sent = self._backlog.start
        committed, settled = self._items.committed, self._items.settled
        self._num_own_options = len(committed) + bool(committed)
        for item in committed:
            by_hand = Request(options=item.options)
            by_hand.options.ClearField("turn_detection")
            await call.write(by_hand)
            await self._send_audio(call, item.start, item.end)
            await call.write(Request(commit=pb.LiveCommit()))
        if committed:
            await call.write(Request(options=self.options))
        await self._send_audio(call, settled)

    async def _send_audio(self, call: LiveCall, start: int, end: int | None = None) -> None:
        """Without an `end`, it goes on until the backlog has no more."""
        self.sent = start
        while audio := self._backlog.read(self.sent, min(self.sent + _PIECE_BYTES, end or self._backlog.end)):
            await call.write(Request(audio=audio))
            self.sent += len(audio)
        self.trim()
