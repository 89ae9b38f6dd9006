"""Requests that bring the embeddings which an encoder once gave them."""

import asyncio
import math
import random
import struct
import sys

import grpc
import pytest
import torch
from PIL import Image

from support import documents, media, recordings
from support.adapters import lora_modules, write_adapter
from support.calls import File, request
from support.embeddings import stored_embeddings
from support.families import TABLE, every
from support.pictures import ROOT, noise, saved
from support.processes import run
from support.stack import preempt_each, record_logits, refusal, running_encoder, running_llm
from triptych.v1 import common_pb2, encoder_pb2
from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import InvalidMedia

NO_ENCODER = ()
IMAGE = File("image", noise(0, 100, 40))


def first(responses, kind):
    return next(getattr(each, kind) for each in responses if each.HasField(kind))


@pytest.fixture(scope="module")
async def encoder(tiny_vlm):
    async with running_encoder(tiny_vlm) as address:
        yield address


@pytest.fixture(scope="module")
async def image(encoder):
    return await stored_embeddings(encoder, IMAGE)


@pytest.fixture(scope="module")
async def alone(tiny_vlm):
    async with running_llm(tiny_vlm, encoder=NO_ENCODER) as llm:
        yield llm


@pytest.mark.parametrize("family", every("media", quick=["qwen3-vl"]))
async def test_they_give_the_logits_and_usage_of_their_file(tiny, family, monkeypatch):
    by_modality = {media.modality(item): item for item in media.items(family)}
    files = [item if isinstance(item, File) else File("image", item) for item in by_modality.values()]
    if "video" in TABLE[family].media:
        frames = (saved(Image.fromarray(each), "JPEG") for each in recordings.clip_frames(0, frames=4))
        files.append(File("video", b"".join(frames)))
    options = {"media_io_kwargs": '{"video": {"fps": 3}}'} if "video" in TABLE[family].media else {}
    logits = record_logits(monkeypatch)
    async with running_encoder(tiny(family)) as address, running_llm(tiny(family), encoder=(address,)) as llm:
        stored = [await stored_embeddings(address, file, **options) for file in files]
        logits.clear()
        expected = await llm.generate(request("See", *files, "Well?", **options))
        reply = await llm.generate(request("See", *stored, "Well?", cache_salt="another", **options))
    assert reply.finished.usage == expected.finished.usage
    torch.testing.assert_close(torch.stack(logits[8:]), torch.stack(logits[:8]), atol=1e-4, rtol=0)
    assert [each.cache for each in reply.finished.media] == [pb.CACHE_OUTCOME_SUPPLIED] * len(files)


async def test_they_need_no_encoder_even_after_a_preemption_or_for_a_document(tiny_vlm, encoder, alone, monkeypatch):
    file = File("document", documents.pdf("one", "two", "three"))
    chosen = request(file, "Well?", n=2)
    chosen.messages[0].content[0].media.pages = "3,1"
    async with running_llm(tiny_vlm, encoder=(encoder,)) as llm:
        expected = await llm.generate(chosen)
    stored = await stored_embeddings(encoder, file, pages=(3, 1))
    preempt_each(monkeypatch, 2)
    reply = await alone.generate(request(stored, "Well?", n=2))
    assert sorted(reply.tokens) == sorted(expected.tokens)
    assert reply.finished.usage == expected.finished.usage
    assert [(each.pages, each.omitted_pages) for each in reply.finished.media] == [(2, 1)]


@pytest.mark.slow
async def test_pages_are_sized_as_several_images_are(tiny):
    folder = tiny("llava-onevision")
    file = File("document", documents.tiff("one", "two"))
    async with running_encoder(folder) as address, running_llm(folder, encoder=(address,)) as llm:
        counts = [
            await llm.count(request(each)) for each in (file, await stored_embeddings(address, file, pages=(1, 2)))
        ]
    assert counts[0] == counts[1]


async def test_the_prefix_cache_goes_by_their_values(alone, image):
    def negate(responses):
        tensor = first(responses, "rows").tensors[0]
        tensor.data = (-torch.frombuffer(bytearray(tensor.data), dtype=torch.float32)).numpy().tobytes()

    async def cached(part):
        reply = await alone.generate(request(part, "Well?", cache_salt="values"))
        return reply.finished.usage.prompt_tokens_details.cached_tokens

    assert [await cached(image), await cached(image.edited(negate))] == [0, 0]
    assert await cached(image) > 0


async def test_items_of_several_types_share_a_prompt(alone, image):
    def halve(responses):
        for tensor in (tensor for each in responses for tensor in each.rows.tensors):
            tensor.data = torch.frombuffer(bytearray(tensor.data), dtype=torch.float32).half().numpy().tobytes()
            tensor.dtype = encoder_pb2.DATA_TYPE_FLOAT16

    mixed, plain = [await alone.generate(request(image, each, "Well?")) for each in (image.edited(halve), image)]
    assert mixed.tokens == plain.tokens


def setting(kind, **fields):
    def edit(responses):
        message = first(responses, "rows").tensors[0] if kind == "tensor" else first(responses, kind)
        for name, value in fields.items():
            value = value(getattr(message, name)) if callable(value) else value
            message.ClearField(name)
            message.MergeFrom(type(message)(**{name: value}))

    return edit


def dropping(kind, place=-1):
    return lambda responses: responses.pop([i for i, each in enumerate(responses) if each.HasField(kind)][place])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (setting("description", tower_fingerprint="0" * 64), "another model's"),
        (setting("description", tower_fingerprint=""), "upgrade"),
        (setting("description", adapter_fingerprint="0" * 64), "adapter"),
        (setting("description", size={"samples": 16_000}), "modality"),
        (setting("description", size={"width": 5}), "no file has"),
        (setting("done", size={"width": 1 << 30, "height": 1}), "size"),
        (setting("done", page=2), "not described"),
        (setting("tensor", data=lambda data: struct.pack("<f", math.nan) + data[4:]), "NaN"),
        (setting("tensor", data=lambda data: data[:-4] + struct.pack("<f", -math.inf)), "infinity"),
        (setting("tensor", data=lambda data: data[:-4]), "other data"),
        (setting("tensor", shape=lambda shape: [shape[0] * 2, shape[1] // 2]), "shape"),
        (setting("tensor", dtype=9), "data type"),
        (setting("tensor", name="deepstack_0"), "tensors"),
        (dropping("rows", 0), "gap"),
        (dropping("rows"), "where their size has"),
        (dropping("done"), "RangeDone"),
        (dropping("description"), "description"),
        (lambda responses: responses.extend(list(responses)[2:]), "two ranges"),
    ],
)
async def test_damaged_or_foreign_ones_are_refused(alone, image, edit, cause):
    error = await refusal(alone.generate(request("Well?", image.edited(edit))))
    assert isinstance(error, InvalidMedia) and cause in error.message
    assert error.param == "messages[0].content[1]"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smolvlm2", "qwen3-vl", "gemma4", "llava-onevision"])
async def test_no_size_is_an_internal_error(tiny, family):
    rng = random.Random(0)

    def garble(responses):
        for _ in range(rng.randint(1, 2)):
            size = first(responses, rng.choice(["description", "done"])).size
            field = rng.choice(common_pb2.MediaSize.DESCRIPTOR.fields)
            numbers = [0, 1, 2, 3, 64, 10_000, (1 << 32) - 1]
            others = {"duration_s": [0, -1, 1e-300, 1e300, math.nan, 0.5], "split": [False, True]}
            setattr(size, field.name, rng.choice(others.get(field.name, numbers)))

    files = [item if isinstance(item, File) else File("image", item) for item in media.items(family)]
    async with running_encoder(tiny(family)) as address, running_llm(tiny(family), encoder=NO_ENCODER) as llm:
        stored = [await stored_embeddings(address, file) for file in files]
        calls = [llm.count(request(rng.choice(stored).edited(garble))) for _ in range(200)]
        results = await asyncio.gather(*calls, return_exceptions=True)
    failures = {each.code() for each in results if isinstance(each, grpc.RpcError)}
    assert failures == {grpc.StatusCode.INVALID_ARGUMENT}


@pytest.mark.slow
async def test_an_adapters_are_not_the_bases(tiny_vlm, image, tmp_path):
    modules = lora_modules(eyes=write_adapter(tiny_vlm, tmp_path, part="both"))
    async with (
        running_encoder(tiny_vlm, lora_modules=modules) as address,
        running_llm(tiny_vlm, encoder=(address,), lora_modules=modules) as llm,
    ):
        adapted = await stored_embeddings(address, IMAGE, adapter="eyes")
        from_file, reply = [await llm.generate(request(each, model="eyes")) for each in (IMAGE, adapted)]
        assert reply.tokens == from_file.tokens
        for asked in request(image, model="eyes"), request(adapted):
            assert "adapter" in (await refusal(llm.generate(asked))).message


@pytest.mark.slow
async def test_the_example(encoder, alone, tmp_path):
    example = [sys.executable, ROOT / "examples" / "grpc_stored_embeddings.py"]
    await asyncio.to_thread(run, [*example, "store", ROOT / "examples" / "cat.jpg", tmp_path / "cat", encoder])
    asked = await asyncio.to_thread(run, [*example, "ask", tmp_path / "cat", "Well?", alone.address])
    assert "image_tokens: 16" in asked.stdout, asked.stderr
