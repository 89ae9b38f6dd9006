"""The client side of one replica of a service: its channel, its calls, and a watch on its health."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from triptych_common.errors import InvalidApiKey, RequestError, Unavailable
from triptych_common.rpc import channels, status, trust
from triptych_common.telemetry.tracing import onward_metadata

logger = logging.getLogger(__name__)

Info = TypeVar("Info")
Result = TypeVar("Result")

_State = health_pb2.HealthCheckResponse
_RETRY_S = 0.15


@dataclass(frozen=True)
class Service(Generic[Info]):
    """A description of a gRPC service: what a client needs to call and check any of its replicas."""

    name: str  # As in the proto.
    title: str  # For messages, like "The encoder service".
    stub: Callable[[grpc.aio.Channel], Any]
    info_request: Any
    check: Callable[[Info], None] = lambda _: None  # Raises a RequestError for a replica that must not be used.


@dataclass(frozen=True)
class Access:
    """The credentials, metadata and timeout with which a client calls its replicas."""

    credentials: grpc.ChannelCredentials | None
    metadata: tuple[tuple[str, str], ...]
    timeout_s: float
    delegation: trust.Delegation | None = None  # If the calls are on behalf of tenants.


class Replica(Generic[Info]):
    """A connection to one server, whose health a background task watches until `close`.

    The replica is serving while `problem` is None. `info` is its Info reply from when it last connected. `on_change` is
    called after each health result.
    """

    def __init__(
        self, address: str, name: str, service: Service[Info], access: Access, on_change: Callable[[], None]
    ) -> None:
        self.address = address
        self.load = 0  # Requests in flight from this client.
        self.info: Info | None = None
        self.problem: RequestError | None = Unavailable(f"{service.title} has not answered yet.")
        self.checked = False  # Whether the first health result has come.
        self.stopped = False  # Whether it announced a shutdown, as opposed to crashing.
        self._service = service
        self._access = access
        self._on_change = on_change
        self._channel = channels.open_channel(address, name, access.credentials, access.timeout_s)
        self._stub = service.stub(self._channel)
        self._health = health_pb2_grpc.HealthStub(self._channel)
        self._calls: weakref.WeakSet[Any] = weakref.WeakSet()
        self._watch_call: Any = None
        self._logged = ""  # The last problem that was logged.
        self._trusts_us: bool | None = None  # As of `info`.
        self._lost = False  # Whether a failed call has already reported why the current watch ends.
        self._watching = asyncio.create_task(self._watch())

    def call(self, method: str, *request: Any, timeout_s: float | None = None, trace: Any = None) -> Any:
        """Starts a call with the API key, the tenant and the trace context, and returns gRPC's call object.

        `trace` replaces the current task's trace context with metadata from `onward_metadata`.
        """
        metadata = (*self._access.metadata, *(onward_metadata() if trace is None else trace))
        if delegation := self._access.delegation:
            metadata += delegation.metadata(bool(self._trusts_us))
        call = getattr(self._stub, method)(*request, metadata=metadata, timeout=timeout_s)
        self._calls.add(call)
        return call

    async def reply(self, pending: Awaitable[Result]) -> Result:
        """Awaits a call, or a read or write of one, and turns any failure into a RequestError."""
        try:
            return await pending
        except grpc.aio.AioRpcError as failure:
            _honour_cancellation()
            error = status.received_error(failure, self._service.title)
            if isinstance(error, InvalidApiKey):  # Not the fault of the request's own key.
                flags = "--trusted-peer-key or --peer-api-key"
                error = Unavailable(f"{self._service.title} refuses its caller's key ({flags}).")
            if failure.code() == grpc.StatusCode.UNAVAILABLE and not failure.trailing_metadata():
                self._report(error, failure.details() or "")
                self._lost = True
                self._watch_call.cancel()  # The next watch tells whether it is really gone.
            raise error from None
        except asyncio.CancelledError:
            _honour_cancellation()
            raise Unavailable(f"{self._service.title} is no longer connected.") from None  # Only the call ended.

    async def ask(self, method: str, request: Any, timeout_s: float | None = None) -> Any:
        """Makes a unary call, and returns its reply."""
        return await self.reply(self.call(method, request, timeout_s=timeout_s))

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Counts one request in `load` for the length of the block."""
        self.load += 1
        try:
            yield
        finally:
            self.load -= 1

    async def close(self) -> None:
        """Stops the watch and closes the channel. Calls that are still open fail as Unavailable."""
        self._watching.cancel()
        await asyncio.gather(self._watching, return_exceptions=True)
        self.problem = Unavailable(f"{self._service.title} is no longer connected.")
        for call in list(self._calls):
            call.cancel()
        await self._channel.close(None)

    async def _watch(self) -> None:
        """Keeps a health Watch call open. That also keeps the channel's pings going, which detect a frozen server."""
        while True:
            self._watch_call = self._health.Watch(health_pb2.HealthCheckRequest(service=self._service.name))
            self._lost = False
            try:
                await self._follow()
            except RequestError as error:
                if not self._lost:
                    self._report(error)
            finally:
                self._watch_call.cancel()
            await asyncio.sleep(_RETRY_S)

    async def _follow(self) -> None:
        """Reads one Watch call, fetching and checking Info on each SERVING. It always ends by raising."""
        title = self._service.title
        while (state := await self.reply(self._watch_call.read())) is not grpc.aio.EOF:
            if state.status == _State.SERVICE_UNKNOWN:
                raise Unavailable(f"{title}'s address belongs to another kind of server.")
            if state.status != _State.SERVING:
                break
            call = self.call("Info", self._service.info_request, timeout_s=self._access.timeout_s)
            info = await self.reply(call)
            trusts_us = trust.says_trusted(await call.trailing_metadata())
            self.info = info
            self.stopped = False
            try:
                self._note_trust(trusts_us)
                self._service.check(info)
            except RequestError as error:
                self._report(error)
            else:
                self._report(None)
        self.stopped = True
        raise Unavailable(f"{title} is shutting down.")

    def _note_trust(self, trusts_us: bool) -> None:
        """Raises a RequestError if the replica cannot be used without the trust that it withholds."""
        is_news = trusts_us != self._trusts_us
        self._trusts_us = trusts_us
        if self._access.delegation and not trusts_us:
            warning = self._access.delegation.without_trust(self._service.title)
            if warning and is_news:
                logger.warning("%s: %s", self.address, warning)

    def _report(self, problem: RequestError | None, cause: str = "") -> None:
        """Records a health result, logs it if it is a change and unexpected, and calls `on_change`."""
        self.problem = problem.anew() if problem else None
        self.checked = True
        message = problem.message if problem else ""
        expected = self.stopped or (self.info is None and "Connection refused" in cause)  # It may still be loading.
        if message != self._logged and not expected:
            self._logged = message
            level = logging.WARNING if problem else logging.INFO
            line = f"{message or self._service.title + ' serves.'} {cause}".strip()
            logger.log(level, "%s: %s", self.address, line)
        self._on_change()


def _honour_cancellation() -> None:
    """Raises CancelledError if the current task is being cancelled.

    gRPC raises CancelledError for a cancelled call too, and can swallow a task's own, so the exception alone does not
    tell the two apart.
    """
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
