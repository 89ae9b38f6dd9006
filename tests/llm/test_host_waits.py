"""Where the host would wait for a card, as the meta device shows."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from triptych_kernels.reference import ReferenceKernels
from triptych_llm.request import SamplingParams
from triptych_llm.worker.sampler import Sampler, SamplerConfig, SamplerState
from triptych_llm.worker.token_limits import (
    AllowedTokensLogitsProcessor,
    BadWords,
    BadWordsLogitsProcessor,
    TokenSpellings,
)

META = torch.device("meta")
VOCAB = 152064
QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


class Traffic(TorchDispatchMode):
    """Counts operations and uploads. It fails any that would wait; to read a meta tensor's values fails anyway."""

    num_operations = 0
    uploaded_bytes = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if any(each.is_meta for each in filter(torch.is_tensor, tree_leaves(result))):
            self.num_operations += 1
            for each in filter(torch.is_tensor, tree_leaves(arguments)):
                if each.is_cpu and each.ndim:
                    assert (options or {}).get("non_blocking"), f"{operation} waits for its upload"
                    self.uploaded_bytes += each.nbytes
        return result


@pytest.fixture(params=["reference", "triton"])
def kernels(request, monkeypatch):
    if request.param == "reference":
        return ReferenceKernels(META, torch.float16)
    triton = pytest.importorskip("triton")
    from triptych_kernels.cuda.backend import TritonKernels

    monkeypatch.setattr(triton.runtime.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    return TritonKernels(META, torch.bfloat16)


def second_step(kernels, configs):
    sampler, states = Sampler(kernels), list(map(SamplerState, configs))
    for token_id in (5, 6):
        with Traffic() as traffic:
            sampler.launch(torch.empty(len(states), VOCAB, device=META), states)
        for state in states:
            state.accept(token_id)
    return traffic


def test_sampling_uploads_no_history_and_its_operations_do_not_depend_on_the_batch(kernels):
    config = SamplerConfig(SamplingParams(**QWEN), range(1000))
    few, many = (second_step(kernels, [config] * count) for count in (2, 256))
    assert few.num_operations == many.num_operations and many.uploaded_bytes <= 256 * 128


def test_no_option_makes_the_sampler_wait(kernels):
    words = BadWords(["a"], TokenSpellings(lambda token_id: bytes([token_id]), 256))
    options = [
        {"top_logprobs": 2},
        {"logits_processors": [AllowedTokensLogitsProcessor([5, 6])], "min_tokens": 9, "stop_token_ids": [5]},
        {"logits_processors": [BadWordsLogitsProcessor(words)]},
    ]
    params = [SamplingParams(**QWEN, logit_bias={7: 1}), SamplingParams(temperature=0, frequency_penalty=1)]
    if kernels.name == "triton":  # torch must ask whether the nucleus is a wide one.
        params.append(SamplingParams(top_p=0.9))
    configs = [SamplerConfig(each, [1, 2], **option) for each in params for option in options]
    few, many = (second_step(kernels, configs * count) for count in (2, 20))
    assert few.num_operations == many.num_operations


def test_penalties_on_the_device_follow_sequences_that_come_grow_and_pause(monkeypatch):
    monkeypatch.setattr("triptych_llm.worker.penalties._LEAST_ROOM", 2)
    monkeypatch.setattr("triptych_llm.worker.penalties._LEAST_CAPACITY", 8)
    rng = np.random.default_rng(0)
    params = SamplingParams(temperature=3, repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, seed=0)
    sampler = Sampler(ReferenceKernels(torch.device("cpu"), torch.float32))
    counts = {}
    for step in range(120):
        if step % 9 == 0:
            counts[SamplerState(SamplerConfig(params, rng.integers(70, size=step % 7).tolist()))] = torch.zeros(64)
        states = [each for each in list(counts)[-5:] if rng.random() < 0.7]
        logits = torch.from_numpy(rng.normal(size=(len(states), 64))).float()
        before = logits.clone()
        results = sampler.launch(logits, states).collect()
        for state, actual, own, result in zip(states, logits, before, results, strict=True):
            sampled = counts[state]
            is_seen = (sampled > 0) | torch.tensor([each in state.config.prompt_token_ids for each in range(64)])
            repeated = torch.where(is_seen, torch.where(own > 0, own / 2, own * 2), own)
            torch.testing.assert_close(actual, repeated - 0.5 * (sampled > 0) - 0.25 * sampled)
            sampled[result.token_id] += 1
