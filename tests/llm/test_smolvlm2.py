"""SmolVLM2's video: which frames it sees, and the text around them. The tiny one takes 1 a second, up to 12."""

import io
import json
import random

import numpy as np
import pytest
import torch
from num2words import num2words
from PIL import Image

from support import media, oracle, pictures, recordings
from support.calls import File, request
from support.decoders import open_folder
from support.stack import record_logits, refusal, running_encoder, running_llm
from triptych_common import errors
from triptych_common.media import Detail, Size
from triptych_common.models.families import media_processor
from triptych_common.models.families.number_words import in_words

LONG = media.video(0, 24, 16, frames=100, fps=4)  # Its first and last second are left out.


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("smolvlm2")


def as_json(**fields):
    return {name: json.dumps(value) for name, value in fields.items()}


async def check(llm, folder, logits, item, fields, **processor_kwargs):
    """Gives the item's report. `fields` are the request's, and transformers gets the rest."""
    logits.clear()
    call = request(item, "What happens?", max_tokens=2, **fields)
    inputs = oracle.inputs(folder, [item.decoded, "What happens?"], **processor_kwargs)
    assert list((await llm.count(call)).token_ids) == inputs["input_ids"][0].tolist()
    reply = await llm.generate(call)
    torch.testing.assert_close(torch.stack(logits), oracle.logits(folder, inputs, reply.tokens), atol=1e-3, rtol=0)
    return reply.finished.media[0]


def test_numbers_are_written_as_num2words_writes_them():
    for number in (*range(1, 1300), *random.Random(0).sample(range(10**7), 200), 100_000, 1_000_001, 2_000_100):
        assert in_words(number) == num2words(number)


def test_frames_and_text_are_the_processors_for_any_video(folder):
    rng, theirs, own = random.Random(0), oracle.processor(folder), media_processor(open_folder(folder)[0])
    for _ in range(400):
        rate = rng.choice((0.5, 1, 3, 12.5, 24, 24000 / 1001, 30, 30000 / 1001, 60))
        total = max(1, round(rate * rng.choice((rng.uniform(0, 20), rng.randint(1, 90), rng.uniform(0, 5000)))))
        settings = {"fps": rng.choice((0.1, 0.5, 1, 2, 7)), "num_frames": rng.choice((1, 12, 64, 130))}
        metadata = oracle.VideoMetadata(total_num_frames=total, fps=rate, duration=total / rate)
        metadata.frames_indices = theirs.video_processor.sample_frames(metadata, **settings)
        original = Size(64, 48, total, total * (1 / rate))
        processor = own.with_flags(settings, {})
        size, *fallbacks = processor.sizes(original, Detail.HIGH)
        assert processor.frame_indices(original, size) == metadata.frames_indices.tolist()
        text = processor.expansion(original, size).text.replace("<image>", "<image>" * processor.tokens_per_tile)
        assert text == theirs.replace_video_token({"video_metadata": [metadata]}, 0)
        assert all(processor.allows(original, each) for each in (size, *fallbacks))


async def test_settings_detail_and_budgets(folder, monkeypatch):
    """All of them have one file, so no cache may take one choice of frames for another."""
    async with running_llm(folder) as llm:
        logits = record_logits(monkeypatch)
        report = await check(llm, folder, logits, LONG, {})
        assert (report.size.frames, report.size.width, report.size.height, report.tokens) == (12, 32, 32, 12 * 16)
        smaller = {"size": {"longest_edge": 20}}
        for settings in ({"fps": 2}, {"fps": 0.2}, {"num_frames": 5}, smaller):  # The first also gives 12 frames.
            await check(llm, folder, logits, LONG, as_json(mm_processor_kwargs=settings), **settings)
        await check(llm, folder, logits, LONG, as_json(mm_processor_kwargs={"videos_kwargs": smaller}), **smaller)
        await check(llm, folder, logits, LONG, as_json(media_io_kwargs={"video": {"fps": 0.3}}), fps=0.3)
        await check(llm, folder, logits, LONG, {"low": True}, num_frames=8)
        assert (await check(llm, folder, logits, LONG, {"max_mm_tokens": 100}, num_frames=6)).downsized

        short = media.video(1, 24, 16, frames=9, fps=4)
        for fields in (
            as_json(mm_processor_kwargs={"do_sample_frames": False}),
            as_json(media_io_kwargs={"video": {"num_frames": 9}}),
        ):
            assert (await check(llm, folder, logits, short, fields, fps=4)).size.frames == 9

        assert "at least 16" in (await refusal(llm.generate(request(LONG, max_mm_tokens=15)))).message
        for settings in (
            {"num_frames": 13},
            {"do_sample_frames": False},
            {"videos_kwargs": {"size": {"longest_edge": 97}}},
        ):
            error = await refusal(llm.generate(request(LONG, **as_json(mm_processor_kwargs=settings))))
            assert isinstance(error, errors.InvalidRequest) and "ceiling" in error.message


@pytest.mark.slow
@pytest.mark.parametrize(("count", "fps"), [(1, 1), (3, 1), (5, 0.25), (7, 3), (31, 1)])
async def test_a_list_of_frames_is_a_video_at_its_own_rate(folder, monkeypatch, count, fps):
    files = [pictures.saved(Image.fromarray(frame), "JPEG") for frame in recordings.clip_frames(0, frames=count)]
    frames = np.stack([Image.open(io.BytesIO(file)) for file in files])
    item = File("video", b"".join(files), oracle.Video(frames, fps))
    fields = as_json(media_io_kwargs={"video": {"fps": fps}}) if fps != 1 else {}
    async with running_llm(folder) as llm:
        report = await check(llm, folder, record_logits(monkeypatch), item, fields, fps=fps)
    assert report.size.frames == min(count, 12)


@pytest.mark.slow
async def test_an_encoder_with_a_lower_ceiling_says_so(folder):
    async with (
        running_encoder(folder) as encoder,
        running_llm(folder, encoder=(encoder,), mm_processor_kwargs={"num_frames": 20}) as llm,
    ):
        assert isinstance(await refusal(llm.generate(request(LONG))), errors.ModelMismatch)
