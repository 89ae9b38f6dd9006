"""What InternVL, LLaVA, LLaVA-OneVision and Mistral 3 do beyond the checks that every family gets."""

import json
import math

import pytest
import torch

from support import media, oracle, pictures
from support.calls import request
from support.decoders import open_folder
from support.stack import record_logits, refusal, running_llm
from triptych.v1 import common_pb2
from triptych_common.errors import InvalidRequest, MediaBudgetExceeded
from triptych_common.media import Detail, Size
from triptych_common.models.families import media_processor

slow = pytest.mark.slow
PHOTO = pictures.noise(0, 150, 110)
CLIP = media.video(0, frames=48, fps=4)


def processor_of(folder, **flags):
    return media_processor(open_folder(folder)[0], flags)


@slow
@pytest.mark.parametrize(
    ("family", "item", "arguments"),
    [
        ("internvl", PHOTO, {"max_patches": 2}),
        ("internvl", pictures.noise(0, 40, 40), {"images_kwargs": {"min_patches": 3}}),
        ("internvl", PHOTO, {"crop_to_patches": False}),
        ("internvl", CLIP, {"num_frames": 5}),
        ("llava-onevision", CLIP, {"num_frames": 5}),
        ("mistral3", PHOTO, {"size": {"longest_edge": 70}}),
    ],
    ids=range(6),
)
async def test_arguments_do_as_in_transformers(tiny, monkeypatch, family, item, arguments):
    folder, parts = tiny(family), [item, "What is it?"]
    inputs = oracle.inputs(folder, media.decoded(parts), **arguments)
    async with running_llm(folder) as llm:
        logits = record_logits(monkeypatch)
        call = request(*parts, mm_processor_kwargs=json.dumps(arguments))
        counted, usual = await llm.count(call), await llm.count(request(*parts))
        reply = await llm.generate(call)
    assert list(counted.token_ids) == inputs["input_ids"][0].tolist() != list(usual.token_ids)
    torch.testing.assert_close(torch.stack(logits), oracle.logits(folder, inputs, reply.tokens), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "flags", "arguments", "cause"),
    [
        ("internvl", {}, {"max_patches": 7}, "max_patches must be at most 6"),
        ("internvl", {"max_patches": 2}, {"min_patches": 3}, "min_patches must be at most 2"),
        ("internvl", {"crop_to_patches": False}, {"crop_to_patches": True}, "crop_to_patches must be false"),
        ("internvl", {}, {"num_frames": 33}, "asks for 33 frames of a video, but this server's ceiling is 32"),
        ("llava-onevision", {}, {"do_sample_frames": False}, "asks for 100 frames"),
        ("llava", {}, {"size": 3}, "takes no arguments"),
        ("mistral3", {"size": {"longest_edge": 64}}, {"size": {"longest_edge": 65}}, "must be at most 64"),
    ],
)
def test_ceilings(tiny, family, flags, arguments, cause):
    with pytest.raises(InvalidRequest, match=cause):
        processor = processor_of(tiny(family), **flags).for_request(json.dumps(arguments), "")
        processor.sizes(Size(64, 64, 100, 4.0), Detail.HIGH)


@pytest.mark.parametrize("family", ["internvl", "llava", "llava-onevision", "mistral3"])
def test_every_fallback_is_cheaper_and_is_allowed(tiny, family):
    processor = processor_of(tiny(family))
    originals = [Size(1, 1), Size(1920, 1080), Size(100_000, 1), Size(300, 60_000), Size(47, 131)]
    for original in [*originals, *([Size(64, 48, 900, 30.0)] if "video" in processor.modalities else [])]:
        high, low = (processor.sizes(original, detail) for detail in (Detail.HIGH, Detail.LOW))
        for sizes in (high, low):
            counts = [*map(processor.num_tokens, sizes)]
            assert counts == sorted(set(counts), reverse=True) and counts[-1] >= processor.min_embeddings
            assert all(processor.allows(original, size) for size in sizes)
            assert max(max(size.sides) for size in sizes) <= 8192
        assert processor.num_tokens(low[0]) <= processor.num_tokens(high[0])
        assert not processor.allows(original, Size(200_000, 200_000, original.frames, original.duration_s))


@slow
@pytest.mark.parametrize(("family", "least"), [("internvl", 9), ("llava-onevision", 26), ("mistral3", 1)])
async def test_a_budget_reaches_the_smallest_size(tiny, family, least):
    async with running_llm(tiny(family)) as llm:
        (report,) = (await llm.generate(request(PHOTO, max_mm_tokens=least))).finished.media
        assert (report.tokens, report.downsized) == (least, True)
        error = await refusal(llm.generate(request(PHOTO, PHOTO, max_mm_tokens=2 * least - 1)))
    assert isinstance(error, MediaBudgetExceeded)


@slow
async def test_onevision_crops_only_a_single_image_and_reports_in_the_order_sent(tiny, monkeypatch):
    folder, parts = tiny("llava-onevision"), [CLIP, "Compare.", PHOTO]
    async with running_llm(folder) as llm:
        logits = record_logits(monkeypatch)
        reply, counted = await llm.generate(request(*parts)), await llm.count(request(*parts))
        several = await llm.count(request(PHOTO, PHOTO))
    expected = oracle.logits(folder, oracle.inputs(folder, media.decoded(parts)), reply.tokens)
    torch.testing.assert_close(torch.stack(logits), expected, atol=1e-3, rtol=0)
    for video, image in (reply.finished.media, counted.media):
        assert (video.modality, video.tokens) == (common_pb2.MODALITY_VIDEO, 24 * 9 + 1)
        assert image.tokens > 26 and math.prod((image.size.width, image.size.height)) == 9 * 42**2
    assert [item.tokens for item in several.media] == [26, 26]


@slow
async def test_llava_starts_with_one_first_token_unless_told_not_to(tiny):
    folder = tiny("llava")
    first = oracle.tokenizer(folder).bos_token_id
    template = "{{ bos_token }}" + json.loads((folder / "chat_template.json").read_text())["chat_template"]
    async with running_llm(folder) as llm:
        usual = (await llm.count(request(PHOTO, "Hello"))).token_ids
        without = (await llm.count(request(PHOTO, "Hello", add_special_tokens=False))).token_ids
    async with running_llm(folder, chat_template=template) as llm:
        written = (await llm.count(request(PHOTO, "Hello"))).token_ids
    assert list(usual) == [first, *without] and first not in without and list(written).count(first) == 1
