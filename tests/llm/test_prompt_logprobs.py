"""The log probabilities of a prompt's own tokens, over gRPC and against transformers."""

import asyncio
import random

import grpc
import pytest
import torch

from support import media, oracle
from support.backends import assert_close, make_kernels
from support.calls import read_choices, request
from support.checksum_engine import VOCAB, Harness, next_token
from support.decoders import cache_spec, load_decoder
from support.media import CHAT_FAMILIES
from support.stack import Lockstep, refusal, running_llm
from triptych.v1 import llm_pb2 as pb
from triptych.v1 import llm_pb2_grpc
from triptych_common.errors import InvalidRequest
from triptych_llm.models.llama import Llama
from triptych_llm.request import SamplingParams
from triptych_llm.worker import model_runner
from triptych_llm.worker.layout import Layout
from triptych_llm.worker.prompt_scorer import ROWS_AT_ONCE, score_tokens
from triptych_llm.worker.protocol import PromptToken, SchedulerOutput, SequenceChunk
from triptych_llm.worker.sampler import SamplerConfig
from triptych_llm.worker.worker import Worker

FAMILIES = [each if each == "smolvlm" else pytest.param(each, marks=pytest.mark.slow) for each in CHAT_FAMILIES]


async def scored(llm, *parts, top=3, **fields):
    return await read_choices(llm.stub.Generate(request(*parts, prompt_logprobs=top, **fields)))


def check_scores(folder, parts, positions, top=3):
    inputs = oracle.inputs(folder, media.decoded(parts))
    token_ids = inputs["input_ids"][0].tolist()
    config = oracle.model(folder).config
    placeholders = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "audio", "video")}
    assert [each.chosen.token_id for each in positions] == token_ids
    for position, row in zip(positions, [None, *oracle.logits(folder, inputs).log_softmax(1)], strict=False):
        chosen = position.chosen
        if row is None or chosen.token_id in placeholders:
            assert not chosen.rank and not position.top
            continue
        entries = [chosen, *position.top]
        got = torch.tensor([entry.logprob for entry in entries])
        torch.testing.assert_close(got, row[[entry.token_id for entry in entries]], atol=1e-3, rtol=0)
        torch.testing.assert_close(got[1:], row.topk(top).values, atol=1e-3, rtol=0)
        assert (row > chosen.logprob + 1e-3).sum() < chosen.rank <= (row > chosen.logprob - 1e-3).sum()
        assert [entry.rank for entry in position.top] == list(range(1, top + 1))


@pytest.mark.parametrize("family", FAMILIES)
async def test_chunked_prefill_a_cached_prefix_and_several_choices(tiny, family):
    folder = tiny(family)
    parts = media.prompt(family)
    async with running_llm(folder, max_num_batched_tokens=23, max_model_len=1024) as llm:
        cold = await scored(llm, *parts, n=3)
        plain = await read_choices(llm.stub.Generate(request(*parts, n=3)))
        warm = await scored(llm, *parts, n=3, top=0)
        assert await llm.is_idle()
    check_scores(folder, parts, cold.prompt_logprobs)
    check_scores(folder, parts, warm.prompt_logprobs, top=0)
    assert [each.token_ids for each in cold.choices] == [each.token_ids for each in plain.choices]
    assert not plain.prompt_logprobs and not any(each.logprobs for each in cold.choices)
    cached = [reply.finished.usage.prompt_tokens_details.cached_tokens for reply in (cold, warm, plain)]
    assert cached[0] == 0 <= cached[1] < cached[2] and bool(cached[1]) == (family == "mllama")  # Its embeddings.
    plain.finished.usage.prompt_tokens_details.cached_tokens = 0
    assert cold.finished.usage == plain.finished.usage


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_mixed_batch_with_preemption(tiny, family, monkeypatch):
    """The cache holds the three prompts, but not their answers."""
    folder = tiny(family)
    spec = cache_spec(folder)
    prompts = [["Only text."], media.prompt(family), [media.items(family, seed=3)[0], "And this?"]]
    blocks = 1
    for parts in prompts:
        inputs = oracle.inputs(folder, media.decoded(parts))
        cross_embeddings = 17 * int(inputs.get("aspect_ratio_mask", torch.zeros(1)).sum())
        blocks += -(-cross_embeddings // (32 * spec.cross_packing)) + -(-inputs["input_ids"].numel() // 32)
    async with running_llm(folder, kv_cache_memory=blocks * 32 * spec.token_bytes(4), block_size=32) as llm:
        lockstep = Lockstep(monkeypatch, len(prompts))
        calls = (scored(llm, *parts, top=top, max_tokens=70) for parts, top in zip(prompts, (None, 2, 5), strict=True))
        plain, first, second = await asyncio.gather(*calls)
    assert lockstep.widest == 3 and lockstep.preemptions and not plain.prompt_logprobs
    check_scores(folder, prompts[1], first.prompt_logprobs, top=2)
    check_scores(folder, prompts[2], second.prompt_logprobs, top=5)


def test_each_token_is_scored_once_whenever_its_sequence_is_preempted():
    preempted_midway = 0
    for seed in range(12):
        rng = random.Random(seed)
        harness = Harness(12, max_tokens=rng.choice((4, 7)), prefix_caching=rng.random() < 0.7)
        prefix = rng.choices(range(2, VOCAB), k=9)
        clients = []
        for _ in range(4):
            prompt = prefix + rng.choices(range(2, VOCAB), k=rng.randint(0, 15))
            client = harness.add([prompt], rng.randint(1, 20), forks=rng.randint(0, 1))
            client.sequence.unscored = list(range(1, len(prompt)))
            clients.append((client, prompt))
        while harness.step():
            preempted_midway += sum(bool(each.prompt_scores and each.unscored) for each in harness.scheduler.waiting)
        for client, prompt in clients:
            listed = {index: list(score.token_ids) for index, score in client.sequence.prompt_scores.items()}
            assert listed == {index: [prompt[index], next_token(prompt[:index])] for index in range(1, len(prompt))}
            assert all(each.got == each.solo for each in client.family)
    assert preempted_midway


async def test_a_prompt_is_scored_without_an_answer(tiny_llama):
    async with running_llm(tiny_llama) as llm:
        reply = await scored(llm, "the 猫 sat", max_tokens=0, n=2, top_logprobs=1, return_prompt_text=True)
        (only,) = (await scored(llm, prompt={"token_ids": {"ids": [40]}}, max_tokens=0)).prompt_logprobs
        metrics = (await llm.stub.Metrics(pb.LlmServiceMetricsRequest())).text
        error = await refusal(scored(llm, "a", top=21))
        assert await llm.is_idle()
    check_scores(tiny_llama, ["the 猫 sat"], reply.prompt_logprobs)
    assert b"".join(each.chosen.text for each in reply.prompt_logprobs).decode() == reply.accepted.prompt_text
    assert reply.choices == [pb.Delta(index=index, finish_reason=pb.FINISH_REASON_LENGTH) for index in range(2)]
    assert reply.finished.usage == reply.accepted.usage
    assert next(line for line in metrics.splitlines() if line.startswith("generation_tokens_total")).endswith(" 0.0")
    assert (only.chosen.token_id, only.chosen.rank) == (40, 0)
    assert (type(error), error.param) == (InvalidRequest, "prompt_logprobs")


async def test_a_long_prompt_takes_few_rows_of_logits_at_once_and_comes_in_small_events(tiny_llama, monkeypatch):
    rows = []
    real_logits = Llama.logits

    def counted_logits(self, hidden, adapters):
        rows.append(len(hidden))
        return real_logits(self, hidden, adapters)

    prompt = {"token_ids": {"ids": random.Random(0).choices(range(30, 300), k=400)}}
    async with running_llm(tiny_llama) as llm:
        monkeypatch.setattr(Llama, "logits", counted_logits)
        async with grpc.aio.insecure_channel(llm.address, [("grpc.max_receive_message_length", 32_000)]) as channel:
            call = llm_pb2_grpc.LlmServiceStub(channel).Generate(request(prompt=prompt, prompt_logprobs=20))
            positions = (await read_choices(call)).prompt_logprobs
    assert len(positions) == 400 and sum(each.ByteSize() for each in positions) > 4 * 32_000
    assert max(rows) == ROWS_AT_ONCE and sum(rows) == 399 + 8


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error_but_an_impossible_token_is_not(value):
    logits = torch.zeros(40, 9)
    logits[0, 3] = -torch.inf
    first, *_ = score_tokens(torch.clone, logits, [3] * 40, 0)
    assert (first.rank, first.logprobs[0]) == (9, -9999)
    logits[39, 0] = value
    assert "overflowed" in score_tokens(torch.clone, logits, [3] * 40, 0).message


@pytest.mark.parametrize(
    "backend",
    [pytest.param("interpreted-float32", marks=pytest.mark.slow), pytest.param("gpu-float32", marks=pytest.mark.gpu)],
)
def test_steps_of_single_tokens_are_scored_from_a_cuda_graph(tiny_llama, monkeypatch, backend):
    """Three sequences are padded to four. With no GPU, a recording is the work itself."""
    kernels = make_kernels(backend)
    recorded = []
    record = model_runner.CudaRecorder() if kernels.device.type == "cuda" else lambda work: work
    monkeypatch.setattr(model_runner, "CudaRecorder", lambda: lambda work: recorded.append(work) or record(work))
    worker = Worker(model_runner.ModelRunner(load_decoder(tiny_llama, kernels), 3, 16, cuda_graphs=True))
    prompts = torch.arange(30, 42).view(3, 4)
    expected = [oracle.logits(tiny_llama, {"input_ids": prompt[None]}).log_softmax(1) for prompt in prompts]
    for number in range(3):
        worker.add_sequence(number, Layout(), SamplerConfig(SamplingParams(temperature=0)))
    for start in range(3):
        chunks = [
            SequenceChunk(number, start, [ids[start]], [number], not number, [PromptToken(start + 1, ids[start + 1])])
            for number, ids in enumerate(prompts.tolist())
        ]
        worker.launch(SchedulerOutput(chunks))
        output = worker.sample()
        got = torch.tensor([output.scored[number][0].logprobs[0] for number in range(3)])
        wanted = [rows[start, prompt[start + 1]] for rows, prompt in zip(expected, prompts, strict=True)]
        assert_close(got, torch.stack(wanted), kernels.dtype, slack=5)
        assert output.sampled[0][0].token_id == expected[0][start].argmax()
    assert len(recorded) == 1
