import random
from collections import Counter

import pytest
import torch
import transformers

from support.sampling import sample, sampler_for
from triptych_kernels.sampling.drawing import draw_by_blocks, draw_in_order, weights
from triptych_kernels.sampling.masks import rule_out
from triptych_llm.request import SamplingParams
from triptych_llm.worker.sampler import SamplerConfig, SamplerState, draw_rows
from triptych_llm.worker.token_limits import AllowedTokensLogitsProcessor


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
    result = weights(logits, draw_rows([SamplerState(SamplerConfig(each)) for each in settings], [1.0] * 8))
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
        state.accept(token_id)
    batch = logits.repeat(3, 1)
    sample(batch, [state_of(), state, state_of({"prompt_token_ids": [3, 6]}, repetition_penalty=4, logit_bias={0: 1})])
    assert batch.tolist() == [logits.tolist(), [2, -8, 1, 1.25, 4, -torch.inf], [5, -4, 4, 1, 4, 4]]


def test_drawing_by_blocks_gives_the_tokens_of_drawing_in_order():
    kept = torch.rand(300, 1300) * (torch.rand(300, 1300) < 0.01)
    kept[:, 700] = 1
    quantiles = torch.rand(300, 1, dtype=torch.float64)
    quantiles[:20], quantiles[20:40] = 1, 2**-53
    assert torch.equal(draw_by_blocks(kept, quantiles), draw_in_order(kept, quantiles))


def mixed_states(vocab_size):
    rng = random.Random(0)
    configs = [
        SamplerConfig(
            SamplingParams(
                temperature=rng.choice((0, 0.7, 3)),
                top_k=rng.choice((0, 20, 700)),
                top_p=rng.choice((0.8, 1)),
                repetition_penalty=rng.choice((1, 1.5)),
                frequency_penalty=rng.choice((0, 1)),
                logit_bias=rng.choice(({}, {3: 20.0})),
                seed=seed,
            ),
            prompt_token_ids=rng.choices(range(vocab_size + 8), k=900),
            min_tokens=rng.choice((0, 3)),
            stop_token_ids=[3, 4],
            top_logprobs=rng.choice((None, 0, 3)),
            logits_processors=rng.choice(([], [AllowedTokensLogitsProcessor(range(3, rng.choice((5, 50))))])),
        )
        for seed in range(64)
    ]
    return list(map(SamplerState, configs))


@pytest.mark.gpu
def test_a_card_samples_what_the_cpu_does():
    on_cpu, on_card = mixed_states(5001), mixed_states(5001)
    for logits in 3 * torch.randn(5, 64, 5001):
        for actual, expected in zip(sample(logits.cuda(), on_card), sample(logits, on_cpu), strict=True):
            assert actual.token_id == expected.token_id
            torch.testing.assert_close(torch.tensor(actual.logprobs), torch.tensor(expected.logprobs))


@pytest.mark.gpu
def test_a_batch_with_qwens_defaults_waits_for_the_card_only_when_it_is_collected():
    config = {"prompt_token_ids": range(500), "top_logprobs": 2, "min_tokens": 9, "stop_token_ids": [5]}
    qwen = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05, "logit_bias": {7: 1}}
    states = [state_of(config, **qwen) if row % 3 else state_of(temperature=0) for row in range(256)]
    logits = torch.randn(256, 152064, device="cuda")
    sampler = sampler_for(logits)
    sampler.launch(logits.clone(), states).collect()
    torch.cuda.set_sync_debug_mode("error")
    try:
        draw = sampler.launch(logits, states)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [each.token_id for each in draw.collect()] == draw.token_ids.tolist()


@pytest.mark.gpu
def test_a_card_unpacks_masks_as_the_cpu_does():
    packed = torch.randint(256, (3, 50), dtype=torch.uint8).numpy()
    on_card, on_cpu = (torch.zeros(3, 397, device=device) for device in ("cuda", "cpu"))
    rule_out(on_card, packed)
    rule_out(on_cpu, packed)
    assert torch.equal(on_card.cpu(), on_cpu)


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
