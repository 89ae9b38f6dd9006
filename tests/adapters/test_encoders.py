"""Adapters in the encoder service: its caches and batches, and the LLM service's choice among encoders."""

import asyncio
import contextlib
import hashlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
import torch

from support import oracle
from support.adapters import adapted_model, lora_modules, read_adapters, write_adapter
from support.backends import assert_close
from support.pictures import noise
from support.stack import refusal, running_encoder
from support.towers import expected_embeddings
from triptych.v1 import common_pb2, encoder_pb2_grpc
from triptych.v1 import encoder_pb2 as pb
from triptych_common.errors import ModelMismatch, Unavailable
from triptych_common.media import Detail, Modality
from triptych_common.models.families import media_processor
from triptych_common.models.hub import open_checkpoint
from triptych_common.settings import LlmSettings
from triptych_encoder.batcher import TileBatcher, TileKey
from triptych_encoder.metrics import EncoderMetrics
from triptych_encoder.servicer import EncoderServicer
from triptych_llm.encoder.client import EncoderClient
from triptych_llm.encoder.session import MediaSession
from triptych_llm.request import MediaPart
from triptych_llm.scheduler.encoder_inputs import EmbeddingRange

IMAGE = noise(0)


@pytest.fixture(scope="module")
def folders(tiny_vlm, tmp_path_factory):
    parts = {"one": "both", "two": "tower", "text": "decoder"}
    return {
        name: write_adapter(tiny_vlm, tmp_path_factory.mktemp(name), seed, part)
        for seed, (name, part) in enumerate(parts.items())
    }


@pytest.fixture(scope="module")
def adapters(tiny_vlm, folders):
    return {adapter.name: adapter for adapter in read_adapters(tiny_vlm, **folders)}


def check(embeddings, base, folder=None, image=IMAGE):
    model = adapted_model(base, folder) if folder else oracle.model(base)
    assert_close(embeddings, expected_embeddings(model, base, image, None), torch.float32, slack=10)


def opening(**fields):
    digest = hashlib.sha256(IMAGE).digest()
    media = pb.OpenMedia(modality=common_pb2.MODALITY_IMAGE, sha256=digest, size_bytes=len(IMAGE), **fields)
    return pb.EncodeRequest(open=media)


async def encode(stub, **fields):
    messages = [opening(**fields), pb.EncodeRequest(data={"data": IMAGE}), pb.EncodeRequest(rows={})]
    replies = [reply async for reply in stub.Encode(iter(messages))]
    tensors = [reply.rows.tensors[0] for reply in replies if reply.HasField("rows")]
    rows = [torch.frombuffer(bytearray(each.data), dtype=torch.float32).view(*each.shape) for each in tensors]
    took_adapter = any(reply.description.took_adapter for reply in replies)
    return SimpleNamespace(embeddings=torch.cat(rows), cached=replies[-1].done.cached, took_adapter=took_adapter)


@contextlib.asynccontextmanager
async def client_of(base, *addresses):
    """Yields a function that fetches an image's embeddings as the LLM service does."""
    checkpoint = open_checkpoint(str(base))
    processor = media_processor(checkpoint)
    client = EncoderClient(LlmSettings(encoder=addresses), checkpoint, processor)

    async def fetch(adapter, image=IMAGE):
        with MediaSession(client, [MediaPart(Modality.IMAGE, image, Detail.HIGH, "")], "", "", None, adapter) as media:
            size = processor.sizes((await media.describe())[0].size, Detail.HIGH)[0]
            count = processor.num_tokens(size)
            media.place([SimpleNamespace(size=size, token_indices=range(count))])
            return torch.cat([chunk.embeddings async for chunk in media.fetch(EmbeddingRange(0, 0, count))])

    try:
        yield fetch
    finally:
        await client.close()


async def test_an_adapter_is_part_of_the_embeddings_key(tiny_vlm, folders, adapters):
    async with (
        running_encoder(tiny_vlm, lora_modules=lora_modules(**folders)) as address,
        grpc.aio.insecure_channel(address) as channel,
    ):
        stub = encoder_pb2_grpc.EncoderServiceStub(channel)
        held = {each.name: each.fingerprint for each in (await stub.Info(pb.EncoderServiceInfoRequest())).adapters}
        base, one, two = await asyncio.gather(*(encode(stub, adapter=name) for name in ("", "one", "two")))
        text = await encode(stub, adapter="text")
        renamed = await encode(stub, adapter="two", adapter_fingerprint=held["one"])
        errors = [await refusal(encode(stub, **{field: "three"})) for field in ("adapter", "adapter_fingerprint")]
    assert held == {"one": adapters["one"].tower_fingerprint, "two": adapters["two"].tower_fingerprint, "text": ""}
    check(base.embeddings, tiny_vlm)
    check(one.embeddings, tiny_vlm, folders["one"])
    check(two.embeddings, tiny_vlm, folders["two"])
    assert text.cached and torch.equal(text.embeddings, base.embeddings)
    assert renamed.cached and torch.equal(renamed.embeddings, one.embeddings)
    assert [each.took_adapter for each in (base, one, text)] == [False, True, True]
    assert all(type(error) is ModelMismatch and "'three'" in error.message for error in errors)


async def test_a_batch_has_one_adapter_and_those_passed_over_go_next():
    batches = []

    def applied(adapter):
        batches.append(adapter)
        return contextlib.nullcontext()

    def run(tiles, wanted):
        batches[-1] = (batches[-1], [int(tile) for tile in tiles])
        return tiles

    tower = SimpleNamespace(run=run, activation_bytes=len, adapters=SimpleNamespace(applied=applied))
    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as orders:
        batcher = TileBatcher(tower, thread, batch_bytes=3, cache_bytes=0, metrics=EncoderMetrics("tiny"))
        results = []
        for adapter, numbers in [("a", [0, 1, 2]), ("b", [3]), ("", [4]), ("a", [5]), ("b", [6])]:
            order = orders.enter_context(batcher.order())
            batcher.add(order, [(TileKey("", adapter, bytes([n])), torch.tensor([float(n)])) for n in numbers])
            results += map(order.result, order.jobs)
        running = asyncio.create_task(batcher.run())
        await asyncio.gather(*results)
        running.cancel()
    assert batches == [("a", [0, 5, 1]), ("b", [3, 6]), ("", [4]), ("a", [2])]


@pytest.mark.slow
async def test_only_encoders_that_hold_the_adapter_are_called(tiny_vlm, folders, adapters, caplog):
    """More encoders lack it than a request may lose. One has other weights under its name, and one renames it."""
    caplog.set_level("INFO")
    images = [noise(seed) for seed in range(4)]
    held = [{"one": folders["one"]}, {"renamed": folders["one"]}, {"one": folders["two"]}, {}, {}]
    async with contextlib.AsyncExitStack() as stack:
        lives = [await stack.enter_async_context(contextlib.AsyncExitStack()) for _ in held]
        encoders = [running_encoder(tiny_vlm, lora_modules=lora_modules(**own)) for own in held]
        addresses = [await life.enter_async_context(encoder) for life, encoder in zip(lives, encoders, strict=True)]
        fetch = await stack.enter_async_context(client_of(tiny_vlm, *addresses))
        for image in images:
            check(await fetch(adapters["one"], image), tiny_vlm, folders["one"], image)
        assert "failed a request" not in caplog.text
        await lives[0].aclose()
        for image in images:
            check(await fetch(adapters["one"], image), tiny_vlm, folders["one"], image)
        await lives[1].aclose()
        with pytest.raises(Unavailable):
            await fetch(adapters["one"])
        check(await fetch(None), tiny_vlm)


async def test_an_encoder_without_adapters_serves_only_one_that_leaves_the_tower_alone(tiny_vlm, adapters):
    async with running_encoder(tiny_vlm) as address, client_of(tiny_vlm, address) as fetch:
        check(await fetch(adapters["text"]), tiny_vlm)
        with pytest.raises(ModelMismatch, match=r"The adapter one changes the embeddings.*--lora-modules"):
            await fetch(adapters["one"])


async def test_an_older_encoder_that_took_a_holders_address_is_found_out(tiny_vlm, folders, adapters, monkeypatch):
    def without_new_fields(servicer, first):
        first.open.ClearField("adapter")
        first.open.ClearField("adapter_fingerprint")
        return first.open

    monkeypatch.setattr(EncoderServicer, "_check_opening", without_new_fields)
    encoder = running_encoder(tiny_vlm, lora_modules=lora_modules(**folders))
    async with encoder as address, client_of(tiny_vlm, address) as fetch:
        with pytest.raises(ModelMismatch, match="The adapter one changes the embeddings"):
            await fetch(adapters["one"])
