"""The speeds that /v1/capacity predicts, against loads that run on a clock which only steps advance."""

import itertools
import random
from collections import deque
from statistics import fmean
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from support.calls import request
from support.checksum_engine import NoText
from support.decoders import open_folder
from support.pictures import noise
from support.processes import free_ports
from support.rest import error_of, running_gateway
from support.stack import TowerGate, running_llm
from triptych_common.settings import LlmSettings
from triptych_encoder import server as encoder_server
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.engine.detokenizer import Detokenizer
from triptych_llm.engine.sequence_state import SequenceState
from triptych_llm.engine.stop_checker import StopChecker
from triptych_llm.loading import load_model
from triptych_llm.request import SamplingParams, Stopping
from triptych_llm.serving.capacity.experts import ExpertChoice
from triptych_llm.serving.capacity.fit import Workload
from triptych_llm.serving.capacity.forecast import Forecaster
from triptych_llm.serving.capacity.simulation import SEND_S
from triptych_llm.serving.capacity.step_model import StepModel
from triptych_llm.worker import profiling, trials, worker
from triptych_llm.worker.layout import Layout
from triptych_llm.worker.model_runner import ModelRunner
from triptych_llm.worker.sampler import SamplerConfig
from triptych_llm.worker.step_times import StepTimes, StepWork
from triptych_llm.worker.trials import StepShape, trial_inputs


@pytest.fixture
def clock(monkeypatch):
    """A step takes 20 ms, 3 ms for each token, 1 ms for each sample and 1 µs for each key that a token sees."""
    clock = SimpleNamespace(now=0.0, steps=0)
    real_execute = ModelRunner.execute

    def execute(runner, inputs):
        clock.steps += 1
        clock.now += 0.02
        for chunk, *_ in inputs:
            clock.now += sum(3e-3 + 1e-6 * (index + 1) for index in range(chunk.start, chunk.end))
            clock.now += 1e-3 * chunk.needs_logits
        return real_execute(runner, inputs)

    monkeypatch.setattr(ModelRunner, "execute", execute)
    for module in (trials, worker):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def steady_load(core, clock, workload, callers):
    """The mean tokens a second and first token's time, when each caller sends again as soon as it is answered."""
    salts = map(str, itertools.count())
    times = {}  # Of each request: its arrival, and then its tokens.

    sending = deque()  # When each request that is on its way will arrive.

    def send():
        sending.append(max(clock.now, *sending, 0) + SEND_S)

    def arrive():
        sequence = SequenceState(
            [40] * workload.prompt_tokens,
            [],
            Layout(),
            SamplerConfig(SamplingParams(temperature=0)),
            Detokenizer(NoText(), ()),
            StopChecker(Stopping(), frozenset(), workload.output_tokens),
            next(salts),
        )
        times[sequence] = [sending.popleft()]
        core.add(sequence)

    def receive(outputs):
        for sequence, token in outputs:
            times[sequence].append(clock.now)
            if token.finish_reason:
                send()

    for _ in range(callers):
        send()
    while len(done := [each for each in times.values() if len(each) > workload.output_tokens]) < 3 * callers:
        while sending and sending[0] <= clock.now:
            arrive()
        if not core.step(receive):
            clock.now = sending[0]
    steady = done[2 * callers :]
    rate = (workload.output_tokens - 1) / fmean(each[-1] - each[1] for each in steady)
    return rate, fmean(each[1] - each[0] for each in steady)


@pytest.mark.parametrize(("prompt_tokens", "output_tokens", "callers"), [(40, 60, 1), (700, 60, 3), (100, 96, 12)])
async def test_a_forecast_from_the_profile_alone_matches_the_load(
    tiny_llama, clock, prompt_tokens, output_tokens, callers
):
    model, core = load_model(LlmSettings(device="cpu", kv_cache_memory=1 << 24), open_folder(tiny_llama)[0])
    config = core.scheduler.config
    profiling.profile(core.worker, config.max_seqs, config.max_batched_tokens, model.limits.max_model_len)
    workload = Workload(prompt_tokens, output_tokens)
    forecast = await Forecaster(model, AsyncEngine(core, Mock()), AsyncMock()).forecast(workload, callers)
    tokens_per_s, first_token_s = steady_load(core, clock, workload, callers)
    assert forecast.tokens_per_s == pytest.approx(tokens_per_s, rel=0.05)
    assert forecast.first_token_s == pytest.approx(first_token_s, rel=0.05)


async def test_the_first_capacity_call_runs_nothing_and_evicts_nothing(tiny_vlm, clock, monkeypatch):
    monkeypatch.setattr(encoder_server, "measure_seconds_per_token", lambda *_: 0.125)
    text = {"prompt_tokens": 40, "output_tokens": 10, "concurrency": 1}
    async with running_llm(tiny_vlm, kv_cache_memory=1 << 18) as llm, running_gateway(llm.address) as http:
        await llm.generate(request("A prefix. " * 20))
        steps = clock.steps
        gate = TowerGate(monkeypatch, is_open=True)
        plain = (await http.get("/v1/capacity", params=text)).json()
        with_image = (await http.get("/v1/capacity", params=text | {"images": 1, "detail": "low"})).json()
        assert (clock.steps, gate.started) == (steps, [])
        usage = (await llm.generate(request("A prefix. " * 20))).finished.usage
        image_tokens = (await llm.count(request(noise(0), low=True))).media[0].tokens
    assert usage.prompt_tokens_details.cached_tokens == (usage.prompt_tokens - 1) // 16 * 16
    assert plain["first_token_ms"] == pytest.approx(20 + 3 * 40 + 1 + 0.82, rel=0.02)
    assert plain["tokens_per_second_per_request"] == pytest.approx(1000 / 24.05, rel=0.02)
    assert with_image["first_token_ms"] == pytest.approx(plain["first_token_ms"] + (125 + 3) * image_tokens, rel=0.02)


async def test_a_forecast_for_images_needs_an_encoder(tiny_vlm):
    async with (
        running_llm(tiny_vlm, encoder=(f"127.0.0.1:{free_ports(1)[0]}",)) as llm,
        running_gateway(llm.address) as http,
    ):
        query = {"prompt_tokens": 40, "output_tokens": 10}
        assert (await http.get("/v1/capacity", params=query)).status_code == 200
        assert "encoder" in error_of(await http.get("/v1/capacity", params=query | {"images": 1}), 503)["message"]


def test_step_times_extend_to_shapes_that_never_ran():
    def seconds(work):
        return 0.01 + 1.5e-3 * work.tokens + 2e-4 * work.samples + 2e-6 * work.keys_read + 5e-7 * work.key_pairs

    rng = random.Random(0)
    times = StepTimes()
    for count, new, context in [(1, 1, 1), (1, 1, 1024), (8, 1, 1024), (32, 1, 1), (1, 128, 64), (1, 128, 1100)]:
        work = StepWork(1, count * new, count, count * context, count * new * context)
        times.record(work, seconds(work) * rng.uniform(0.98, 1.02))
    for work in map(StepWork._make, [(1, 8, 8, 42e3, 42e3, 0), (1, 64, 64, 20e3, 20e3, 0), (1, 256, 0, 3e3, 750e3, 0)]):
        assert StepModel(times.averages()).predict_s(work) == pytest.approx(seconds(work), rel=0.15)


def test_step_times_follow_the_experts_that_are_read():
    def work_of(count, new, context):
        return StepWork(1, count * new, count, count * context, count * new * context)

    def seconds(work):
        return 0.03 + (1 - (15 / 16) ** work.tokens) + 2e-3 * work.tokens + 2e-6 * work.keys_read

    times = StepTimes()
    for shape in [(1, 1, 1), (1, 1, 1024), (8, 1, 1024), (32, 1, 1), (1, 128, 64), (1, 128, 1100)]:
        times.record(work_of(*shape), seconds(work_of(*shape)))
    for work in (work_of(3, 1, 200), work_of(64, 1, 300), work_of(1, 256, 500)):
        predicted_s = StepModel(times.averages(), ExpertChoice(128, 8)).predict_s(work)
        assert predicted_s == pytest.approx(seconds(work), rel=0.05)
    assert StepModel(times.averages()).predict_s(work) != pytest.approx(seconds(work), rel=0.25)


def test_the_tokens_of_a_trial_differ_so_that_they_choose_different_experts(tiny_llama):
    _, core = load_model(LlmSettings(device="cpu", kv_cache_memory=1 << 20), open_folder(tiny_llama)[0])
    inputs = trial_inputs(core.worker.runner, StepShape(8, 2))
    assert len({token for each in inputs for token in each.chunk.token_ids}) == 16
