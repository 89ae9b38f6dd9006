"""What the two services must agree on: the meaning of a size, and whose cache is whose."""

import hashlib

import grpc
import numpy as np
import pytest

from support.calls import request
from support.checkpoints import TOKENS_PER_TILE
from support.pictures import noise
from support.recordings import wav
from support.rest import running_gateway
from support.stack import TowerGate, refusal, running_encoder, running_llm
from triptych.v1 import common_pb2, encoder_pb2, encoder_pb2_grpc, llm_pb2
from triptych_common import errors
from triptych_common.media import Size
from triptych_common.rpc import wire
from triptych_encoder.towers.whisper import WhisperTower

UNSPLIT = {"mm_processor_kwargs": {"do_image_splitting": False}}
QUESTION = "What does the tag mean? " * 4


async def answer(folder, encoder_settings, llm_settings):
    async with running_llm(folder, encoder_settings, **llm_settings) as llm:
        reply = await llm.generate(request(noise(0), QUESTION))
    return reply.tokens, reply.finished.media[0].tokens


@pytest.mark.slow
@pytest.mark.parametrize(("llm", "encoder", "tiles"), [(UNSPLIT, {}, 1), ({}, UNSPLIT, 7)])
async def test_the_llm_services_setting_decides_how_an_image_is_split(tiny_vlm, llm, encoder, tiles):
    tokens, image_tokens = await answer(tiny_vlm, encoder, llm)
    assert (tokens, image_tokens) == await answer(tiny_vlm, llm, llm)
    assert image_tokens == tiles * TOKENS_PER_TILE


@pytest.mark.parametrize(("llm_settings", "encoder_settings"), [(UNSPLIT, {}), ({}, UNSPLIT)])
async def test_an_encoder_that_splits_otherwise_is_refused(tiny_vlm, monkeypatch, llm_settings, encoder_settings):
    """It stands for an older encoder, which knows no `split`. The second try must not be a prefix hit."""
    monkeypatch.setattr(wire, "read_size", lambda size: Size(size.width, size.height))
    async with running_llm(tiny_vlm, encoder_settings, **llm_settings) as llm:
        for _ in range(2):
            error = await refusal(llm.generate(request(noise(0), QUESTION)))
            assert type(error) is errors.ModelMismatch and "--mm-processor-kwargs" in error.message


@pytest.mark.slow
async def test_a_size_over_the_encoders_ceiling_is_not_blamed_on_the_request(tiny):
    small = {"mm_processor_kwargs": {"max_pixels": 56 * 56}}
    async with running_llm(tiny("qwen2-vl"), small) as llm:
        error = await refusal(llm.generate(request(noise(0, 280, 280))))
    assert type(error) is errors.ModelMismatch and "--mm-processor-kwargs" in error.message


async def test_a_file_is_unknown_to_the_encoder_under_another_salt(tiny_vlm):
    data = noise(0)

    async def asks_for_the_file(stub, salt):
        opening = encoder_pb2.OpenMedia(
            modality=common_pb2.MODALITY_IMAGE,
            sha256=hashlib.sha256(data).digest(),
            size_bytes=len(data),
            cache_salt=salt,
        )
        call = stub.Encode(
            iter([encoder_pb2.EncodeRequest(open=opening), encoder_pb2.EncodeRequest(data={"data": data})])
        )
        return any([reply.HasField("data_needed") async for reply in call])

    async with running_encoder(tiny_vlm) as address, grpc.aio.insecure_channel(address) as channel:
        stub = encoder_pb2_grpc.EncoderServiceStub(channel)
        asked = [await asks_for_the_file(stub, salt) for salt in ("a", "a", "b", "", "b")]
    assert asked == [True, False, True, True, False]


async def test_embeddings_are_shared_within_a_salt_of_bounded_length(tiny_vlm):
    async with running_llm(tiny_vlm, enable_prefix_caching=False) as llm:
        replies = [await llm.generate(request(noise(0), cache_salt=salt * 1024)) for salt in "aab"]
        error = await refusal(llm.count(request(noise(0), cache_salt="a" * 1025)))
    hits = [reply.finished.media[0].cache == llm_pb2.CACHE_OUTCOME_EMBEDDING for reply in replies]
    assert hits == [False, True, False]
    assert error.param == "cache_salt" and "1024" in error.message


@pytest.mark.slow
async def test_a_transcription_keeps_to_its_salt(tiny, monkeypatch):
    tone = wav(0.3 * np.sin(np.arange(16000) * 0.2) * (np.arange(16000) % 4000 < 2000))
    async with running_llm(tiny("whisper")) as llm, running_gateway(llm.address) as http:
        gate = TowerGate(monkeypatch, is_open=True, tower=WhisperTower)
        batches = []
        for salt in "aab":
            reply = await http.post("/v1/audio/transcriptions", files={"file": tone}, data={"cache_salt": salt})
            assert reply.status_code == 200
            batches.append(len(gate.started))
    assert batches[0] == batches[1] == batches[2] / 2 > 0
