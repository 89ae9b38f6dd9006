"""The calling side of LlmService."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import grpc

from triptych.v1 import llm_pb2 as pb
from triptych.v1 import llm_pb2_grpc
from triptych_common.errors import RequestError, Unavailable
from triptych_common.rpc import channels
from triptych_common.rpc.replica import Replica, Service
from triptych_common.rpc.replicas import RETRIABLE, Replicas, Route
from triptych_common.settings import GatewaySettings
from triptych_gateway.upstream import affinity
from triptych_gateway.upstream.catalog import Catalog, Info

_SERVICE = Service[Info](
    pb.DESCRIPTOR.services_by_name["LlmService"].full_name,
    "The LLM service",
    llm_pb2_grpc.LlmServiceStub,
    pb.LlmServiceInfoRequest(),
)
_STATUS_TIMEOUT_S = 5.0


class LlmClient:
    """A request that a replica refuses as full, or loses before the client has any of its answer, goes to another."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.replicas = Replicas(settings.llm, _SERVICE, settings)
        self._catalog = Catalog(self.replicas)

    async def close(self) -> None:
        await self.replicas.close()

    async def generate(
        self, request: pb.GenerateRequest, cleanup: contextlib.ExitStack, streamed: bool = True
    ) -> tuple[pb.Accepted, AsyncIterator[pb.GenerateResponse]]:
        """Returns once the request is accepted. Closing `cleanup` cancels the call.

        Unless `streamed`, the events come only when all are there, so that a lost answer can start again at any point.
        """
        route = self._route(request.model, functools.partial(affinity.conversation_key, request))
        events = _events(route, lambda replica: replica.call("Generate", request), cleanup, streamed)
        return (await anext(events)).accepted, events

    async def transcribe(
        self, options: pb.TranscribeOptions, data: bytes, cleanup: contextlib.ExitStack, streamed: bool = True
    ) -> tuple[pb.TranscriptStart, AsyncIterator[pb.TranscribeResponse]]:
        def messages() -> Iterator[pb.TranscribeRequest]:
            yield pb.TranscribeRequest(options=options)
            for start in range(0, len(data), channels.CHUNK_BYTES):
                yield pb.TranscribeRequest(data=data[start : start + channels.CHUNK_BYTES])

        route = self._route(options.model, functools.partial(affinity.file_key, data), speech=True)
        events = _events(route, lambda replica: replica.call("Transcribe", messages()), cleanup, streamed)
        return (await anext(events)).accepted, events

    async def ask(self, method: str, request: Any) -> Any:
        """For a call with one reply."""
        if isinstance(request, pb.CountTokensRequest):
            route = self._route(request.request.model, functools.partial(affinity.conversation_key, request.request))
        else:
            route = self._route(request.model, bytes)
        while True:
            replica = await route.next()
            try:
                with replica.busy():
                    return await replica.ask(method, request)
            except RETRIABLE as error:
                route.failed(replica, error)

    async def models(self) -> list[Info]:
        """Of each replica in use."""
        await self.replicas.settled()
        refused = self._catalog.refusals()
        if not (infos := [each.info for each in self.replicas.serving() if each.info and each not in refused]):
            raise self.replicas.why_not(self.replicas.all)
        return infos

    async def survey(self) -> dict[str, Info | RequestError]:
        """By address, each replica's state at this moment, or why it is not in use."""
        await self.replicas.settled()
        states = await self.replicas.ask_each(self.replicas.all, "Info", _SERVICE.info_request, _STATUS_TIMEOUT_S)
        by_address = {replica.address: state for replica, state in (states | self._catalog.refusals()).items()}
        return by_address | {name: Unavailable(why) for name, why in self.replicas.unresolved.items()}

    async def capacities(self, request: pb.CapacityRequest) -> list[pb.CapacityResponse]:
        """Of the model's replicas that answer."""
        await self.replicas.settled()
        replicas = self._catalog.replicas_of(request.model)
        replies = (await self.replicas.ask_each(replicas, "Capacity", request, None)).values()
        if not (answers := [reply for reply in replies if not isinstance(reply, RequestError)]):
            raise min(replies, key=lambda error: error.http_status, default=self.replicas.why_not(replicas))
        return answers

    async def metrics(self) -> dict[str, str]:
        """By address, of the LLM services and encoders that answer."""
        await self.replicas.settled()
        request, texts = pb.LlmServiceMetricsRequest(), dict[str, str]()
        replies = await self.replicas.ask_each(self.replicas.all, "Metrics", request, _STATUS_TIMEOUT_S)
        for replica, reply in replies.items():
            if not isinstance(reply, RequestError):
                texts |= {replica.address: reply.text, **reply.encoders}
        return texts

    def _route(self, model: str, key: Callable[[], bytes], speech: bool = False) -> Route[Info]:
        return Route(self.replicas, functools.partial(self._catalog.replicas_of, model, speech), key)


async def _events(
    route: Route[Info], start: Callable[[Replica[Info]], Any], cleanup: contextlib.ExitStack, streamed: bool
) -> AsyncIterator[Any]:
    """One `accepted`, then the rest of one replica's answer."""
    accepted = answering = False
    while True:
        replica, attempt, held = await route.next(), cleanup.enter_context(contextlib.ExitStack()), list[Any]()
        attempt.enter_context(replica.busy())
        attempt.callback((call := start(replica)).cancel)
        try:
            while (event := await replica.reply(call.read())) is not grpc.aio.EOF:
                kind = event.WhichOneof("event")
                if kind == "finished":
                    for each in (*held, event):
                        yield each
                    return
                if kind == "accepted":
                    if not accepted:
                        accepted = True
                        yield event
                elif streamed:
                    answering = True
                    yield event
                else:
                    held.append(event)
            raise Unavailable(f"{_SERVICE.title} ended the answer early.")
        except RETRIABLE as error:
            if answering:
                raise
            attempt.close()
            route.failed(replica, error)
