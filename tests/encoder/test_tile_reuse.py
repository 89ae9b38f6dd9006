"""Tiles are cached by their content, whichever file they are from."""

import numpy as np
import pytest
import torch
from PIL import Image

from support import recordings
from support.calls import File, eventually, request
from support.families import every
from support.pictures import noise, saved
from support.rest import CHAT, body, error_of, running_gateway, scrape
from support.stack import TowerGate, record_logits, running_encoder, running_llm
from triptych.v1 import encoder_pb2, llm_pb2
from triptych_common.media import SAMPLE_RATE, Detail, Modality
from triptych_encoder.digests import tile_digest
from triptych_encoder.towers.general.tower import GeneralTile
from triptych_llm.encoder.affinity import routing_keys
from triptych_llm.request import MediaPart, Message, Request

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)  # The tiny model's grid of 3 × 2, unscaled.


def png(pixels, **options):
    return saved(Image.fromarray(pixels), **options)


def edited(pixels):
    """With another spot at the top, in the middle, which no family crops away."""
    other = pixels.copy()
    middle = pixels.shape[1] // 2
    other[:4, middle - 2 : middle + 2] ^= 255
    return other


def film(frames):
    return File("video", recordings.encoded("matroska", recordings.video_track(frames, "ffv1", 2, "bgr0")))


async def reuse(llm, logits, item, **fields):
    """The item's report. Its logits must be just those that it gets with nothing to reuse from other files."""
    report = (await llm.generate(request(item, max_tokens=1, **fields))).finished.media[0]
    await llm.generate(request(item, max_tokens=1, **fields | {"cache_salt": str(len(logits))}))
    assert torch.equal(*logits[-2:])
    return report


def test_a_digest_covers_all_that_a_tower_could_see():
    def general(count=1, **inputs):
        return GeneralTile(Modality.IMAGE, {"pixel_values": torch.zeros(2, 3)} | inputs, count)

    zeros = np.zeros((2, 3), np.float32)
    tiles = [zeros, zeros.T, zeros.ravel(), zeros.view(np.int32), zeros + np.eye(2, 3, 2, np.float32) * 1e-30]
    tiles += [general(), general(2), general(ends=True), general(ends=False), general(other=False)]
    tiles += [general(mask=torch.tensor(each)) for each in (0, [0], [1], [True])]
    tiles += [general(sizes=each) for each in ([[1], 2], [[1, 2]], [12], ["12"], [torch.arange(2000)])]
    tiles += [general(sizes=[torch.arange(2000).where(torch.arange(2000) != 999, 0)])]
    assert len({tile_digest(tile, salt) for tile in tiles for salt in (b"", b"a")}) == 2 * len(tiles)
    assert tile_digest(PIXELS[::2], b"") == tile_digest(PIXELS[::2].copy(), b"")
    with pytest.raises(TypeError, match="Image"):
        tile_digest(general(picture=Image.new("L", (1, 1))), b"")


async def test_only_the_tiles_that_are_new_are_encoded(tiny_vlm, monkeypatch):
    margin = PIXELS.copy()
    margin[32:] = 255
    cases = [
        (png(PIXELS), {}, "miss", 0),
        (png(edited(PIXELS)), {}, "miss", 5),  # The spot's tile is new, and so is that of the whole.
        (png(PIXELS, compress_level=1), {}, "embedding", 7),
        (png(np.roll(PIXELS, 32, axis=1)), {}, "miss", 6),
        (png(margin), {}, "miss", 5),
        (png(margin), {"cache_salt": "other"}, "miss", 2),
        (png(PIXELS), {}, "kv", 7),
    ]
    async with running_llm(tiny_vlm) as llm, running_gateway(llm.address) as http:
        gate = TowerGate(monkeypatch, is_open=True)
        for data, fields, cache, reused in cases:
            gate.started.clear()
            (report,) = (await http.post(CHAT, json=body(data, "Describe it. " * 4, **fields))).json()["media"]
            assert (report["cache"], report["tiles"], report["reused_tiles"]) == (cache, 7, reused)
            assert sum(gate.started) == 7 - reused
        total = await scrape(http)
    assert (total("encoder_cache_queries_total"), total("encoder_cache_hits_total")) == (42, 25)
    assert total("encoder_queue_tiles") == 0


async def test_equal_tiles_are_encoded_once_with_no_cache_and_a_cancel_drops_them(tiny_vlm, monkeypatch):
    blank = png(np.full_like(PIXELS, 200))
    async with running_llm(tiny_vlm, {"embedding_cache_memory": 0}) as llm:
        gate = TowerGate(monkeypatch)
        call = llm.stub.Generate(request(blank))
        await eventually(lambda: gate.started)
        call.cancel()
        await eventually(lambda: gate.abandoned)
        gate.let()
        report = (await llm.generate(request(blank))).finished.media[0]
    assert (report.reused_tiles, gate.started) == (6, [1, 1])


async def test_an_older_encoder_reuses_all_tiles_or_none(tiny_vlm, monkeypatch):
    done = encoder_pb2.RangeDone
    monkeypatch.setattr(encoder_pb2, "RangeDone", lambda tiles, reused_tiles, **known: done(**known))
    async with running_llm(tiny_vlm, enable_prefix_caching=False) as llm:
        reports = [(await llm.generate(request(noise(0), max_tokens=1))).finished.media[0] for _ in range(2)]
    assert [(each.tiles, each.reused_tiles) for each in reports] == [(7, 0), (7, 7)]


@pytest.mark.parametrize("family", every("image", quick=["smolvlm"]))
async def test_an_edited_or_resaved_image_has_its_own_logits(tiny, family, monkeypatch):
    pixels = np.random.default_rng(1).integers(0, 256, (100, 150, 3), np.uint8)
    async with running_llm(tiny(family)) as llm:
        logits = record_logits(monkeypatch)
        files = png(pixels), png(pixels, compress_level=1), png(edited(pixels))
        first, again, other = [await reuse(llm, logits, each) for each in files]
    assert (first.reused_tiles, again.reused_tiles) == (0, first.tiles)
    assert again.cache == llm_pb2.CACHE_OUTCOME_EMBEDDING
    assert other.reused_tiles == max(0, other.tiles - 2)
    assert (other.tiles > 2) == (family in ("smolvlm", "smolvlm2", "internvl"))
    assert not torch.equal(logits[0], logits[-1])


@pytest.mark.parametrize("family", every("video", quick=[]))
async def test_a_still_stretch_of_video_is_encoded_once(tiny, family, monkeypatch):
    frames = recordings.clip_frames(0, frames=12)
    async with running_llm(tiny(family)) as llm:
        logits = record_logits(monkeypatch)
        moving = await reuse(llm, logits, film(frames))
        still = await reuse(llm, logits, film(frames[[0] * 12]), cache_salt="other")
        await reuse(llm, logits, film(frames[[0, 1, 2, 3] + [4] * 8]))
    assert moving.reused_tiles == 0 and moving.tiles > 1
    assert still.tiles - still.reused_tiles == (2 if family == "llava-onevision" else 1)  # Its last ends a video.


@pytest.mark.parametrize("family", every("audio", quick=[]))
async def test_a_recording_that_has_grown_costs_only_its_end(tiny, family, monkeypatch):
    start = recordings.sound(0, 32)
    longer = np.concatenate([start, start[:SAMPLE_RATE] / 4])
    async with running_llm(tiny(family)) as llm:
        logits = record_logits(monkeypatch)
        first, second = [await reuse(llm, logits, File("audio", recordings.wav(each))) for each in (start, longer)]
        await reuse(llm, logits, File("audio", recordings.wav(np.concatenate([start, start[:SAMPLE_RATE] * 999]))))
    assert first.reused_tiles == 0
    assert second.reused_tiles == first.tiles - 1 > 0


def keys_of(*messages, **fields):
    """Each message is a role and its parts. Here a file is its own hash, and is audio if it starts with a "~"."""

    def part(value):
        if isinstance(value, str):
            return value
        return MediaPart(Modality.AUDIO if value.startswith(b"~") else Modality.IMAGE, value, Detail.HIGH, "")

    chat = Request(tuple(Message(role, tuple(map(part, parts))) for role, *parts in messages), **fields)
    return routing_keys(chat, [each.data for each in chat.media()])


def test_what_an_items_routing_key_depends_on():
    system, task, done = ("system", "Be brief.", b"logo"), ("user", "Book a room."), ("assistant", "Done.")
    assert keys_of(system, ("user", b"a", b"b")) == [b"logo", b"a", b"b"]
    assert keys_of(("user", b"a"), done, ("user", b"~", b"b"), done, ("tool", b"c")) == [b"a", b"~", b"a", b"a"]
    _, first, beside, second = keys_of(system, task, done, ("tool", b"a", b"b"), done, ("tool", b"c"))
    assert first == second != beside
    assert keys_of(system, task, done, ("tool", "An old screenshot."), done, ("tool", b"d"))[1] == first
    assert keys_of(system, ("user", "Rent a car."), done, ("tool", b"a"))[1] != first
    assert keys_of(system, task, done, ("tool", b"a"), cache_salt="mine")[1] != first
    named = [
        keys_of(("user", str(file), file), prompt_cache_key=key)
        for file, key in [(b"a", "1"), (b"b", "1"), (b"a", "2")]
    ]
    assert named[0] == named[1] != named[2]


async def test_screenshots_meet_the_cache_that_has_the_last_one(tiny_vlm):
    async with (
        running_encoder(tiny_vlm) as one,
        running_encoder(tiny_vlm) as two,
        running_llm(tiny_vlm, encoder=(one, two)) as llm,
        running_gateway(llm.address) as http,
    ):
        for seed in range(8):
            pixels = np.random.default_rng(seed).integers(0, 256, PIXELS.shape, np.uint8)
            fields = {"max_tokens": 1, "prompt_cache_key": str(seed) if seed % 2 else None}
            opening, chat = (body(png(each), **fields) for each in (pixels, edited(pixels)))
            await http.post(CHAT, json=opening)
            if not fields["prompt_cache_key"]:
                chat["messages"][:0] = [*opening["messages"], {"role": "assistant", "content": "Yes."}]
            assert (await http.post(CHAT, json=chat)).json()["media"][-1]["reused_tiles"] == 5
        error = error_of(await http.post(CHAT, json=body("a", prompt_cache_key="k" * 1025)), 400)
    assert error["param"] == "prompt_cache_key"
