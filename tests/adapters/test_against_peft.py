"""What each name answers over gRPC and REST, against peft."""

import asyncio
import itertools

import pytest
import torch

from support import media, oracle
from support.adapters import lora_modules, oracle_with, write_adapter
from support.calls import read_choices, request
from support.pictures import noise
from support.quantized import quantize
from support.recordings import sound, wav
from support.rest import CHAT, body, running_gateway
from support.stack import Lockstep, record_logits_by_tag, running_llm
from support.whisper import record_windows
from triptych_llm.scheduler.scheduler import Scheduler
from triptych_llm.serving.speech.whisper import window_decoder

TEXT = ["Tell me, at some length and with care, how the cat came to sit on the mat by the door."]


def peft_logits(base, folder, parts, tokens):
    with oracle_with(base, folder):
        return oracle.logits(base, oracle.inputs(base, media.decoded(parts)), tokens)


async def ask_together(llm, parts, names, monkeypatch):
    """Each name's reply with its logits. All are in the engine before its first step."""
    with monkeypatch.context() as patch:
        logits = record_logits_by_tag(patch)
        Lockstep(patch, len(names))
        calls = [request(*parts, model=name, sampling={"temperature": 0, "seed": n}) for n, name in enumerate(names)]
        replies = await asyncio.gather(*map(llm.generate, calls))
    return {name: (replies[n], torch.stack(logits[n])) for n, name in enumerate(names)}


def check(answers, base, folders, parts):
    for name, (reply, logits) in answers.items():
        assert reply.accepted.model == name
        expected = peft_logits(base, folders.get(name), parts, reply.tokens)
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
    for (_, one), (_, other) in itertools.combinations(answers.values(), 2):
        assert (one[0] - other[0]).abs().max() > 0.01  # Or the wrong adapter would pass.


def cached_tokens(reply):
    return reply.finished.usage.prompt_tokens_details.cached_tokens


@pytest.fixture
def adapters_in_steps(monkeypatch):
    """The set of adapters of each step, with 0 for the base."""
    steps = []
    real_schedule = Scheduler.schedule

    def schedule(scheduler):
        step = real_schedule(scheduler)
        steps.append({chunk.adapter for chunk in step.chunks})
        return step

    monkeypatch.setattr(Scheduler, "schedule", schedule)
    return steps


@pytest.mark.parametrize(("max_loras", "widest"), [(None, 3), (1, 2)])
async def test_names_share_steps_and_no_blocks(
    tiny_llama, sql, poems, max_loras, widest, adapters_in_steps, monkeypatch
):
    folders = {"sql": sql, "poems": poems}
    names = ["tiny", *folders]
    async with running_llm(tiny_llama, lora_modules=lora_modules(**folders), max_loras=max_loras) as llm:
        alone = [await llm.generate(request(*TEXT, model=name)) for name in names]
        together = await ask_together(llm, TEXT, names, monkeypatch)
    check(together, tiny_llama, folders, TEXT)
    assert max(map(len, adapters_in_steps)) == widest
    for first, (second, _) in zip(alone, together.values(), strict=True):
        assert first.tokens == second.tokens
        assert 0 == cached_tokens(first) < cached_tokens(second)


async def test_rest_routes_give_pefts_tokens_and_probabilities(tiny_llama, poems):
    prompt = oracle.inputs(tiny_llama, TEXT)["input_ids"][0].tolist()
    greedy = {"model": "poems", "temperature": 0}
    scoring = greedy | {"prompt": prompt, "max_tokens": 1, "echo": True, "logprobs": 0}
    async with (
        running_llm(tiny_llama, lora_modules=lora_modules(poems=poems)) as llm,
        running_gateway(llm.address) as http,
    ):
        chat = await http.post(CHAT, json=body(*TEXT, model="poems", n=2, logprobs=True, return_token_ids=True))
        scored = await http.post("/v1/completions", json=scoring)
        response = await http.post("/v1/responses", json=greedy | {"input": TEXT[0], "max_output_tokens": 16})
        (over_grpc,) = (
            await read_choices(llm.stub.Generate(request(*TEXT, model="poems", max_tokens=16, ignore_eos=False)))
        ).choices
    for choice in chat.json()["choices"]:
        best = peft_logits(tiny_llama, poems, TEXT, choice["token_ids"]).log_softmax(1).max(1)
        assert choice["token_ids"] == best.indices.tolist() == over_grpc.token_ids[:8]
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        assert logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
    expected = peft_logits(tiny_llama, poems, TEXT, ()).log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
    assert scored.json()["choices"][0]["logprobs"]["token_logprobs"][1:-1] == pytest.approx(expected.tolist(), abs=1e-3)
    assert response.json()["output"][0]["content"][0]["text"] == over_grpc.text


def of_each_part(base, parent):
    parts = ("decoder", "tower", "both")
    return {part: write_adapter(base, parent / part, seed, part) for seed, part in enumerate(parts)}


def running_with_encoder(base, folders, **settings):
    modules = {"lora_modules": lora_modules(**folders)}
    return running_llm(base, encoder_settings=modules, **modules, **settings)


async def test_an_image_is_encoded_again_only_for_an_adapter_of_the_tower(tiny_vlm, tmp_path):
    folders = of_each_part(tiny_vlm, tmp_path)
    parts = [noise(0), *TEXT]
    names = ["tiny", *folders, "tower"]
    async with running_with_encoder(tiny_vlm, folders) as llm, running_gateway(llm.address) as http:
        chats = (body(*parts, model=name, logprobs=True, return_token_ids=True) for name in names)
        replies = [(await http.post(CHAT, json=chat)).json() for chat in chats]
    assert [reply["media"][0]["cache"] for reply in replies] == ["miss", "embedding", "miss", "miss", "kv"]
    for name, reply in zip(names, replies, strict=True):
        (choice,) = reply["choices"]
        best = peft_logits(tiny_vlm, folders.get(name), parts, choice["token_ids"]).log_softmax(1).max(1)
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        assert logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", media.CHAT_FAMILIES)
async def test_every_family_with_its_media(tiny, family, tmp_path, monkeypatch):
    base = tiny(family)
    folders = of_each_part(base, tmp_path)
    parts = media.prompt(family)
    async with running_with_encoder(base, folders, max_loras=2, max_num_batched_tokens=61, max_model_len=1024) as llm:
        answers = await ask_together(llm, parts, ["tiny", *folders], monkeypatch)
    check(answers, base, folders, parts)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["awq", "gptq-act-order", "fp8-block", "w4a16"])
async def test_a_quantized_base(tiny_llama, sql, poems, format, tmp_path, monkeypatch):
    base = quantize(tiny_llama, tmp_path, format)
    folders = {"sql": sql, "poems": poems}
    async with running_llm(base.folder, lora_modules=lora_modules(**folders)) as llm:
        answers = await ask_together(llm, TEXT, ["tiny", *folders], monkeypatch)
    check(answers, base.twin, folders, TEXT)


@pytest.mark.slow
async def test_transcription(tiny, tmp_path, usage_log, monkeypatch):
    base = tiny("whisper")
    folders = of_each_part(base, tmp_path)
    samples = sound(0, 0.9)
    windows = record_windows(monkeypatch)
    monkeypatch.setattr(window_decoder, "_FALLBACK_TEMPERATURES", (0.0,))
    names = ["tiny", *folders]
    async with running_with_encoder(base, folders) as llm, running_gateway(llm.address) as http:
        transcripts = [await llm.transcribe(wav(samples), model=name) for name in names]
        form = {"data": {"model": "both"}, "files": {"file": ("a.wav", wav(samples))}}
        over_rest = await http.post("/v1/audio/transcriptions", **form)
    assert over_rest.json()["text"] == transcripts[-1].finished.text
    assert [line.get("adapter") for line in usage_log()] == [None, *folders, "both"]
    config = oracle.model(base).generation_config
    for name, (rules, logits) in zip([*names, "both"], windows.items(), strict=True):
        language = config.lang_to_id[f"<|{rules.language}|>"]
        tokens = [config.decoder_start_token_id, language, config.task_to_id["transcribe"], *rules.tokens]
        with oracle_with(base, folders.get(name)):
            expected = oracle.whisper_logits(base, samples, tokens)[2:]
        torch.testing.assert_close(torch.stack(logits), expected[: len(logits)], atol=1e-3, rtol=0)
