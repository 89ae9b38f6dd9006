"""Windows that are freed and prefixes that are reused, in real decoders over gRPC."""

import asyncio
import random

import pytest
import torch

from support import oracle
from support.calls import read_choices, request
from support.decoders import cache_spec
from support.families import names
from support.pictures import noise
from support.ranks import machines
from support.stack import Lockstep, record_logits_by_tag, refusal, running_encoder, running_llm
from triptych.v1 import llm_pb2 as pb
from triptych_llm.layers.block_layout import BlockLayout
from triptych_llm.worker.model_runner import ModelRunner

QUESTION = "Say what is in this picture, and then where each thing is, from the left to the right."
SYSTEM = "You are a patient guide in a museum. " * 8


def slow(*families):
    return [pytest.param(family, marks=pytest.mark.slow) for family in families]


HYBRIDS = [
    pytest.param(name, marks=() if name == "qwen3.5" else pytest.mark.slow)
    for name in names("image")
    if name.startswith(("qwen3.5", "gemma"))
]


def of_tokens(token_ids, seed=0, **fields):
    return request(prompt={"token_ids": {"ids": token_ids}}, sampling={"temperature": 0, "seed": seed}, **fields)


def random_tokens(length, seed=0):
    return random.Random(seed).choices(range(40, 200), k=length)


def check_logits(folder, token_ids, reply, logits):
    expected = oracle.logits(folder, {"input_ids": torch.tensor([token_ids])}, reply.tokens)
    torch.testing.assert_close(torch.stack(logits), expected, atol=1e-3, rtol=0)


async def cached_tokens(llm, asked):
    """Those of a request whose answer is the same as with no hit."""

    async def answer(salt):
        call = pb.GenerateRequest(top_logprobs=2, cache_salt=salt)
        call.MergeFrom(asked)
        reply = await read_choices(llm.stub.Generate(call))
        logprobs = [entry.logprob for choice in reply.choices for each in choice.logprobs for entry in each.top]
        return reply.finished.usage.prompt_tokens_details.cached_tokens, torch.tensor(logprobs)

    cached, logprobs = await answer("")
    none, expected = await answer(f"{hash(asked.SerializeToString())}")
    assert len(expected) and not none
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    return cached


async def check_reuse(llm):
    image = noise(0, 200, 150)
    first = request(image, QUESTION, system=SYSTEM, max_tokens=40, return_token_ids=True)
    reply = await llm.generate(first)
    token_ids = reply.accepted.prompt_token_ids
    other = request(image, "Whatever else? " + QUESTION, system=SYSTEM, n=2)
    pairs = zip(token_ids, (await llm.count(other)).token_ids, strict=False)
    common = next(index for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
    assert await cached_tokens(llm, other) > common - 20

    next_turn = request(image, QUESTION, system=SYSTEM)
    next_turn.messages.add(role=pb.ROLE_ASSISTANT, content=[{"text": "Noise."}])
    next_turn.messages.add(role=pb.ROLE_USER, content=[{"text": "Why?"}])
    assert await cached_tokens(llm, next_turn) > len(token_ids) - 24
    system_tokens = (await llm.count(request("?", system=SYSTEM))).usage.prompt_tokens
    assert await cached_tokens(llm, request(noise(1, 90, 90), QUESTION, system=SYSTEM)) > system_tokens - 48 > 48
    assert await llm.is_idle()


@pytest.mark.parametrize("family", HYBRIDS)
async def test_a_next_turn_a_new_question_and_a_system_prompt_are_reused(tiny, family):
    async with running_llm(tiny(family), max_num_batched_tokens=30) as llm:
        await check_reuse(llm)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5", "gemma4-moe"])
async def test_they_are_reused_on_several_ranks(tiny, family, tmp_path):
    async with running_encoder(tiny(family)) as encoder:
        flags = "--encoder", encoder, "--kv-cache-memory", 16 << 20, "--served-model-name", "tiny"
        with machines(tmp_path, tiny(family), 2, *flags) as (first, *_):
            await asyncio.to_thread(first.wait_until_serving)
            async with first.client() as llm:
                await check_reuse(llm)


@pytest.mark.parametrize("family", ["gemma4-text", *slow("gemma3-text", "mistral")])
async def test_a_context_fits_only_because_its_windows_are_freed(tiny, family, monkeypatch):
    folder, spec = tiny(family), cache_spec(tiny(family))
    prompt = random_tokens(700)
    memory = 560 * spec.token_bytes(4)
    async with running_llm(folder, kv_cache_memory=memory, max_num_batched_tokens=40, max_model_len=760) as llm:
        logits = record_logits_by_tag(monkeypatch)
        first = await llm.generate(of_tokens(prompt, max_tokens=30))
        longer = [*prompt, *first.tokens, 50, 51]
        second = await llm.generate(of_tokens(longer, seed=1))
        assert await llm.is_idle()
    assert second.finished.usage.prompt_tokens_details.cached_tokens == 720
    check_logits(folder, prompt, first, logits[0])
    check_logits(folder, longer, second, logits[1])


@pytest.mark.slow
async def test_an_image_that_one_step_cannot_hold_beside_its_prompt_is_refused(tiny):
    folder = tiny("gemma4-moe")
    memory = 20 * BlockLayout(cache_spec(folder)).block_bytes(16, 4)
    async with running_llm(folder, kv_cache_memory=memory, max_num_batched_tokens=8, min_output_tokens=1) as llm:
        asked = request(noise(0, 48, 48), "")
        room = (await llm.info()).max_model_len - (await llm.count(asked)).usage.prompt_tokens
        error = await refusal(llm.generate(request(noise(0, 48, 48), "x" * (room - 2))))
        assert error.code == "context_length_exceeded" and "--kv-cache-memory" in error.message
        assert (await llm.generate(asked)).tokens


async def test_states_share_a_small_memory_and_outlive_a_failed_step(tiny, monkeypatch):
    """There are slots for three of the five sequences. One step fails when it has updated their states."""
    folder, spec = tiny("qwen3.5-text"), cache_spec(tiny("qwen3.5-text"))
    prompts = [random_tokens(30 + 7 * seed, seed) for seed in range(5)]
    memory = 4 * spec.state_bytes + 400 * spec.token_bytes(4)
    async with running_llm(folder, kv_cache_memory=memory, max_model_len=400) as llm:
        logits, lockstep = record_logits_by_tag(monkeypatch), Lockstep(monkeypatch, len(prompts))
        steps = iter(range(10**6))
        execute = ModelRunner.execute
        monkeypatch.setattr(ModelRunner, "execute", lambda *call: (execute(*call), 1 / (next(steps) != 9))[0])
        calls = [of_tokens(prompt, seed, max_tokens=20) for seed, prompt in enumerate(prompts)]
        replies = await asyncio.gather(*map(llm.generate, calls))
        assert await llm.is_idle()
    assert lockstep.widest == 3 and next(steps) > 9
    for seed, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        check_logits(folder, prompt, reply, logits[seed])
