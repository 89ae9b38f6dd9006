"""Client-side discovery and load balancing: the replicas behind a list of names, and each request's route."""

import asyncio
import contextlib
import contextvars
import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, Generic

from triptych_common import network
from triptych_common.errors import MediaNotCached, ModelMismatch, QueueFull, RequestError, Unavailable
from triptych_common.rpc import security
from triptych_common.rpc.replica import Access, Info, Replica, Service
from triptych_common.rpc.trust import Delegation
from triptych_common.settings import CallerSettings, GatewaySettings

logger = logging.getLogger(__name__)

_DECLINED = (QueueFull, MediaNotCached)  # A sound replica gives these, and another may not.
RETRIABLE = (Unavailable, ModelMismatch, *_DECLINED)
"""The errors after which a request is worth trying on another replica."""

_CONNECT_WAIT_S = 1.0  # A request that finds no replica waits this long, since one may be connecting.
_MAX_LOSSES = 3  # A request that kills its replica must not go on to kill them all.
# A replica is passed over once its load reaches the lowest load times the ratio, plus the margin.
_SPILL_RATIO = 1.25
_SPILL_MARGIN = 3


class Replicas(Generic[Info]):
    """The replicas of a service: one for each address that each name resolves to.

    A background task resolves the names again at intervals, which gRPC would do only when a connection breaks. A
    replica that leaves the list is closed once its requests have ended.
    """

    def __init__(self, names: Sequence[str], service: Service[Info], settings: CallerSettings) -> None:
        self.all: list[Replica[Info]] = []  # In the order of the names.
        self.unresolved = dict.fromkeys(names, "The name has not been looked up yet.")
        self.service = service
        keys = (settings.peer_api_key or settings.trusted_peer_key or settings.api_key)[:1]
        metadata = tuple(("authorization", f"Bearer {key}") for key in keys)
        delegation = Delegation(settings) if isinstance(settings, GatewaySettings) else None
        self._access = Access(security.channel_credentials(settings), metadata, settings.peer_timeout, delegation)
        self._addresses: dict[str, list[str]] = {name: [] for name in names}
        self._retired: list[Replica[Info]] = []  # No longer listed, but still at work.
        self._changed = asyncio.Event()
        self._settled = False
        self._tracking = asyncio.create_task(self._track(settings.resolve_interval), context=contextvars.Context())

    def serving(self) -> list[Replica[Info]]:
        return [replica for replica in self.all if not replica.problem]

    async def settled(self) -> None:
        """Waits for the first health result of every replica, or the peer timeout. After that it returns at once."""
        while not self._settled:
            await self._changed.wait()

    async def until(self, condition: Callable[[], Any], timeout_s: float | None) -> None:
        """Waits until `condition` holds, checking whenever a replica changes. On a timeout it just returns."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._changed.wait()

    async def ask_each(
        self, replicas: Sequence[Replica[Info]], method: str, request: Any, timeout_s: float | None
    ) -> dict[Replica[Info], Any]:
        """Makes a unary call on each replica at once, and returns each one's reply or RequestError.

        A replica with a known problem is not called; its result is that problem.
        """

        async def ask(replica: Replica[Info]) -> Any:
            try:
                return replica.problem.anew() if replica.problem else await replica.ask(method, request, timeout_s)
            except RequestError as error:
                return error

        return dict(zip(replicas, await asyncio.gather(*map(ask, replicas)), strict=True))

    def why_not(self, replicas: Sequence[Replica[Info]]) -> RequestError:
        """The error that best explains why none of these replicas is serving."""
        problems = [replica.problem for replica in replicas if replica.problem]
        if not problems:
            cause = "".join(f" {name}: {why}" for name, why in self.unresolved.items())
            return Unavailable(f"{self.service.title} has no replica.{cause}")
        return max(problems, key=lambda each: isinstance(each, ModelMismatch)).anew()

    async def close(self) -> None:
        self._tracking.cancel()
        await asyncio.gather(self._tracking, return_exceptions=True)
        await asyncio.gather(*(replica.close() for replica in (*self.all, *self._retired)))

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _track(self, interval_s: float) -> None:
        await self._refresh()
        await self.until(lambda: all(replica.checked for replica in self.all), self._access.timeout_s)
        self._settled = True
        self._notify()
        while not all(map(network.is_numeric, self._addresses)):
            await asyncio.sleep(interval_s if self.serving() else min(interval_s, _CONNECT_WAIT_S / 2))
            await self._refresh()

    async def _refresh(self) -> None:
        """Resolves every name, connects to new addresses, and closes retired replicas that are idle."""
        await asyncio.gather(*map(self._resolve, self._addresses))
        wanted = {address: name for name, addresses in self._addresses.items() for address in addresses}
        known = {replica.address: replica for replica in self.all}
        self.all = [
            known.get(address) or Replica(address, name, self.service, self._access, self._notify)
            for address, name in wanted.items()
        ]
        self._retired += [replica for address, replica in known.items() if address not in wanted]
        self._notify()
        for replica in [each for each in self._retired if not each.load]:
            await replica.close()
            self._retired.remove(replica)

    async def _resolve(self, name: str) -> None:
        """Looks up one name. If that fails its last addresses stay, so that requests survive a DNS outage."""
        try:
            async with asyncio.timeout(self._access.timeout_s):
                found = await network.resolve(name)
        except (OSError, UnicodeError) as error:
            why = f"The name does not resolve ({getattr(error, 'strerror', None) or type(error).__name__})."
            if self.unresolved.get(name, why) != why:
                logger.warning("%s: %s", name, why)
                self.unresolved[name] = why
        else:
            self.unresolved.pop(name, None)
            self._addresses[name] = found


class Route(Generic[Info]):
    """The choice of replicas for one request and its retries, by rendezvous hashing.

    Requests with equal keys go to the same replica, from any client, unless it is much busier than another. `eligible`
    returns the replicas that could take the request, whether or not they are serving.
    """

    def __init__(
        self, replicas: Replicas[Info], eligible: Callable[[], Sequence[Replica[Info]]], key: Callable[[], bytes]
    ) -> None:
        self._replicas = replicas
        self._eligible = eligible
        self._key = key
        self._failures: dict[Replica[Info], RequestError] = {}

    async def next(self) -> Replica[Info]:
        """The next replica to try. If none is left, raises the error that the request should end with."""
        await self._replicas.settled()
        if not self._failures and not self._untried():
            await self._replicas.until(self._untried, _CONNECT_WAIT_S)
        errors = list(self._failures.values())
        if not (untried := self._untried()) or sum(not isinstance(each, _DECLINED) for each in errors) >= _MAX_LOSSES:
            full = [error for error in errors if isinstance(error, QueueFull)]
            raise (full or errors or [self._replicas.why_not(self._eligible())])[-1].anew()
        if len(untried) == 1:
            return untried[0]
        key = self._key()
        too_busy = _SPILL_RATIO * min(replica.load for replica in untried) + _SPILL_MARGIN
        return min(
            (replica for replica in untried if replica.load < too_busy),
            key=lambda replica: hashlib.sha256(key + replica.address.encode()).digest(),
        )

    def failed(self, replica: Replica[Info], error: RequestError) -> None:
        """Records a failed try, so that `next` does not return that replica again."""
        level = logging.DEBUG if isinstance(error, _DECLINED) else logging.INFO
        logger.log(level, "%s failed a request: %s", replica.address, error.message)
        self._failures[replica] = error.anew()

    def has_other_than(self, replica: Replica[Info]) -> bool:
        """Whether there is a replica to try after that one."""
        try:
            return any(each is not replica for each in self._untried())
        except RequestError:  # The model has left with its last replica.
            return False

    def is_retiring(self, replica: Replica[Info]) -> bool:
        """Whether a replica is only waiting for its open calls to end."""
        return replica.stopped or replica not in self._replicas.all

    async def until(self, condition: Callable[[], bool]) -> None:
        """Waits until `condition` holds, checking whenever a replica changes."""
        await self._replicas.until(condition, None)

    def _untried(self) -> list[Replica[Info]]:
        return [replica for replica in self._eligible() if not replica.problem and replica not in self._failures]
