"""Drafts on each backend: the sampler's side, and whole tiny models in the engine. No gRPC, so these run on a card."""

import random
from unittest.mock import Mock

import pytest
import torch

from support import oracle
from support.backends import assert_close, backends, make_kernels
from support.checksum_engine import NoText
from support.decoders import TOKENS, load_decoder
from support.guessers import BoldGuesser
from support.sampling import sample, sampler_for
from triptych_llm.engine.core import EngineCore
from triptych_llm.engine.detokenizer import Detokenizer
from triptych_llm.engine.sequence_state import SequenceState
from triptych_llm.engine.stop_checker import StopChecker
from triptych_llm.request import SamplingParams, Stopping
from triptych_llm.scheduler.scheduler import Scheduler, SchedulerConfig
from triptych_llm.worker import verification
from triptych_llm.worker.draft_costs import measure_draft_costs
from triptych_llm.worker.layout import Layout
from triptych_llm.worker.model_runner import ModelRunner
from triptych_llm.worker.sampler import SamplerConfig, SamplerState
from triptych_llm.worker.token_limits import AllowedTokensLogitsProcessor
from triptych_llm.worker.worker import Worker

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
PLAIN = [
    SamplerConfig(SamplingParams(temperature=0)),
    SamplerConfig(SamplingParams(seed=1)),
    SamplerConfig(SamplingParams(seed=2, temperature=0.7, top_k=5, top_p=0.9)),
]


def with_history():
    return [
        SamplerConfig(SamplingParams(seed=3, frequency_penalty=1, presence_penalty=1, repetition_penalty=1.5), [1, 2]),
        SamplerConfig(SamplingParams(temperature=0), min_tokens=9, stop_token_ids=range(6), top_logprobs=2),
        SamplerConfig(SamplingParams(seed=4), logits_processors=[AllowedTokensLogitsProcessor(range(3, 8))]),
    ]


@DEVICES
def test_verifying_gives_the_tokens_of_sampling_one_by_one(device):
    rng = random.Random(0)
    configs = [*PLAIN, *with_history()]
    logits = torch.randn(len(configs), 80, 12, generator=torch.Generator().manual_seed(0)).to(device)
    states = list(map(SamplerState, configs))
    expected = list(zip(*(sample(each.clone(), states) for each in logits.unbind(1)), strict=True))

    states = list(map(SamplerState, configs))
    sampler = sampler_for(logits)
    got = [[] for _ in configs]
    for _ in range(10):
        right = [wanted[len(own) :][: rng.randrange(7)] for wanted, own in zip(expected, got, strict=True)]
        drafts = [[token.token_id ^ (rng.random() < 0.2) for token in tokens] for tokens in right]
        rows = [
            all_rows[len(own) :][: 1 + len(draft)] for all_rows, own, draft in zip(logits, got, drafts, strict=True)
        ]
        results = verification.verify(sampler, torch.cat(rows), states, drafts)
        for own, draft, tokens in zip(got, drafts, results, strict=True):
            *accepted, last = (token.token_id for token in tokens)
            assert accepted == draft[: len(accepted)] and [last] != draft[len(accepted) :][:1]
            own += tokens
    assert all(own == list(wanted[: len(own)]) and len(own) > 15 for own, wanted in zip(got, expected, strict=True))


@DEVICES
def test_plain_drafts_are_verified_at_once(device):
    logits = 100 * torch.eye(20, device=device).repeat(len(PLAIN), 1)
    sampler = sampler_for(logits)
    sampler.kernels = Mock(wraps=sampler.kernels)
    results = verification.verify(sampler, logits, list(map(SamplerState, PLAIN)), [list(range(19))] * len(PLAIN))
    assert list(map(len, results)) == [20] * len(PLAIN) and sampler.kernels.choose.call_count == 2


def generate(runner, prompts, answers=None):
    """Each prompt's tokens, and its drafter, which partly guesses its answer."""
    size = runner.block_layout.size(runner.block_size, runner.total_blocks, runner.total_states, 64)
    core = EngineCore(Scheduler(SchedulerConfig(size, len(prompts))), Worker(runner))
    outputs = {}
    drafters = []
    for number, prompt in enumerate(prompts):
        sampler = SamplerConfig(SamplingParams(temperature=0), top_logprobs=0)
        checker = StopChecker(Stopping(), frozenset(), 24)
        sequence = SequenceState(prompt, [], Layout(), sampler, Detokenizer(NoText(), ()), checker)
        if answers:
            answer = [token.token_id for token in answers[number]]
            drafters.append(BoldGuesser(answer, len(prompt), accuracy=0.8, seed=number, most=5))
            sequence.draft_with(drafters[-1])
        outputs[sequence] = []
        core.add(sequence)
    while core.step(lambda emitted: [outputs[sequence].append(token) for sequence, token in emitted]):
        pass
    return list(outputs.values()), drafters


@pytest.mark.parametrize("family", ["llama", "qwen3.5-text", "gemma4-text"])
@pytest.mark.parametrize("backend", [each for each in backends(slow="cpu") if "interpreted" not in str(each)])
def test_a_model_verifies_drafts(tiny, backend, family):
    """A card's rounding may change a token, so each answer is compared with what transformers makes of that answer."""
    kernels = make_kernels(backend)
    runner = ModelRunner(load_decoder(tiny(family), kernels), 64, 16, cuda_graphs=True, frees_windows=True)
    costs = measure_draft_costs(runner, max_seqs=2, max_batched_tokens=64)
    assert costs.by_rows[1] == 1 and costs.by_rows == sorted(costs.by_rows) and costs.surcharge >= 0
    prompts = [TOKENS, TOKENS[5:14]]
    answers, drafters = generate(runner, prompts, generate(runner, prompts)[0])
    for prompt, answer in zip(prompts, answers, strict=True):
        token_ids = [token.token_id for token in answer]
        expected = oracle.logits(tiny(family), {"input_ids": torch.tensor([prompt])}, token_ids).log_softmax(1)
        logprobs = torch.tensor([token.logprobs[0].logprob for token in answer])
        assert_close(logprobs, expected[range(24), token_ids], kernels.dtype, slack=10)
    assert any(each.num_rejected for each in drafters)
    assert any(each.num_accepted for each in drafters) or kernels.dtype != torch.float32
