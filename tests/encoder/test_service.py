"""The encoder called directly, as another service would call it."""

import asyncio
import contextlib
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from support import oracle
from support.calls import eventually
from support.checkpoints import TOKENS_PER_TILE
from support.encoding import encoder_stub
from support.pictures import noise, raw_png, saved
from support.rest import CHAT, body, error_of, running_gateway
from support.stack import TowerGate, refusal, running_llm
from triptych.v1 import common_pb2
from triptych.v1 import encoder_pb2 as pb
from triptych_common import errors
from triptych_common.rpc import status
from triptych_encoder import files, servicer
from triptych_encoder.batcher import TileBatcher, TileKey
from triptych_encoder.caller import Caller
from triptych_encoder.metrics import EncoderMetrics
from triptych_encoder.towers.idefics3 import Idefics3Tower

TILE_ACTIVATION_BYTES = 64 * (72 + 9 * 48) * 4
LOW = {"detail": common_pb2.DETAIL_LOW}


def opening(data, **fields):
    usual = {"modality": common_pb2.MODALITY_IMAGE, "sha256": hashlib.sha256(data).digest(), "size_bytes": len(data)}
    return pb.EncodeRequest(open=pb.OpenMedia(**usual | fields))


def piece(data):
    return pb.EncodeRequest(data=pb.MediaData(data=data))


def rows(**fields):
    return pb.EncodeRequest(rows=pb.RowRange(**fields))


async def exchange(stub, *requests):
    return [reply async for reply in stub.Encode(iter(requests))]


async def encode(stub, data, **wanted):
    """Sends everything at once, without waiting to be asked."""
    return await exchange(stub, opening(data), piece(data), rows(**wanted))


def kinds(replies):
    return [reply.WhichOneof("message") for reply in replies]


def embeddings(replies):
    tensors = [reply.rows.tensors[0] for reply in replies if reply.HasField("rows")]
    return torch.cat([torch.frombuffer(bytearray(t.data), dtype=torch.float32).view(*t.shape) for t in tensors])


async def test_a_stream_has_its_own_processor_and_io_arguments(tiny_vlm):
    clear, red = saved(Image.new("RGBA", (100, 40))), saved(Image.new("RGB", (100, 40), "red"))
    own = {
        "mm_processor_kwargs": '{"size": {"longest_edge": 64}}',
        "media_io_kwargs": '{"image": {"rgba_background_color": [255, 0, 0]}}',
    }
    async with encoder_stub(tiny_vlm) as stub:
        usual = await encode(stub, clear)
        replies = await exchange(stub, opening(clear, **own), piece(clear), rows())
        error = await refusal(exchange(stub, opening(clear, mm_processor_kwargs='{"size": {"longest_edge": 999}}')))
    torch.testing.assert_close(embeddings(replies), oracle.embeddings(tiny_vlm, red, 64), atol=1e-4, rtol=0)
    described = [reply.description for reply in (*usual, *replies) if reply.HasField("description")]
    assert [(each.took_kwargs, list(each.background)) for each in described] == [(False, []), (True, [255, 0, 0])]
    assert error.param == "mm_processor_kwargs.size.longest_edge"


@pytest.mark.slow
async def test_a_stream_chooses_its_frames(tiny):
    frames = b"".join(saved(Image.new("RGB", (56, 56), (20 * number, 0, 0)), "JPEG") for number in range(8))
    cases = [
        ("", '{"video": {"fps": 8}}', 16),
        ("", '{"video": {"num_frames": 2}}', 4),
        ('{"fps": 4}', '{"video": {"fps": 8}}', 8),  # The frames last a second in all.
    ]
    async with encoder_stub(tiny("qwen2-vl")) as stub:
        for mm, io, count in cases:
            first = opening(frames, modality=common_pb2.MODALITY_VIDEO, mm_processor_kwargs=mm, media_io_kwargs=io)
            assert len(embeddings(await exchange(stub, first, piece(frames), rows()))) == count


async def test_embeddings_match_transformers_and_ranges_may_repeat(tiny_vlm):
    data, expected = noise(0), oracle.embeddings(tiny_vlm, noise(0))
    async with encoder_stub(tiny_vlm) as stub:
        replies = await exchange(
            stub, opening(data), piece(data[:100]), rows(start=20, end=40), piece(data[100:]), rows()
        )
    assert kinds(replies) == ["data_needed", "description", "rows", "rows", "done", *["rows"] * 7, "done"]
    assert (replies[1].description.size.width, replies[1].description.size.height) == (90, 60)
    assert [(r.rows.start, r.rows.count) for r in replies[2:4]] == [(20, 12), (32, 8)]
    assert replies[-1].done.total_rows == 7 * TOKENS_PER_TILE
    torch.testing.assert_close(embeddings(replies), torch.cat([expected[20:40], expected]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1093, 5), (2, 4000), (200_000, 1)])
async def test_extreme_shapes(tiny_vlm, size):
    async with encoder_stub(tiny_vlm) as stub:
        result = embeddings(await encode(stub, saved(Image.new("RGB", size, "red"))))
    assert len(result) >= 4 * TOKENS_PER_TILE and result.isfinite().all()


async def test_the_cache_goes_by_content_and_size_and_spares_the_upload(tiny_vlm, monkeypatch):
    async with encoder_stub(tiny_vlm) as stub:
        gate = TowerGate(monkeypatch, is_open=True)
        first = await encode(stub, noise(0), **LOW)
        again = await exchange(stub, opening(noise(0)), rows(**LOW))
        assert kinds(again) == ["description", "rows", "done"] and again[1] == first[2]
        assert (again[-1].done.cached, again[-1].done.encode_ms, sum(gate.started)) == (True, 0, 1)
        assert not (await encode(stub, noise(0), size={"width": 20, "height": 20}))[-1].done.cached
        assert not (await encode(stub, noise(1), **LOW))[-1].done.cached


async def test_it_asks_for_the_file_late_if_it_has_dropped_it(tiny_vlm, monkeypatch):
    monkeypatch.setattr(files, "_PICTURE_CACHE_BYTES", 0)
    async with encoder_stub(tiny_vlm, embedding_cache_memory=0) as stub:
        first = await encode(stub, noise(0), **LOW)
        again = await exchange(stub, opening(noise(0)), rows(**LOW), piece(noise(0)))
    assert kinds(again) == ["description", "data_needed", "rows", "done"] and again[2] == first[2]


DECODE = pb.EncodeRequest(decode=pb.StartDecoding())


@pytest.fixture
def decoded(monkeypatch):
    """A list that gains each file that the encoder decodes."""
    found, real_decode = [], files.decode
    monkeypatch.setattr(files, "decode", lambda *arguments: found.append(arguments[1]) or real_decode(*arguments))
    return found


async def test_a_caller_may_have_the_header_before_anything_is_decoded(tiny_vlm, decoded):
    first = opening(noise(0), header_first=True)
    async with encoder_stub(tiny_vlm, max_request_pixels=6000) as stub:
        replies = await exchange(stub, first, piece(noise(0)))
        assert kinds(replies) == ["data_needed", "header"] and not decoded
        assert replies[1].header == pb.MediaHeader(pixels=90 * 60, max_request_pixels=6000)
        assert kinds(await exchange(stub, first, DECODE, piece(noise(0)))) == ["data_needed", "header", "description"]
        known = await exchange(stub, first)
        assert kinds(known) == ["header", "description"] and known[0] == replies[1]
        ranged = await exchange(stub, opening(noise(1), header_first=True), piece(noise(1)), rows(**LOW))
        assert kinds(ranged) == ["data_needed", "header", "description", "rows", "done"]


async def test_a_request_with_too_many_pixels_is_refused_before_any_is_decoded(tiny_vlm, decoded):
    async with (
        running_llm(tiny_vlm, {"max_request_pixels": 3 * 90 * 60}) as llm,
        running_gateway(llm.address) as http,
    ):
        for images, at in [
            ([noise(seed) for seed in range(5)], 3),
            ([noise(0)] * 4, 3),
            ([noise(0, 200, 100)], 0),
        ]:
            error = error_of(await http.post(CHAT, json=body(*images)), 413)
            assert "--max-request-pixels" in error["message"] and error["param"] == f"messages[0].content[{at}]"
        assert not decoded
        assert (await http.post(CHAT, json=body(noise(0), noise(1), noise(2)))).status_code == 200
        assert len(decoded) == 3
        error_of(await http.post(CHAT, json=body(noise(0), noise(1), noise(2), noise(3))), 413)


@pytest.mark.slow
async def test_an_encoder_that_knows_no_header_first_still_serves(tiny_vlm, monkeypatch):
    real_check, real_receive = servicer.EncoderServicer._check_opening, Caller._receive

    def check_opening(instance, first):
        first.open.ClearField("header_first")
        return real_check(instance, first)

    async def receive(caller):
        received = await real_receive(caller)
        assert not caller._may_decode
        return received

    monkeypatch.setattr(servicer.EncoderServicer, "_check_opening", check_opening)
    monkeypatch.setattr(Caller, "_receive", receive)
    async with running_llm(tiny_vlm) as llm, running_gateway(llm.address) as http:
        assert (await http.post(CHAT, json=body(noise(0), noise(1)))).status_code == 200


async def test_large_images_are_decoded_one_at_a_time_and_a_small_one_passes_them(tiny_vlm, monkeypatch):
    """Their headers say 150 megapixels, and their decoders hang."""
    started, release, real_decode = [], threading.Event(), files.decode

    def decode(modality, data, *rest):
        if data != noise(0):
            started.append(data)
            release.wait()
        return real_decode(modality, noise(0), *rest)

    monkeypatch.setattr(files, "decode", decode)
    large = [raw_png((12_000, 12_500), 16, 0, [bytes([number])]) for number in range(4)]
    async with encoder_stub(tiny_vlm) as stub:
        try:
            calls = [asyncio.create_task(exchange(stub, opening(data), piece(data))) for data in large]
            await eventually(lambda: started)
            assert kinds(await encode(stub, noise(0), **LOW))[-1] == "done"
            assert len(started) == 1
        finally:
            release.set()
        assert all(kinds(replies)[-1] == "description" for replies in await asyncio.gather(*calls))


async def test_the_cache_evicts_the_least_recently_used_by_bytes():
    adapters = SimpleNamespace(applied=contextlib.nullcontext)
    tower = SimpleNamespace(run=lambda tiles, wanted: tiles, activation_bytes=len, adapters=adapters)
    with ThreadPoolExecutor(1) as thread:
        batcher = TileBatcher(tower, thread, batch_bytes=1, cache_bytes=10, metrics=EncoderMetrics("tiny"))
        running = asyncio.create_task(batcher.run())
        for file, size_bytes in [("a", 4), ("b", 4), ("a", 4), ("too large", 11), ("c", 5)]:
            key = TileKey("", "", file)
            with batcher.order() as order:
                batcher.add(order, [(key, torch.zeros(size_bytes, dtype=torch.uint8))])
                assert len((await order.result(key))[0]) == size_bytes
        running.cancel()
    assert {key.content: len(value) for key, value in batcher.cache.items()} == {"a": 4, "c": 5}
    assert batcher.cache.currsize == 9


@pytest.fixture
def orders(monkeypatch):
    """A list that gains each order that the batcher opens."""
    opened, real_order = [], TileBatcher.order

    @contextlib.contextmanager
    def order(batcher, *arguments):
        with real_order(batcher, *arguments) as each:
            opened.append(each)
            yield each

    monkeypatch.setattr(TileBatcher, "order", order)
    return opened


async def start(stub, orders, data, **wanted):
    """Returns once the range's tiles are queued."""
    before, call = len(orders), stub.Encode(iter([opening(data), piece(data), rows(**wanted)]))
    await eventually(lambda: len(orders) > before and orders[-1].jobs)
    return call


async def test_tiles_batch_across_requests_within_the_bound_and_take_turns(tiny_vlm, monkeypatch, orders):
    async with encoder_stub(tiny_vlm, encoder_batch_memory=3 * TILE_ACTIVATION_BYTES) as stub:
        gate = TowerGate(monkeypatch)
        large = await start(stub, orders, noise(0))
        small = [await start(stub, orders, noise(seed), **LOW) for seed in (1, 2)]
        gate.let(2)
        for seed, call in enumerate(small, 1):
            expected = oracle.embeddings(tiny_vlm, noise(seed), 32)
            torch.testing.assert_close(embeddings([r async for r in call]), expected, atol=1e-4, rtol=1e-4)
        assert gate.finished == [3, 3]
        gate.let()
        assert kinds([reply async for reply in large]).count("rows") == 7
        assert gate.finished == [3, 3, 3]


async def test_identical_media_in_flight_is_encoded_once_even_if_its_first_caller_leaves(tiny_vlm, monkeypatch, orders):
    async with encoder_stub(tiny_vlm, encoder_batch_memory=1, embedding_cache_memory=0) as stub:
        gate = TowerGate(monkeypatch)
        first, *others = [await start(stub, orders, noise(0)) for _ in range(3)]
        first.cancel()
        await eventually(lambda: all(job.waiters == 2 for job in orders[0].jobs.values()))
        gate.let()
        results = [embeddings([reply async for reply in call]) for call in others]
    assert torch.equal(*results) and (sum(gate.finished), gate.abandoned) == (7, 0)


async def test_a_failure_in_the_tower_ends_only_that_call(tiny_vlm, monkeypatch):
    async with encoder_stub(tiny_vlm) as stub:
        with monkeypatch.context() as patch:
            patch.setattr(Idefics3Tower, "run", lambda _, tiles, wanted: [torch.empty(int(tiles[0].any()) << 60)])
            assert (await refusal(encode(stub, noise(0)))).http_status == 500
        assert len(embeddings(await encode(stub, noise(0)))) == 7 * TOKENS_PER_TILE


DATA = noise(5)


@pytest.mark.parametrize(
    ("requests", "kind", "cause"),
    [
        ([], errors.InvalidRequest, "starts with"),
        ([rows()], errors.InvalidRequest, "starts with"),
        ([opening(DATA), opening(DATA)], errors.InvalidRequest, "only"),
        ([opening(DATA, sha256=b"short")], errors.InvalidRequest, "32 bytes"),
        ([opening(DATA, sha256=bytes(32)), piece(DATA)], errors.InvalidMedia, "does not match"),
        ([opening(DATA), piece(DATA[:-1])], errors.InvalidMedia, "1 bytes short"),
        ([opening(DATA), piece(DATA + b"!")], errors.InvalidMedia, "longer"),
        ([opening(DATA, size_bytes=1 << 40)], errors.TooLarge, "--max-request-size"),
        ([opening(DATA, modality=common_pb2.MODALITY_AUDIO)], errors.Unsupported, "takes image"),
        ([opening(DATA, model_fingerprint="other")], errors.ModelMismatch, "checkpoint"),
        ([opening(DATA), piece(DATA), rows(end=113)], errors.InvalidRequest, "112 embeddings"),
        ([opening(DATA), piece(DATA), rows(size={"width": 10**6, "height": 1})], errors.InvalidRequest, "size"),
    ],
)
async def test_a_broken_exchange_is_refused_with_its_cause(tiny_vlm, requests, kind, cause):
    async with encoder_stub(tiny_vlm) as stub:
        error = await refusal(asyncio.ensure_future(exchange(stub, *requests)))
    assert type(error) is kind and cause in error.message


async def test_a_refusal_waits_until_the_caller_has_written_all(tiny_vlm, monkeypatch):
    """grpc.aio would report INTERNAL to a caller in mid-write."""
    monkeypatch.setattr(status, "_GRACE_S", 600)
    monkeypatch.setattr(servicer, "_SILENCE_S", 600)
    async with encoder_stub(tiny_vlm) as stub:
        call = stub.Encode()
        for request in (opening(DATA, modality=common_pb2.MODALITY_AUDIO), piece(DATA), rows()):
            await call.write(request)
            await stub.Info(pb.EncoderServiceInfoRequest())
            assert not call.done()
        await call.done_writing()
        assert type(await refusal(call.read())) is errors.Unsupported


async def test_a_caller_that_waits_for_a_reply_is_refused_once_it_is_silent(tiny_vlm, monkeypatch):
    monkeypatch.setattr(status, "_GRACE_S", 600)
    async with encoder_stub(tiny_vlm) as stub:
        call = stub.Encode(timeout=60)
        await call.write(opening(DATA, modality=common_pb2.MODALITY_AUDIO))
        assert type(await refusal(call.read())) is errors.Unsupported


async def test_a_call_that_outlives_a_drain_logs_no_error(tiny_vlm, monkeypatch, caplog):
    """gRPC may finish stopping before it cancels the handler of a caller that has left. Here it never does."""
    stopped, handlers = asyncio.Event(), []
    real_next_range = Caller.next_range

    async def late(caller):
        handlers.append(asyncio.current_task())
        while not stopped.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await stopped.wait()
        return await real_next_range(caller)

    monkeypatch.setattr(Caller, "next_range", late)
    async with encoder_stub(tiny_vlm) as stub:
        call = stub.Encode(iter([opening(DATA), piece(DATA)]))
        await eventually(lambda: handlers)
        call.cancel()
    stopped.set()
    await asyncio.wait(handlers)
    assert not [record.message for record in caplog.records if record.levelname == "ERROR"]
