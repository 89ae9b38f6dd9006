"""The real checkpoints against transformers in float32, through both services."""

import io

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from support import media, oracle, recordings
from support.calls import File, request
from support.pictures import CAT, COFFEE, ROOT, saved
from support.stack import record_logits, running_llm
from support.whisper import record_windows
from triptych_common.models.hub import open_checkpoint
from triptych_common.settings import DEFAULT_MODEL

pytestmark = pytest.mark.real_weights

DESCRIBE = "Describe this image in detail."


@pytest.fixture(autouse=True)
def no_oracle_is_kept():
    yield
    oracle.model.cache_clear()


async def check(llm, folder, monkeypatch, parts, low=False, **fields):
    model_inputs = oracle.inputs(folder, media.decoded(parts), 512 if low else None)
    message = request(*parts, low=low, **{"max_tokens": 16} | fields)
    assert list((await llm.count(message)).token_ids) == model_inputs["input_ids"][0].tolist()
    logits = record_logits(monkeypatch)
    reply = await llm.generate(message)
    expected = oracle.logits(folder, model_inputs, reply.tokens)
    torch.testing.assert_close(torch.stack(logits), expected, atol=1e-3, rtol=0)
    assert reply.tokens == expected.argmax(1).tolist()
    return reply


@pytest.mark.parametrize(
    ("image", "low", "tiles", "word"),
    [(CAT, True, 1, "cat"), pytest.param(COFFEE, False, 13, "cup", marks=pytest.mark.slow)],
    ids=["one tile", "13 tiles"],
)
async def test_smolvlm(monkeypatch, image, low, tiles, word):
    folder = open_checkpoint(DEFAULT_MODEL).folder
    async with running_llm(folder) as llm:
        reply = await check(llm, folder, monkeypatch, [image, DESCRIBE], low)
    assert reply.finished.usage.prompt_tokens_details.image_tokens == 64 * tiles
    assert word in reply.text


async def test_smollm2(monkeypatch):
    folder = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    async with running_llm(folder) as llm:
        reply = await check(llm, folder, monkeypatch, ["In 2024, what was the capital of France?"])
    assert "Paris" in reply.text


@pytest.mark.slow
async def test_smolvlm2_on_a_video(monkeypatch):
    """A second of a cat, and then a second of a cup of coffee."""
    folder = open_checkpoint("HuggingFaceTB/SmolVLM2-256M-Video-Instruct").folder
    frames = np.stack([Image.open(io.BytesIO(file)).resize((320, 240)) for file in (CAT, COFFEE)]).repeat(5, 0)
    clip = recordings.encoded("matroska", recordings.video_track(frames, "ffv1", 5, "bgr0"))
    parts = [File("video", clip, oracle.Video(frames, 5)), "Describe this video."]
    async with running_llm(folder) as llm:
        reply = await check(llm, folder, monkeypatch, parts, max_tokens=48, ignore_eos=False)
    assert reply.finished.usage.prompt_tokens_details.video_tokens == 2 * 64
    assert "cat" in reply.text and "coffee" in reply.text


@pytest.mark.slow
async def test_granite_docling_answers_with_its_tags(monkeypatch):
    folder = open_checkpoint("ibm-granite/granite-docling-258M").folder
    page = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(page).text((40, 60), "The harbor opens at nine.", "black", ImageFont.load_default(28))
    parts = [saved(page), "Convert this page to docling."]
    async with running_llm(folder) as llm:
        reply = await check(llm, folder, monkeypatch, parts, low=True, max_tokens=32, ignore_eos=False)
        for typed in ("<formula>", "Identify element at: <loc_247><loc_482><loc_252><loc_486>"):  # As on its card.
            expected = oracle.inputs(folder, [typed])["input_ids"][0].tolist()
            assert list((await llm.count(request(typed))).token_ids) == expected
    assert reply.text == oracle.tokenizer(folder).decode(reply.tokens).removesuffix("<|end_of_text|>")
    assert reply.text.startswith("<doctag>") and "the harbor opens at nine." in reply.text.lower()


@pytest.mark.slow
async def test_whisper_large_v3_turbo(monkeypatch):
    """It has 128 mel bins and one more language than the smaller ones, which moves every timestamp's token."""
    folder, clip = open_checkpoint("openai/whisper-large-v3-turbo").folder, ROOT / "examples" / "jfk.flac"
    with av.open(clip) as file:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)]).astype(np.float32) / 32768
    windows = record_windows(monkeypatch)
    async with running_llm(folder, kv_cache_memory=256 << 20) as llm:
        transcript = await llm.transcribe(clip.read_bytes())
    (logits,) = windows.values()
    assert transcript.finished.language == "en" and "ask not what your country" in transcript.finished.text
    assert 10 < transcript.segments[-1].end_s <= 11
    opening = oracle.tokenizer(folder).convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>"])
    tokens = [token for segment in transcript.segments for token in segment.token_ids]
    expected = oracle.whisper_logits(folder, samples, [*opening, *tokens])[len(opening) - 1 :]
    torch.testing.assert_close(torch.stack(logits[: len(expected)]), expected, atol=1e-3, rtol=0)
