"""Overflows and other failures: only their cause ends, and a service that can run nothing exits."""

import asyncio
import dataclasses
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.calls import request
from support.checksum_engine import VOCAB, Harness
from support.pictures import noise
from support.processes import run
from support.sampling import sample
from support.stack import Lockstep, TowerGate, refusal, running_llm
from triptych_encoder.towers.idefics3 import Idefics3Tower
from triptych_llm.request import SamplingParams
from triptych_llm.worker import sampler
from triptych_llm.worker.sampler import LogitsProcessor, SamplerConfig, SamplerState


def three_requests(harness):
    return [harness.add([[token] * 5], 3) for token in (2, 3, 4)]


def fail_steps(monkeypatch, harness, fails):
    """Gives the list of the sizes of the steps that were tried."""
    sizes, real_execute = [], harness.runner.execute

    def execute(inputs):
        sizes.append(len(inputs))
        return torch.empty(1 << 60) if any(map(fails, inputs)) else real_execute(inputs)

    monkeypatch.setattr(harness.runner, "execute", execute)
    return sizes


def test_running_out_of_memory_ends_only_the_request_that_caused_it(monkeypatch):
    harness = Harness(10)
    first, greedy, last = three_requests(harness)
    fail_steps(monkeypatch, harness, lambda each: each.chunk.token_ids == [3] * 5)
    harness.run_until_idle()
    assert "decoder failed" in greedy.error.message and not greedy.got
    assert all(client.got == client.solo for client in (first, last))
    assert harness.pool.num_free == 10


def test_a_device_that_runs_nothing_stops_the_engine_without_trying_every_request(monkeypatch):
    harness = Harness(10)
    three_requests(harness)
    sizes = fail_steps(monkeypatch, harness, lambda each: True)
    with pytest.raises(RuntimeError):
        harness.step()
    assert sizes == [3, 1, 1]


@dataclasses.dataclass
class Faulty(LogitsProcessor):
    stage: str

    @classmethod
    def restrict(cls, processors, logits):
        assert all(each.stage != "restrict" for each in processors)

    def accept(self, token_id, logit):
        assert self.stage != "accept"
        return False


@pytest.mark.parametrize("stage", ["prepare", "restrict", "accept"])
def test_a_failure_in_sampling_ends_only_that_request(stage):
    harness = Harness(10)
    first, faulty, last = three_requests(harness)
    params = SamplingParams(logit_bias={VOCAB + 1: 1} if stage == "prepare" else {})
    config = SamplerConfig(params, logits_processors=[Faulty(stage)])
    harness.engine.worker.add_sequence(faulty.sequence.id, faulty.sequence.layout, config)
    harness.run_until_idle()
    assert faulty.error.http_status == 500
    assert all(client.got == client.solo for client in (first, last))


def test_a_seeded_answer_does_not_change_when_its_step_is_tried_again(monkeypatch):
    def answer(fail_at):
        state = SamplerState(SamplerConfig(SamplingParams(seed=1)))
        tokens = []
        for position in range(8):
            if position == fail_at:
                with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                    patch.setattr(sampler.torch, "searchsorted", lambda *_: 1 / 0)
                    sample(torch.zeros(1, 1000), [state])
            tokens += sample(torch.zeros(1, 1000), [state])
        return tokens

    assert answer(3) == answer(None)


@pytest.mark.parametrize("params", [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 5, "repetition_penalty": 1.1}])
def test_logits_that_are_not_finite_fail_their_own_row(params):
    logits = torch.zeros(5, 1000)
    logits[:, 7] = 50
    logits[1, 900], logits[2, 900], logits[3], logits[4, 900] = torch.nan, torch.inf, -torch.inf, -torch.inf
    states = [SamplerState(SamplerConfig(SamplingParams(**params), top_logprobs=2)) for _ in logits]
    first, *failed, last = sample(logits, states)
    assert first.token_id == last.token_id == 7
    assert all(error.http_status == 500 and "overflowed" in error.message for error in failed)


async def test_an_overflow_spares_the_batch_and_leaves_nothing_in_the_prefix_cache(tiny_llama, tmp_path, monkeypatch):
    prefix, poison = list(range(40, 80)), 99
    folder = shutil.copytree(tiny_llama, tmp_path / "copy")
    for file in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        if "model.embed_tokens.weight" in tensors:
            tensors["model.embed_tokens.weight"][poison] = torch.inf
            save_file(tensors, file)

    def continuing(*token_ids):
        return request(prompt={"token_ids": {"ids": token_ids}})

    async with running_llm(folder, max_num_batched_tokens=64) as llm:
        other_alone = await llm.generate(continuing(30, 31))
        Lockstep(monkeypatch, 2)
        bad = refusal(llm.generate(continuing(*prefix, poison, *prefix)))
        other, error = await asyncio.gather(llm.generate(continuing(30, 31)), bad)
        after = await llm.generate(continuing(*prefix))
        assert await llm.is_idle()
    assert error.http_status == 500 and "decoder overflowed" in error.message
    assert other.tokens == other_alone.tokens
    assert after.finished.usage.prompt_tokens_details.cached_tokens == 0


async def test_embeddings_that_overflow_are_neither_served_nor_cached(tiny_vlm, monkeypatch):
    real_run = Idefics3Tower.run

    def overflowing(tower, tiles, wanted):
        results = real_run(tower, tiles, wanted)
        results[0][-1, -1] = torch.nan
        return results

    async with running_llm(tiny_vlm) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(Idefics3Tower, "run", overflowing)
            error = await refusal(llm.generate(request(noise(0), low=True)))
        gate = TowerGate(monkeypatch, is_open=True)
        await llm.generate(request(noise(0), low=True))
    assert error.http_status == 500 and "encoder overflowed" in error.message
    assert gate.finished == [1]


BREAK_THE_DEVICE = """
import asyncio, logging, pathlib, sys
from support.calls import request
from support.pictures import noise
from support.stack import refusal, running_llm
from triptych_common.telemetry.logs import USAGE_LOGGER
from triptych_encoder.towers.idefics3 import Idefics3Tower
from triptych_llm.worker.model_runner import ModelRunner

def fail(*_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")

async def main():
    async with running_llm(pathlib.Path(sys.argv[1])) as llm:
        setattr(*{"the encoder": (Idefics3Tower, "run"), "the engine": (ModelRunner, "execute")}[sys.argv[2]], fail)
        await refusal(llm.generate(request(noise(0))))
        await asyncio.sleep(60)

logging.basicConfig()
logging.getLogger(USAGE_LOGGER).setLevel("INFO")
asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("part", ["the encoder", "the engine"])
def test_a_service_exits_after_a_fatal_device_error(tiny_vlm, pytestconfig, part):
    result = run([sys.executable, "-c", BREAK_THE_DEVICE, tiny_vlm, part], cwd=pytestconfig.rootpath / "tests")
    assert result.returncode == 1
    assert f"{part} cannot go on" in result.stderr and "illegal memory access" in result.stderr
    assert part == "the encoder" or '"outcome": "unavailable"' in result.stderr
