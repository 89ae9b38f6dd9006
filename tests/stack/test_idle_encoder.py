"""The encoder that idles beside a text-only model, so that its container is healthy."""

import signal
import sys

import grpc
import pytest

from support.processes import TRIPTYCH, free_ports, run, started, wait_for
from triptych.v1.encoder_pb2_grpc import EncoderServiceStub
from triptych_common.models.families import media_processor
from triptych_common.models.hub import open_checkpoint
from triptych_common.settings import EncoderSettings, LlmSettings
from triptych_encoder import idle
from triptych_llm.encoder.client import EncoderClient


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
