"""Who writes a request's usage line: its replica if it can, and otherwise the gateway."""

import asyncio
import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import grpc

from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import RequestError
from triptych_common.rpc.replica import Replica
from triptych_common.rpc.tenants import current_caller
from triptych_common.telemetry.usage import Attempt, Usage, UsageRecord
from triptych_common.telemetry.usage_log import UsageLog
from triptych_gateway.upstream.catalog import Info, adapter_of
from triptych_gateway.upstream.meter import Meter

StartCall = Callable[[Replica[Info], pb.Attempt], Any]
"""Starts a request's call on a replica, and returns gRPC's call object."""

_ERROR_DETAILS_KEY = "grpc-status-details-bin"
_SETTLE_S = 1.0


@dataclass
class Handover:
    """Whether a REST request has called a replica. From then on, its Account sees to its usage line."""

    happened: bool = False
    user: str = ""  # For the line, whoever writes it. It is known once the body has been parsed.


_handover: contextvars.ContextVar[Handover] = contextvars.ContextVar("handover")


@contextlib.contextmanager
def watching_handover() -> Iterator[Handover]:
    """Gives the Handover of the calls made within the block, by this task or by those that it starts."""
    handover = Handover()
    token = _handover.set(handover)
    try:
        yield handover
    finally:
        _handover.reset(token)


def note_user(user: str) -> None:
    """Names the end user of the request whose handover is being watched."""
    _handover.get(Handover()).user = user


def new_attempt(method: str, request_id: str, number: int = 1) -> Attempt:
    """One with a new id, for the tenant and the end user of the current request."""
    user = _handover.get(Handover()).user
    return Attempt(method, request_id, number=number, tenant=current_caller.get().tenant, user=user)


class Try(NamedTuple):
    """A request's call to one replica."""

    replica: Replica[Info]
    call: Any
    meter: Meter


class Account:
    """The tries of one Generate or Transcribe request, which share an id. Only the last is billed."""

    def __init__(self, method: str, request_id: str, model: str, start: StartCall) -> None:
        self.last_try: Try | None = None
        self._model = model
        self._attempt = new_attempt(method, request_id, number=0)
        self._start = start

    def try_on(self, replica: Replica[Info]) -> Try:
        """Starts the next try. The caller gives the call's events to the meter."""
        self._attempt = dataclasses.replace(self._attempt, number=self._attempt.number + 1)
        call = self._start(replica, pb.Attempt(id=self._attempt.usage_id, number=self._attempt.number))
        self.last_try = Try(replica, call, self._meter(replica.info))
        if handover := _handover.get(None):
            handover.happened = True
        return self.last_try

    def _meter(self, info: Info | None) -> Meter:
        """One that names the model and the adapter as the replica's own line would."""
        if not info:
            return Meter(self._attempt, "")
        adapter = adapter_of(info, self._model)
        name = adapter.name if adapter and not adapter.replaces_base else info.served_names[0]
        return Meter(self._attempt, name, adapter=name if adapter else "")


class Accounts:
    """Opens each request's Account, and writes its usage line if the replica of its last try cannot have."""

    def __init__(self, usage_log: UsageLog) -> None:
        self._usage_log = usage_log
        self._closing: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def open(self, method: str, request_id: str, model: str, start: StartCall) -> Iterator[Account]:
        """Raises Unavailable if the log is full. Every call must have ended, or been cancelled, by the block's end."""
        self._usage_log.check_room()
        account = Account(method, request_id, model, start)
        try:
            yield account
        finally:
            if (last := account.last_try) and not last.meter.is_finished:
                self.close(last)

    def close(self, last: Try) -> None:
        """Writes the line of a try whose call has ended early, unless its replica does."""
        task = asyncio.create_task(self._close(last.meter.record(), last.replica, last.call))
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    def void(self, superseded: Try) -> None:
        """For a try whose audio is billed under another id. A line with no tokens takes the place of its replica's."""
        self._usage_log.write(dataclasses.replace(superseded.meter.record(), usage=Usage()))

    async def settle(self) -> None:
        """Waits a moment for the accounts that are closing. Those that wait for a replica end with its channel."""
        if self._closing:
            await asyncio.wait(self._closing, timeout=_SETTLE_S)

    async def _close(self, record: UsageRecord, replica: Replica[Info], call: Any) -> None:
        """In doubt it writes the line, since a second one with the same id is not billed again."""
        if call.cancelled():
            del call  # It holds the request's media, and a frozen replica takes seconds to find.
            is_logged = await _lives(replica)
        else:
            is_logged = await _was_ended_by_its_handler(call)
        if not is_logged:
            self._usage_log.write(record)


async def _lives(replica: Replica[Info]) -> bool:
    """Whether the replica is there to see that a call was cancelled. One that drains is, but takes no more calls."""
    if replica.problem:
        return replica.stopped
    try:
        await replica.ask("Info", pb.LlmServiceInfoRequest())
    except RequestError:
        return False
    return True


async def _was_ended_by_its_handler(call: Any) -> bool:
    """False for a call that the connection ended, or that was turned away for its key before any handler ran."""
    code = await call.code()
    has_details = any(key == _ERROR_DETAILS_KEY for key, _ in await call.trailing_metadata())
    return code == grpc.StatusCode.OK or (has_details and code != grpc.StatusCode.UNAUTHENTICATED)
