import random
from collections import Counter

import pytest
import torch
import transformers

from triptych_llm.request import SamplingParams
from triptych_llm.worker.sampler import SamplerConfig, SamplerState, sample, weights


def state_of(config=None, **params):
    return SamplerState(SamplerConfig(SamplingParams(**params), **config or {}))


def sample_ids(logits, states):
    return [token.token_id for token in sample(logits, states)]


def transformers_probabilities(logits, settings):
    steps = [transformers.TemperatureLogitsWarper(settings.temperature)]
    steps += [transformers.TopKLogitsWarper(settings.top_k)] if settings.top_k > 0 else []
    steps += [transformers.TopPLogitsWarper(settings.top_p), transformers.MinPLogitsWarper(settings.min_p)]
    return transformers.LogitsProcessorList(steps)(None, logits[None].double()).softmax(-1)[0].float()


@pytest.mark.parametrize("seed", range(10))
def test_filters_match_transformers_in_a_mixed_batch(seed):
    rng = random.Random(seed)
    logits = torch.randn(8, 6000, generator=torch.Generator().manual_seed(seed)) * rng.choice((0.5, 4))
    settings = [
        SamplingParams(
            temperature=rng.choice((0.3, 1.0, 2.0)),
            top_k=rng.choice((-1, 0, 1, 40, 700, 10**6)),
            top_p=rng.choice((0.0, 0.3, 0.9, 1.0)),
            min_p=rng.choice((0.0, 0.0, 0.05, 1.0)),
        )
        for _ in logits
    ]
    result = weights(logits, settings)
    expected = torch.stack([transformers_probabilities(*pair) for pair in zip(logits, settings, strict=True)])
    torch.testing.assert_close(result / result.sum(1, keepdim=True), expected, atol=1e-6, rtol=1e-4)


def test_draws_follow_the_distribution():
    probabilities = torch.tensor([0.0, 0.5, 0.0, 0.3, 0.2, 0.0])
    states = [state_of(seed=seed) for seed in range(4000)]
    counts = Counter(sample_ids(probabilities.log().repeat(4000, 1), states))
    assert counts.keys() == {1, 3, 4}
    assert all(counts[token] / 4000 == pytest.approx(float(probabilities[token]), abs=0.03) for token in counts)


def test_a_seeded_draw_ignores_its_neighbours():
    logits = torch.randn(3, 500, generator=torch.Generator().manual_seed(0))

    def draws(rows, seed):
        settings = [SamplingParams(seed=seed, top_p=0.9), SamplingParams(temperature=0), SamplingParams(top_k=3)][:rows]
        states = [SamplerState(SamplerConfig(each)) for each in settings]
        return [sample_ids(logits[:rows].clone(), states)[0] for _ in range(20)]

    assert draws(1, 7) == draws(3, 7) != draws(1, -7)


def test_penalties():
    config = {"prompt_token_ids": [0, 1], "min_tokens": 4, "stop_token_ids": [5]}
    state = state_of(config, repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25)
    logits = torch.tensor([4.0, -4, 4, 4, 4, 4])
    for token_id in (2, 2, 3):
        state.accept(token_id, logits[None], 0)
    state.prepare(logits)
    state.postpone_end(logits)
    assert logits.tolist() == [2, -8, 1, 1.25, 4, -torch.inf]


@pytest.mark.parametrize("temperature", [1e-300, 1e-5, 1e300])
def test_extreme_temperatures_never_give_a_banned_token(temperature):
    states = [state_of({"min_tokens": 1, "stop_token_ids": [2]}, temperature=temperature, seed=i) for i in range(50)]
    assert set(sample_ids(torch.tensor([30.0, 20, 90]).repeat(50, 1), states)) <= {0, 1}


def test_defaults_come_from_the_generation_config():
    config = {"temperature": 0.7, "top_k": 20, "top_p": None, "repetition_penalty": 1.05}
    assert SamplingParams.from_generation_config(config) == SamplingParams(
        temperature=0.7, top_k=20, repetition_penalty=1.05
    )
    assert SamplingParams.from_generation_config(config | {"do_sample": False}).temperature == 0
