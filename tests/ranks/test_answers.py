"""Several ranks answer as one does, over real gRPC and torch.distributed."""

import asyncio
import contextlib
import re

import httpx
import pytest
import torch

from support import media
from support.adapters import lora_modules, write_adapter
from support.calls import eventually, read_choices, request
from support.checkpoints import write_text_model
from support.decoders import cache_spec
from support.processes import free_ports
from support.quantized import quantize
from support.ranks import machines
from support.recordings import sound, wav
from support.stack import running_encoder, running_llm

pytestmark = pytest.mark.slow

KV_TOKENS = 512
ANSWER_TOKENS = 100


@contextlib.asynccontextmanager
async def one_and_several(folder, scratch, *flags, size=2, kv_tokens=KV_TOKENS, lockstep=0, **settings):
    """The same service on one rank and on `size`. The second has a small cache, and steps of 23 tokens."""
    spec = cache_spec(folder)
    rank_bytes = kv_tokens * spec.token_bytes(4) // min(size, spec.heads.kv)
    flags = [*flags, "--kv-cache-memory", rank_bytes, "--min-output-tokens", 8]
    if not (folder / "normalizer.json").exists():
        flags += ["--max-num-batched-tokens", 23]
    async with contextlib.AsyncExitStack() as stack:
        if (folder / "preprocessor_config.json").exists():
            shared = {name: value for name, value in settings.items() if name == "lora_modules"}
            settings["encoder"] = (await stack.enter_async_context(running_encoder(folder, **shared)),)
            flags += ["--encoder", *settings["encoder"]]
        flags += ["--served-model-name", "tiny"]
        first, *_ = stack.enter_context(machines(scratch, folder, size, *flags, lockstep=lockstep))
        await asyncio.to_thread(first.wait_until_serving)
        several = await stack.enter_async_context(first.client())
        info = await several.info()
        assert info.kv_cache.total_blocks == kv_tokens // 16 or spec.recurrent_layers  # States take a part.
        one = await stack.enter_async_context(running_llm(folder, max_model_len=info.max_model_len, **settings))
        yield one, several


async def ask(llm, parts, **fields):
    return await read_choices(llm.stub.Generate(request(*parts, top_logprobs=2, **fields)))


async def ask_in_order(llm, batch, **fields):
    """For a service in lockstep, where only the order of arrival decides who shares a step and who is preempted."""
    calls = []
    for parts in batch:
        await eventually(lambda: llm.has_requests(len(calls)))
        calls.append(asyncio.create_task(ask(llm, parts, **fields)))
    return await asyncio.gather(*calls)


def check_same(reply, expected):
    def logprobs(each):
        positions = [*each.prompt_logprobs, *(position for choice in each.choices for position in choice.logprobs)]
        return torch.tensor([entry.logprob for position in positions for entry in (position.chosen, *position.top)])

    assert reply.finished.usage.prompt_tokens == expected.finished.usage.prompt_tokens
    assert [each.token_ids for each in reply.choices] == [each.token_ids for each in expected.choices]
    assert len(logprobs(reply))
    torch.testing.assert_close(logprobs(reply), logprobs(expected), atol=1e-3, rtol=0)


async def counter(port, name):
    async with httpx.AsyncClient(trust_env=False) as http:
        page = (await http.get(f"http://127.0.0.1:{port}/metrics")).text
    return sum(map(float, re.findall(rf"\ntriptych:{name}_total\S* (\S+)", page)))


@pytest.mark.parametrize("family", ["smolvlm", "qwen2-vl", "qwen3-vl", "qwen2-audio", "mllama"])
async def test_chunks_scores_a_prefix_hit_and_a_mixed_batch_with_preemption(tiny, tmp_path, family):
    parts = media.prompt(family)
    batch = [parts, *([media.items(family, seed)[0], "And this?"] for seed in (3, 5, 7)), ["Only text."]]
    (port,) = free_ports(1)
    async with one_and_several(tiny(family), tmp_path, "--metrics-port", port, lockstep=len(batch)) as (one, several):
        replies = await ask_in_order(several, batch, max_tokens=ANSWER_TOKENS)
        for reply, each in zip(replies, batch, strict=True):
            check_same(reply, await ask(one, each, max_tokens=ANSWER_TOKENS))
        assert await counter(port, "num_preemptions")

        check_same(*[await ask(llm, parts, prompt_logprobs=2, n=2) for llm in (several, one)])
        hit, expected = [await ask(llm, [*parts, " And why?"]) for llm in (several, one)]
        check_same(hit, expected)
        assert hit.finished.usage.prompt_tokens_details.cached_tokens and await several.is_idle()


async def test_drafts_with_recurrent_state(tiny, tmp_path):
    """The answer is of single letters, so that a prediction of it has the same tokens."""
    family = "qwen3.5"
    (port,) = free_ports(1)
    fields = {
        "parts": media.prompt(family),
        "max_tokens": 80,
        "sampling": {"seed": 1, "allowed_token_ids": range(70, 90)},
    }
    async with one_and_several(tiny(family), tmp_path, "--metrics-port", port, kv_tokens=2048) as (_, several):
        (plain,) = (await ask(several, **fields)).choices
        (drafted,) = (await ask(several, prediction=plain.text[:37] + "##" + plain.text[39:], **fields)).choices
        computed, accepted = [await counter(port, f"spec_decode_num_{kind}_tokens") for kind in ("draft", "accepted")]
    assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs) and computed > accepted > 0


async def test_whisper(tiny, tmp_path):
    """With this seed, the random model ends its windows early."""
    recordings = [wav(sound(seed, 0.9)) for seed in (0, 1)]
    async with one_and_several(tiny("whisper"), tmp_path, kv_tokens=4096) as services:
        expected, transcripts = [
            await asyncio.gather(
                *(llm.transcribe(each, temperature=1, seed=4, word_times="WORD_TIMES_ALIGNED") for each in recordings)
            )
            for llm in services
        ]
    for got, wanted in zip(transcripts, expected, strict=True):
        assert got.segments and [each.text for each in got.segments] == [each.text for each in wanted.segments]
        assert got.segments[0].words and [each.words for each in got.segments] == [e.words for e in wanted.segments]
        assert [each.avg_logprob for each in got.segments] == pytest.approx(
            [each.avg_logprob for each in wanted.segments], abs=1e-3
        )


@pytest.mark.parametrize("format", ["fp8-block", "awq", "gptq-act-order"])
async def test_a_quantized_checkpoint(tiny, tmp_path, format):
    folder = quantize(tiny("qwen2-vl"), tmp_path, format).folder
    async with one_and_several(folder, tmp_path) as (one, several):
        check_same(*[await ask(llm, media.prompt("qwen2-vl"), prompt_logprobs=2) for llm in (several, one)])


@pytest.mark.parametrize(("family", "format"), [("mllama", None), ("qwen2-vl", "w4a16")])
async def test_adapters_and_the_base_in_one_batch(tiny, tmp_path, family, format):
    folder = quantize(tiny(family), tmp_path, format).folder if format else tiny(family)
    folders = {
        "all": write_adapter(tiny(family), tmp_path / "all", part="both"),
        "ends": write_adapter(tiny(family), tmp_path / "ends", seed=1, target_modules=["embed_tokens", "lm_head"]),
    }
    flags = ["--enable-lora", "--lora-modules", *(f"{name}={each}" for name, each in folders.items())]
    questions = [{"parts": media.prompt(family), "model": name, "prompt_logprobs": 2} for name in ("tiny", *folders)]
    options = {"lora_modules": lora_modules(**folders), "lockstep": len(questions)}
    async with one_and_several(folder, tmp_path, *flags, **options) as (one, several):
        replies = await asyncio.gather(*(ask(several, **each) for each in questions))
        for reply, each in zip(replies, questions, strict=True):
            check_same(reply, await ask(one, **each))
    assert len({reply.choices[0].logprobs[0].chosen.logprob for reply in replies}) == len(questions)


async def test_three_ranks_repeat_a_kv_head_and_give_the_same_bits_in_any_batch(tmp_path):
    folder = write_text_model(tmp_path / "model", "qwen2", num_key_value_heads=1)
    prompts = [[f"Prompt number {number}. " * (1 + number)] for number in range(4)]
    flag = "--no-enable-prefix-caching"
    async with one_and_several(folder, tmp_path, flag, size=3, lockstep=len(prompts)) as (one, several):
        together = await asyncio.gather(*(ask(several, each) for each in prompts))
        for reply, each in zip(together, prompts, strict=True):
            check_same(reply, await ask(one, each))
            assert reply.choices[0].logprobs == (await ask(several, each)).choices[0].logprobs
