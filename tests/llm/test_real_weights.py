"""The real checkpoints against transformers in float32, through both services."""

import pytest
import torch

from support import oracle
from support.calls import request
from support.pictures import CAT, COFFEE
from support.stack import record_logits, running_llm
from triptych_common.models.hub import open_checkpoint
from triptych_common.settings import DEFAULT_MODEL

pytestmark = pytest.mark.real_weights

DESCRIBE = "Describe this image in detail."


async def check(llm, folder, monkeypatch, parts, low=False):
    model_inputs = oracle.inputs(folder, parts, 512 if low else None)
    message = request(*parts, low=low, max_tokens=16)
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
