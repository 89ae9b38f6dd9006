"""The gateway's gRPC client of LlmService."""

import contextlib
import functools
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import grpc

from triptych.v1 import llm_pb2 as pb
from triptych.v1 import llm_pb2_grpc
from triptych_common.errors import RequestError, Unavailable, Unsupported
from triptych_common.rpc import channels
from triptych_common.rpc.replica import Replica, Service
from triptych_common.rpc.replicas import RETRIABLE, Replicas, Route
from triptych_common.settings import GatewaySettings
from triptych_common.telemetry.usage_log import UsageLog
from triptych_gateway.upstream import affinity
from triptych_gateway.upstream.accounts import Account, Accounts
from triptych_gateway.upstream.catalog import Info, ModelCatalog
from triptych_gateway.upstream.live.session import LiveSession

_SERVICE = Service[Info](
    pb.DESCRIPTOR.services_by_name["LlmService"].full_name,
    "The LLM service",
    llm_pb2_grpc.LlmServiceStub,
    pb.LlmServiceInfoRequest(),
)
_STATUS_TIMEOUT_S = 5.0


class LlmClient:
    """A client of all the LLM replicas, which routes each request by its model and content.

    A request goes to another replica if the first one is full, or is lost before the caller has any of the answer.
    If its last try is lost, the client writes the usage line that the replica could not.
    """

    def __init__(self, settings: GatewaySettings, usage_log: UsageLog) -> None:
        self.replicas = Replicas(settings.llm, _SERVICE, settings)
        self._catalog = ModelCatalog(self.replicas)
        self._accounts = Accounts(usage_log)

    async def close(self) -> None:
        await self._accounts.settle()
        await self.replicas.close()
        await self._accounts.settle()

    async def generate(
        self, request: pb.GenerateRequest, cleanup: contextlib.ExitStack, streamed: bool = True
    ) -> tuple[pb.Accepted, AsyncIterator[pb.GenerateResponse]]:
        """Starts a generation. Returns, once it is accepted, the Accepted event and an iterator of the rest.

        Closing `cleanup` cancels the call. Unless `streamed`, events are held back until the last has arrived, so that
        a request whose replica is lost can restart at any point.
        """

        def start(replica: Replica[Info], attempt: pb.Attempt) -> Any:
            request.attempt.CopyFrom(attempt)
            return replica.call("Generate", request)

        route = self._route(request.model, functools.partial(affinity.conversation_key, request))
        account = cleanup.enter_context(self._accounts.open("Generate", request.request_id, request.model, start))
        events = _events(route, account, cleanup, streamed)
        return (await anext(events)).accepted, events

    async def transcribe(
        self, options: pb.TranscribeOptions, data: bytes, cleanup: contextlib.ExitStack, streamed: bool = True
    ) -> tuple[pb.TranscriptStart, AsyncIterator[pb.TranscribeResponse]]:
        """Uploads a recording and starts its transcription, with the same contract as `generate`."""

        def messages() -> Iterator[pb.TranscribeRequest]:
            yield pb.TranscribeRequest(options=options)
            for offset in range(0, len(data), channels.CHUNK_BYTES):
                yield pb.TranscribeRequest(data=data[offset : offset + channels.CHUNK_BYTES])

        def start(replica: Replica[Info], attempt: pb.Attempt) -> Any:
            options.attempt.CopyFrom(attempt)
            return replica.call("Transcribe", messages())

        route = self._route(options.model, functools.partial(affinity.file_key, data), speech=True)
        account = cleanup.enter_context(self._accounts.open("Transcribe", options.request_id, options.model, start))
        events = _events(route, account, cleanup, streamed)
        return (await anext(events)).accepted, events

    def transcribe_live(
        self, options: pb.LiveOptions, cleanup: contextlib.ExitStack, hold_bytes: Callable[[int], None]
    ) -> LiveSession:
        """A live session, yet to be connected, which charges its audio to `hold_bytes`. Closing `cleanup` ends it."""

        def start(replica: Replica[Info], _: pb.Attempt) -> Any:
            return replica.call("TranscribeLive")

        request_id, model = options.transcription.request_id, options.transcription.model
        account = cleanup.enter_context(self._accounts.open("Transcribe", request_id, model, start))
        route = functools.partial(self._route, key=lambda: secrets.token_bytes(8), speech=True)  # No cache helps it.
        return cleanup.enter_context(
            contextlib.closing(LiveSession(options, route, self._accounts, account, hold_bytes))
        )

    async def check_transcribes(self, model: str) -> None:
        """Raises the error that a live session would get for want of a replica of `model`, or of any if it is empty."""
        infos = [(await self._route(model, bytes).next()).info] if model else await self.models()
        if not any(info and info.transcribes for info in infos):
            raise Unsupported(f"{'That' if model else 'The served'} model does not transcribe speech.", "model")

    async def ask(self, method: str, request: Any) -> Any:
        """Makes a unary call, CountTokens or Detokenize, on a replica of the request's model."""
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
        """The Info of each replica in use. If there is none, raises the reason."""
        await self.replicas.settled()
        refused = self._catalog.refusals()
        if not (infos := [each.info for each in self.replicas.serving() if each.info and each not in refused]):
            raise self.replicas.why_not(self.replicas.all)
        return infos

    def names_of(self, info: Info) -> list[str]:
        """Those of its served names for which a replica is used."""
        return self._catalog.names_of(info)

    async def replica_states(self) -> dict[str, Info | RequestError]:
        """Asks every replica for its Info now. Returns, by address, the Info or why the replica is not in use."""
        await self.replicas.settled()
        states = await self.replicas.ask_each(self.replicas.all, "Info", _SERVICE.info_request, _STATUS_TIMEOUT_S)
        by_address = {replica.address: state for replica, state in (states | self._catalog.refusals()).items()}
        return by_address | {name: Unavailable(why) for name, why in self.replicas.unresolved.items()}

    async def capacities(self, request: pb.CapacityRequest) -> list[pb.CapacityResponse]:
        """The Capacity replies of the model's replicas. Raises only if none of them answers."""
        await self.replicas.settled()
        replicas = self._catalog.replicas_of(request.model)
        replies = (await self.replicas.ask_each(replicas, "Capacity", request, None)).values()
        if not (answers := [reply for reply in replies if not isinstance(reply, RequestError)]):
            raise min(replies, key=lambda error: error.http_status, default=self.replicas.why_not(replicas))
        return answers

    async def metrics(self) -> dict[str, str]:
        """The Prometheus text of each LLM service and encoder that answers, by address."""
        await self.replicas.settled()
        request = pb.LlmServiceMetricsRequest()
        texts: dict[str, str] = {}
        replies = await self.replicas.ask_each(self.replicas.all, "Metrics", request, _STATUS_TIMEOUT_S)
        for replica, reply in replies.items():
            if not isinstance(reply, RequestError):
                texts |= {replica.address: reply.text, **reply.encoders}
        return texts

    def _route(self, model: str, key: Callable[[], bytes], speech: bool = False) -> Route[Info]:
        def key_with_adapter() -> bytes:
            """Each adapter has a prefix cache of its own."""
            return model.encode() + key() if self._catalog.is_added_adapter(model) else key()

        return Route(self.replicas, functools.partial(self._catalog.replicas_of, model, speech), key_with_adapter)


async def _events(
    route: Route[Info], account: Account, cleanup: contextlib.ExitStack, streamed: bool
) -> AsyncIterator[Any]:
    """Yields one `accepted` event and then one replica's answer, trying replicas along `route`.

    Once part of an answer has been yielded, a failure is raised rather than retried. A prompt's log probabilities
    are held back until the answer starts, so that a replica that is lost in a long prefill can still be replaced.
    """
    accepted = False
    answering = False
    while True:
        replica = await route.next()
        attempt = cleanup.enter_context(contextlib.ExitStack())
        attempt.enter_context(replica.busy())
        _, call, meter = account.try_on(replica)
        attempt.callback(call.cancel)
        held: list[Any] = []
        try:
            while (event := await replica.reply(call.read())) is not grpc.aio.EOF:
                meter.count(event)
                kind = event.WhichOneof("event")
                if kind == "finished":
                    for each in (*held, event):
                        yield each
                    return
                if kind == "accepted":
                    if not accepted:
                        accepted = True
                        yield event
                elif streamed and kind != "prompt_logprobs":
                    answering = True
                    while held:
                        yield held.pop(0)
                    yield event
                else:
                    held.append(event)
            raise Unavailable(f"{_SERVICE.title} ended the answer early.")
        except RequestError as error:
            meter.outcome = error.code
            if answering or not isinstance(error, RETRIABLE):
                raise
            attempt.close()
            route.failed(replica, error)
