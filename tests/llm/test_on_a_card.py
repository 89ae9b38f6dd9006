"""Both services on a CUDA card, over real gRPC."""

import asyncio
import gc

import pytest
import torch
import transformers
from packaging.version import Version

from support import documents, media, oracle
from support.adapters import lora_modules, write_adapter
from support.calls import File, request
from support.embeddings import stored_embeddings
from support.families import names
from support.quantized import quantize
from support.recordings import sound, wav
from support.stack import record_logits_by_tag, running_encoder, running_llm
from triptych_kernels import selection
from triptych_llm.serving.speech.whisper import window_decoder
from triptych_llm.worker.cuda_graphs import CudaRecorder

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def memory_of_earlier_tests_released():
    """A service counts all that its process has reserved as its own."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def prompt_of(family):
    """transformers 5.17 treats some families' videos otherwise than later releases, which are the oracle."""
    is_old = Version(transformers.__version__) < Version("5.27")
    without = "video" if is_old and family.startswith(("qwen2.5", "qwen3", "smolvlm2")) else None
    return [part for part in media.prompt(family) if media.modality(part) != without]


def on_card(folder, dtype, **settings):
    shared = {"device": "cuda", "dtype": dtype}
    return running_llm(folder, shared, **shared, **settings)


@pytest.mark.parametrize("family", names())
async def test_a_mixed_batch_gives_transformers_logits(tiny, family, monkeypatch):
    folder = tiny(family)
    prompts = [["Only text."], prompt_of(family), [*media.items(family, seed=3)[:1], "And this?"]]
    calls = [request(*parts, sampling={"temperature": 0, "seed": seed}) for seed, parts in enumerate(prompts)]
    async with on_card(folder, "float32", max_num_batched_tokens=64, max_num_seqs=4) as llm:
        logits = record_logits_by_tag(monkeypatch)
        replies = await asyncio.gather(*map(llm.generate, calls))
    for seed, (parts, reply) in enumerate(zip(prompts, replies, strict=True)):
        expected = oracle.logits(folder, oracle.inputs(folder, media.decoded(parts)), reply.tokens)
        torch.testing.assert_close(torch.stack(logits[seed]), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3.5-moe", "gemma4"])
async def test_no_request_waits_for_a_kernel_to_compile_or_a_graph_to_be_recorded(tiny, family, monkeypatch, caplog):
    triton = pytest.importorskip("triton")
    prompts = [media.prompt(family), *(["7" * length] for length in (1, 30, 700, 1500, *range(40, 80)))]
    late = []
    async with on_card(tiny(family), "bfloat16") as llm:
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **about: late.append(about["repr"]))
        monkeypatch.setattr(CudaRecorder, "__call__", lambda _, work: late.append("a graph") or work)
        for parts in prompts[:5]:
            await llm.generate(request(*parts))
        await asyncio.gather(*(llm.generate(request(*parts, max_tokens=40)) for parts in prompts))
    assert not late and "cannot be recorded" not in caplog.text


@pytest.mark.parametrize("family", ["qwen2-vl", "mllama", "qwen3.5"])
async def test_a_card_that_is_too_old_for_triton_sizes_its_cache_and_answers(tiny, family, monkeypatch, caplog):
    monkeypatch.setattr(selection, "AMPERE", (99, 0))
    caplog.set_level("INFO", "triptych_llm")
    folder, parts = tiny(family), prompt_of(family)
    async with on_card(folder, "float16", kv_cache_memory=None, gpu_memory_utilization=0.15) as llm:
        logits = record_logits_by_tag(monkeypatch)
        reply = await llm.generate(request(*parts, sampling={"temperature": 0, "seed": 0}))
    expected = oracle.logits(folder, oracle.inputs(folder, media.decoded(parts)), reply.tokens)
    torch.testing.assert_close(torch.stack(logits[0]), expected, atol=0.1, rtol=0)
    assert "reference kernels" in caplog.text


@pytest.mark.parametrize("family", ["qwen2-vl", "mllama", "qwen3.5"])
async def test_overlapping_steps_changes_no_answer(tiny, family):
    sampling = {"seed": 1, "top_p": 0.9, "repetition_penalty": 1.3}
    answers = []
    for overlaps in (False, True):
        async with on_card(tiny(family), "float32", async_scheduling=overlaps) as llm:
            answers.append((await llm.generate(request(*prompt_of(family), sampling=sampling, max_tokens=60))).tokens)
    assert answers[0] == answers[1]


async def test_a_transcript_is_the_cpus(tiny, monkeypatch):
    monkeypatch.setattr(window_decoder, "_FALLBACK_TEMPERATURES", (0.0,))
    recording = wav(sound(0, 0.9))
    async with running_llm(tiny("whisper")) as on_cpu, on_card(tiny("whisper"), "float32") as llm:
        replies = [await each.transcribe(recording, word_times="WORD_TIMES_ALIGNED") for each in (on_cpu, llm)]
    expected, actual = [[word for segment in reply.segments for word in segment.words] for reply in replies]
    assert expected and [each.text for each in actual] == [each.text for each in expected]
    assert [each.end_s for each in actual] == pytest.approx([each.end_s for each in expected], abs=0.1)


async def test_an_adapter_on_a_quantized_base_answers_as_on_the_cpu(tiny_llama, tmp_path):
    base = quantize(tiny_llama, tmp_path / "base", "awq").folder
    modules = {"lora_modules": lora_modules(tuned=write_adapter(tiny_llama, tmp_path / "tuned"))}
    calls = [request("Why?", model=name, sampling={"seed": 1, "top_k": 5}, max_tokens=20) for name in ("tiny", "tuned")]
    async with running_llm(base, **modules) as on_cpu, on_card(base, "float32", **modules) as llm:
        expected, actual = [await asyncio.gather(*map(each.generate, calls)) for each in (on_cpu, llm)]
    assert [each.tokens for each in actual] == [each.tokens for each in expected]
    assert actual[0].tokens != actual[1].tokens


@pytest.mark.parametrize("family", ["smolvlm", "qwen3-vl", "mllama"])
async def test_a_pdf_and_a_cpus_embeddings_of_it_give_the_same_logits(tiny, family, monkeypatch):
    pdf = File("document", documents.pdf("one", "two"))
    async with running_encoder(tiny(family)) as on_cpu:
        stored = await stored_embeddings(on_cpu, pdf, pages=(1, 2))
    async with on_card(tiny(family), "float32") as llm:
        logits = record_logits_by_tag(monkeypatch)
        for seed, part in enumerate((pdf, stored)):
            await llm.generate(request(part, "Well?", sampling={"temperature": 0, "seed": seed}, max_tokens=1))
    torch.testing.assert_close(logits[0][0], logits[1][0], atol=2e-3, rtol=0)
