"""How Gemma 3 and Gemma 4 size media: pan and scan, token budgets, frames and windows."""

import json
import random

import pytest
import torch
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from support import media, oracle, pictures
from support.calls import File, request
from support.stack import record_logits, refusal, running_llm
from triptych_common import errors
from triptych_common.media import Detail, Size
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.families import media_processor
from triptych_common.models.families.gemma4 import BUDGETS

CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
PHOTO = Size(640, 480)
CLIP = Size(640, 480, frames=300, duration_s=10.0)


@pytest.fixture
def real(tmp_path):
    """A function from a generation and the flag to a processor with the releases' settings, which are the defaults."""

    def processor(generation, flag=None, **config):
        vision = {"image_size": 896} if generation == 3 else {}
        config |= {"architectures": [f"Gemma{generation}ForConditionalGeneration"], "vision_config": vision}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return media_processor(Checkpoint("real", tmp_path), flag)

    return processor


def ladder(processor, original, detail=Detail.HIGH, **arguments):
    own = processor.for_request(json.dumps(arguments), "")
    sizes = own.sizes(original, detail)
    assert all(processor.allows(original, size) for size in sizes)
    return [own.num_tokens(size) for size in sizes]


def test_gemma3_crops_when_asked_and_a_budget_takes_crops_away(real):
    wide = Size(2000, 500)
    assert ladder(real(3), wide) == [256]
    assert ladder(real(3), wide, do_pan_and_scan=True) == [1280, 1024, 768, 256]
    assert ladder(real(3, {"do_pan_and_scan": True}), PHOTO) == [768, 256]
    assert ladder(real(3, {"do_pan_and_scan": True}), wide, Detail.LOW) == [256]
    assert not real(3).allows(wide, Size(896, 2 * 896, split=True))


def test_gemma4_falls_through_its_budgets_and_then_drops_frames(real):
    assert ladder(real(4), PHOTO) == [266, 130, 63]
    assert ladder(real(4), PHOTO, max_soft_tokens=1120) == [1064, 540, 266, 130, 63]
    assert ladder(real(4), PHOTO, Detail.LOW) == [63]
    assert ladder(real(4), CLIP, max_soft_tokens=1120) == [63 * frames for frames in range(32, 0, -1)]
    assert ladder(real(4), CLIP, videos_kwargs={"max_soft_tokens": 140, "fps": 0.2}) == [260, 126, 63]


@pytest.mark.parametrize(
    ("generation", "flag", "arguments", "message"),
    [
        (3, {"do_pan_and_scan": False}, {"do_pan_and_scan": True}, "must be false"),
        (3, {}, {"images_kwargs": {"pan_and_scan_max_num_crops": 5}}, "at most 4"),
        (4, {"max_soft_tokens": 280}, {"max_soft_tokens": 560}, "at most 280"),
        (4, {}, {"max_soft_tokens": 100}, "70, 140, 280, 560 or 1120"),
        (4, {"max_frames": 8}, {"num_frames": 9}, "ceiling is 8"),
    ],
)
def test_a_request_stays_within_the_flag(real, generation, flag, arguments, message):
    with pytest.raises(errors.InvalidRequest, match=message):
        ladder(real(generation, flag), CLIP, **arguments)


def test_gemma4_sizes_are_transformers_at_the_real_cell(real):
    rng = random.Random(0)
    for budget in BUDGETS:
        processor = real(4, {"max_soft_tokens": budget})
        for width, height in [(1, 1), (5000, 3), (2, 900), *((rng.randint(1, 4000),) * 2 for _ in range(200))]:
            height = rng.choice([height, rng.randint(1, 4000)])
            size = processor.sizes(Size(width, height), Detail.HIGH)[0]
            assert (size.height, size.width) == get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)


def test_gemma3_crops_are_transformers(tiny):
    folder, rng = tiny("gemma3"), random.Random(0)
    server = media_processor(Checkpoint("tiny", folder))
    for _ in range(300):
        original = Size(rng.randint(4, 200), rng.randint(4, 200))
        settings = {
            "pan_and_scan_min_crop_size": rng.randint(4, 60),
            "pan_and_scan_max_num_crops": rng.randint(1, 4),
            "pan_and_scan_min_ratio_to_activate": rng.choice([1.0, 1.2, 2.5]),
        }
        ours = server.for_request(json.dumps(settings | {"do_pan_and_scan": True}), "")
        _, *boxes = ours.boxes(original, ours.sizes(original, Detail.HIGH)[0])
        image = torch.zeros(3, original.height, original.width).numpy()
        crops = oracle.processor(folder).image_processor.pan_and_scan(image, **settings)
        assert [(bottom - top, right - left) for left, top, right, bottom in boxes] == [c.shape[1:] for c in crops]


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("gemma3", CROPS),
        pytest.param("gemma4-moe", {"images_kwargs": {"max_soft_tokens": 280}}, marks=pytest.mark.slow),
        pytest.param("gemma4", {"videos_kwargs": {"max_soft_tokens": 140, "num_frames": 3}}, marks=pytest.mark.slow),
    ],
)
async def test_a_requests_arguments_give_transformers_logits(tiny, monkeypatch, family, arguments):
    folder = tiny(family)
    parts = [pictures.noise(0, 101, 30), "and", *media.items(family)[1:], pictures.noise(1, 40, 91)]
    inputs = oracle.inputs(folder, media.decoded(parts), **arguments)
    assert inputs["input_ids"].numel() > oracle.inputs(folder, media.decoded(parts))["input_ids"].numel()
    call = request(*parts, mm_processor_kwargs=json.dumps(arguments))
    async with running_llm(folder, max_num_batched_tokens=50) as llm:
        logits = record_logits(monkeypatch)
        assert list((await llm.count(call)).token_ids) == inputs["input_ids"][0].tolist()
        reply = await llm.generate(call)
    torch.testing.assert_close(torch.stack(logits), oracle.logits(folder, inputs, reply.tokens), atol=1e-3, rtol=0)


@pytest.mark.slow
async def test_a_long_recording_is_heard_whole_as_several_clips(tiny, monkeypatch):
    folder, parts = tiny("gemma4"), [media.audio(0, 34.567), "What is it?"]
    async with running_llm(folder) as llm:
        logits = record_logits(monkeypatch)
        reply = await llm.generate(request(*parts))
        assert "too short" in (await refusal(llm.generate(request(media.audio(0, 0.01))))).message
    assert reply.finished.usage.prompt_tokens_details.audio_tokens == 750 + 114
    expected = oracle.logits(folder, oracle.inputs(folder, media.decoded(parts)), reply.tokens)
    torch.testing.assert_close(torch.stack(logits), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
async def test_a_size_with_no_audio_encoder_refuses_audio(tiny):
    async with running_llm(tiny("gemma4-moe")) as llm:
        error = await refusal(llm.generate(request(File("audio", b"RIFF"))))
    assert isinstance(error, errors.Unsupported) and "takes text, image and video input, not audio" in error.message


@pytest.mark.slow
async def test_no_part_of_a_system_message_is_lost_though_the_template_reads_only_the_first(tiny):
    call = request("Hello", system="Be brief.")
    call.messages[0].content.add(text=" Be kind.")
    async with running_llm(tiny("gemma3")) as llm:
        counted = await llm.count(call)
    assert "Be brief. Be kind.\n\nHello" in oracle.tokenizer(tiny("gemma3")).decode(list(counted.token_ids))
