"""gRPC channels to other services."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

CHUNK_BYTES = 1 << 20
"""Media and embeddings travel in pieces of about this size, well under gRPC's default message limit."""


def open_channel(
    address: str, name: str = "", tls: grpc.ChannelCredentials | None = None, timeout_s: float = 10.0
) -> grpc.aio.Channel:
    """A channel that reconnects quickly, and drops a peer that is silent for `timeout_s`.

    `name` is the HOST:PORT that the address was looked up by, which the peer's certificate must match.
    """
    third_ms = max(100, int(timeout_s * 1000 / 3))
    options = [
        ("grpc.default_authority", name or address),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 250),
        ("grpc.min_reconnect_backoff_ms", 3 * third_ms),  # Despite its name, the time that a connection may take.
        ("grpc.keepalive_time_ms", third_ms),
        ("grpc.keepalive_timeout_ms", 2 * third_ms),
        ("grpc.http2.ping_timeout_ms", 2 * third_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    return grpc.aio.secure_channel(address, tls, options) if tls else grpc.aio.insecure_channel(address, options)


def is_serving(address: str, timeout_s: float = 2.0) -> bool:
    """Whether a server's standard health service reports SERVING. It blocks, and uses no TLS."""
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=timeout_s)
        except grpc.RpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
