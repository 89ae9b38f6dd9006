"""A container's health check, and the idle encoder that is there to pass it."""

import asyncio
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from support.processes import TRIPTYCH, free_ports, run, started, wait_for
from support.rest import running_gateway
from triptych.v1.encoder_pb2_grpc import EncoderServiceStub
from triptych_cli import probe
from triptych_common.models.families import media_processor
from triptych_common.models.hub import open_checkpoint
from triptych_common.rpc.channels import is_serving
from triptych_common.settings import EncoderSettings, LlmSettings
from triptych_encoder import idle
from triptych_llm.encoder.client import EncoderClient


@pytest.mark.parametrize("state", ["SERVING", "NOT_SERVING", "UNKNOWN", None])
def test_it_agrees_with_grpcs_own_client(state):
    """None is a server with no health service."""
    server = grpc.server(ThreadPoolExecutor(1))
    if state:
        servicer = health.HealthServicer()
        servicer.set("", getattr(health_pb2.HealthCheckResponse, state))
        health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        assert probe.is_healthy(address) == is_serving(address) == (state == "SERVING")
        assert not probe.is_healthy(f"http://{address}/health")
    finally:
        server.stop(None)


@pytest.mark.parametrize("target", ["127.0.0.1:{}", "http://127.0.0.1:{}/health"])
def test_a_closed_port_and_a_frozen_server_fail(target, monkeypatch):
    monkeypatch.setattr(probe, "_TIMEOUT_S", 0.02)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        target = target.format(frozen.getsockname()[1])
        assert not probe.is_healthy(target)
    assert not probe.is_healthy(target)


async def test_a_url_passes_only_with_200():
    async with running_gateway(f"127.0.0.1:{free_ports(1)[0]}") as http:
        assert await asyncio.to_thread(probe.is_healthy, str(http.base_url.join("/openapi.json")))
        assert not await asyncio.to_thread(probe.is_healthy, str(http.base_url.join("/health")))


def test_it_imports_no_client_library():
    code = "import sys, triptych_cli.probe; print(*sys.modules)"
    assert not {"grpc", "asyncio", "ssl", "http"} & set(run([sys.executable, "-c", code], check=True).stdout.split())


async def test_the_llm_service_of_another_model_says_why_it_refuses_an_idle_encoder(tiny_llama, tiny_vlm):
    checkpoint = open_checkpoint(str(tiny_vlm))
    async with idle.running(EncoderSettings(port=0), open_checkpoint(str(tiny_llama))) as port:
        client = EncoderClient(LlmSettings(encoder=(f"127.0.0.1:{port}",)), checkpoint, media_processor(checkpoint))
        (status,) = await client.statuses()
        await client.close()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            with pytest.raises(grpc.aio.AioRpcError, match="takes only text"):
                await EncoderServiceStub(channel).Encode().read()
    assert f"holds another checkpoint ({tiny_llama}" in status.problem


@pytest.mark.slow
def test_an_idle_encoder_needs_no_weights_and_stops_cleanly(tiny_llama, tmp_path):
    for file in tiny_llama.glob("*.json"):
        (tmp_path / file.name).symlink_to(file)
    (port,) = free_ports(1)
    with started([*TRIPTYCH, "encoder", tmp_path, "--idle-if-text-only", "--port", port]) as process:
        wait_for(
            lambda: run([sys.executable, "-m", "triptych_cli.probe", f"127.0.0.1:{port}"]).returncode == 0, process
        )
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
