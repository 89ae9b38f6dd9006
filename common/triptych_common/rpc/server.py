"""A gRPC server with health checks, reflection, API keys and TLS, which drains before it stops."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from triptych_common.errors import RequestError, StartupError
from triptych_common.network import host_port
from triptych_common.rpc import security, status
from triptych_common.rpc.tenants import current_caller
from triptych_common.rpc.trust import Gate
from triptych_common.settings import ModelSettings

_State = health_pb2.HealthCheckResponse
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or a second server would silently share a taken port.
    ("grpc.http2.min_ping_interval_without_data_ms", 100),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 60_000),  # Frees what a vanished caller holds.
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class _Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """The standard health service, with a Watch that ends when the server starts to stop.

    grpc_health's own Watch never ends, so each watcher would hold up a drain until its deadline.
    """

    def __init__(self, service_name: str, stopping: asyncio.Event) -> None:
        self._stopping = stopping
        self._names = ("", service_name)

    async def Check(self, request: Any, context: status.Context) -> Any:
        if request.service not in self._names:
            await context.abort(grpc.StatusCode.NOT_FOUND)
        return self._state(request.service)

    async def Watch(self, request: Any, context: status.Context) -> AsyncIterator[Any]:
        if not self._stopping.is_set():
            yield self._state(request.service)
            await self._stopping.wait()
        yield self._state(request.service)

    def _state(self, name: str) -> Any:
        known = _State.NOT_SERVING if self._stopping.is_set() else _State.SERVING
        return _State(status=known if name in self._names else _State.SERVICE_UNKNOWN)


class _KeyGuard(grpc.aio.ServerInterceptor):
    """An interceptor that checks the API key before a call's message is parsed, and sets `current_caller`.

    Health and reflection need no key, like the gateway's /health and /docs.
    """

    def __init__(self, service_name: str, gate: Gate) -> None:
        self._prefix = f"/{service_name}/"
        self._gate = gate

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        try:
            if details.method.startswith(self._prefix):
                current_caller.set(self._gate.caller(dict(details.invocation_metadata or ())))
        except RequestError as error:
            return _refusing(error)
        return await continuation(details)


def _refusing(error: RequestError) -> Any:
    """A handler, for a call of any kind, that fails with `error`."""

    async def refuse(messages: Any, context: Any) -> None:
        async with status.reporting_errors(context):
            raise error

    return grpc.stream_stream_rpc_method_handler(refuse)


class Server:
    """The gRPC server of one service. Make it before loading the model, to find a bad certificate or key file early."""

    def __init__(self, settings: ModelSettings, port: int, service_name: str) -> None:
        self.stopping = asyncio.Event()  # A call that would not end by itself must end when this is set.
        self._settings = settings
        self._port = port
        self._name = service_name
        self._credentials = security.server_credentials(settings)
        self._gate = Gate(settings)

    @contextlib.asynccontextmanager
    async def listening(
        self, register: Callable[[Any, Any], None], servicer: object, max_message_bytes: int = 4 << 20
    ) -> AsyncIterator[int]:
        """Serves `servicer` for the length of the block, and yields the bound port.

        `register` is the generated add_*Servicer_to_server function. Leaving the block reports NOT_SERVING, and gives
        open calls --drain-timeout to end.
        """
        settings = self._settings
        checker = _Health(self._name, self.stopping)
        server = grpc.aio.server(
            interceptors=[_KeyGuard(self._name, self._gate)],
            options=[*_OPTIONS, ("grpc.max_receive_message_length", max_message_bytes)],
        )
        register(servicer, server)
        reflection.enable_server_reflection([self._name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._gate.keys.following_file())
            if settings.health_port:
                for_probes = grpc.aio.server(options=_OPTIONS)
                await self._start(for_probes, checker, settings.health_port, "--health-port", None)
                stack.push_async_callback(for_probes.stop, None)
            bound = await self._start(server, checker, self._port, "--port", self._credentials)
            stack.push_async_callback(server.stop, settings.drain_timeout)
            stack.callback(self.stopping.set)
            yield bound

    async def _start(
        self, server: grpc.aio.Server, checker: _Health, port: int, flag: str, tls: grpc.ServerCredentials | None
    ) -> int:
        health_pb2_grpc.add_HealthServicer_to_server(checker, server)
        address = host_port(self._settings.host, port)
        try:
            bound = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
        except RuntimeError:
            raise StartupError(f"cannot listen on {address}; choose another {flag}") from None
        await server.start()
        return bound
