"""Quantized checkpoints against transformers, over real gRPC."""

import asyncio

import pytest
import torch

from support import media, oracle
from support.calls import read_choices, request
from support.decoders import with_tensors
from support.quantized import DECODER, EVERY_LINEAR, Fp8, quantize
from support.quantized_by_library import compress
from support.ranks import machine
from support.recordings import sound, wav
from support.stack import record_logits_by_tag, running_llm
from triptych_common.errors import StartupError
from triptych_common.models.hub import open_checkpoint

pytestmark = pytest.mark.slow


async def check_answer(folder, oracles_folder, parts, monkeypatch, **settings):
    async with running_llm(folder, **settings) as llm:
        logits = record_logits_by_tag(monkeypatch)
        reply = await llm.generate(request(*parts, sampling={"temperature": 0, "seed": 0}))
    expected = oracle.logits(oracles_folder, oracle.inputs(oracles_folder, media.decoded(parts)), reply.tokens)
    torch.testing.assert_close(torch.stack(logits[0]), expected, atol=1e-3, rtol=0)
    assert reply.tokens == expected.argmax(1).tolist()
    return reply


@pytest.mark.parametrize(
    ("family", "format", "modules"),
    [
        ("qwen2-vl", "awq", DECODER),
        ("qwen2.5-vl", "gptq-act-order", EVERY_LINEAR),
        ("qwen3-vl", "fp8-block", EVERY_LINEAR),
        ("qwen2-audio", "w8a8", EVERY_LINEAR),
        ("mllama", "ct-fp8-channel", DECODER),
        ("mllama", "w4a16", EVERY_LINEAR),
        ("smolvlm", "nvfp4", EVERY_LINEAR),
    ],
    ids=lambda value: {DECODER: "float encoder", EVERY_LINEAR: "quantized encoder"}.get(value),
)
async def test_every_family_with_a_float_or_a_quantized_encoder(tiny, tmp_path, monkeypatch, family, format, modules):
    folder, twin = quantize(tiny(family), tmp_path, format, modules)
    await check_answer(folder, twin, media.prompt(family), monkeypatch)


async def test_whisper_with_a_quantized_encoder_and_decoder(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("triptych_llm.serving.speech.whisper.window_decoder._FALLBACK_TEMPERATURES", (0.0,))
    folder, twin = quantize(tiny("whisper"), tmp_path, "w4a16", EVERY_LINEAR)
    samples = sound(0, 0.9)
    async with running_llm(folder) as llm:
        reply = await llm.transcribe(wav(samples), language="en")
    tokens = [token for segment in reply.segments for token in segment.token_ids]
    assert tokens and tokens[:20] == oracle.whisper_tokens(twin, samples, language="en", max_new_tokens=60)[:20]


@pytest.mark.parametrize(
    ("format", "flag"),
    [(Fp8("weight_scale_inv", block=(8, 4)), "fp8"), ("ct-fp8-channel", "compressed-tensors")],
    ids=["block FP8", "compressed-tensors"],
)
async def test_transformers_reads_the_same_files_alike(tiny, tmp_path, monkeypatch, format, flag):
    """It takes only blocks that divide every matrix."""
    folder, _ = quantize(tiny("qwen2"), tmp_path, format)
    await check_answer(folder, folder, ["Tell me more."], monkeypatch, quantization=flag)


async def test_two_processes_divide_shuffled_groups_between_them(tiny, tmp_path):
    folder, twin = quantize(tiny("qwen2"), tmp_path, "gptq-act-order", EVERY_LINEAR)
    with machine(tmp_path / "ranks", folder, "--served-model-name", "tiny", "--quantization", "gptq_marlin") as ranks:
        await asyncio.to_thread(ranks.wait_until_serving)
        async with ranks.client() as llm:
            (answer,) = (await read_choices(llm.stub.Generate(request("Tell me more.", top_logprobs=1)))).choices
    expected = oracle.logits(twin, oracle.inputs(twin, ["Tell me more."]), list(answer.token_ids)).log_softmax(1).max(1)
    assert list(answer.token_ids) == expected.indices.tolist()
    logprobs = torch.tensor([position.chosen.logprob for position in answer.logprobs])
    torch.testing.assert_close(logprobs, expected.values, atol=1e-3, rtol=0)


@pytest.mark.real_weights
async def test_smollm2_as_compressed_tensors_rounds_it_to_4_bits(tmp_path, monkeypatch):
    source = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    folder = compress(source, tmp_path / "w4a16", num_bits=4, strategy="group", group_size=32, symmetric=False)
    reply = await check_answer(folder, folder, ["What is the capital of France?"], monkeypatch)
    assert "Paris" in reply.text


@pytest.mark.parametrize("layers", ["vision_model.encoder.layers", "text_model.layers"])
async def test_a_service_does_not_start_on_a_damaged_module(tiny, tmp_path, layers):
    scale = f"model.{layers}.1.self_attn.v_proj.weight_scale"
    folder, _ = quantize(tiny("smolvlm"), tmp_path, "w8a8", EVERY_LINEAR)
    with pytest.raises(StartupError, match=f"no tensor {scale}"):
        async with running_llm(with_tensors(folder, tmp_path / "damaged", lambda tensors: tensors.pop(scale))):
            pass
