"""The real services, joined by real gRPC on loopback, within the test's process."""

import contextlib
import threading
from collections import defaultdict
from dataclasses import dataclass

import grpc
import pytest

from support.calls import read_reply, read_transcript, speech_messages
from triptych.v1 import llm_pb2, llm_pb2_grpc
from triptych_common.models.hub import checkpoint_of
from triptych_common.rpc import channels, status
from triptych_common.settings import EncoderSettings, LlmSettings
from triptych_encoder import server as encoder_server
from triptych_encoder.towers.idefics3 import Idefics3Tower
from triptych_llm import server as llm_server
from triptych_llm.scheduler.drafts import TYPICAL_COSTS
from triptych_llm.scheduler.scheduler import Scheduler
from triptych_llm.worker.protocol import SchedulerOutput
from triptych_llm.worker.sampler import Sampler
from triptych_llm.worker.trials import GREEDY

llm_server.measure_draft_costs = lambda *_: TYPICAL_COSTS  # So that no test's drafts depend on the machine's load.


@contextlib.asynccontextmanager
async def running_encoder(folder, port=0, **settings):
    chosen = EncoderSettings(**{"model": str(folder), "port": port, "device": "cpu", "drain_timeout": 3} | settings)
    async with encoder_server.running(chosen, checkpoint_of(chosen, tower_only=True)) as bound:
        yield f"127.0.0.1:{bound}"


@dataclass
class Llm:
    address: str
    stub: llm_pb2_grpc.LlmServiceStub

    async def generate(self, request):
        return await read_reply(self.stub.Generate(request))

    async def transcribe(self, data, **options):
        return await read_transcript(self.stub.Transcribe(iter(speech_messages(data, **options))))

    async def count(self, request):
        return await self.stub.CountTokens(llm_pb2.CountTokensRequest(request=request))

    async def info(self):
        return await self.stub.Info(llm_pb2.LlmServiceInfoRequest())

    async def has_requests(self, count):
        info = await self.info()
        return info.running_requests + info.waiting_requests == count

    async def is_idle(self):
        info = await self.info()
        requests = info.running_requests + info.waiting_requests
        return not requests and info.kv_cache.free_blocks == info.kv_cache.total_blocks


@contextlib.asynccontextmanager
async def running_llm(folder, encoder_settings=None, **settings):
    """With an encoder of its own, unless the model takes only text or `encoder` is given."""
    async with contextlib.AsyncExitStack() as stack:
        if "encoder" not in settings and any(folder.glob("*processor_config.json")):
            settings["encoder"] = (await stack.enter_async_context(running_encoder(folder, **encoder_settings or {})),)
        defaults = {
            "model": str(folder),
            "port": 0,
            "device": "cpu",
            "kv_cache_memory": 64 << 20,
            "min_output_tokens": 8,
            "seed": 0,
        }
        chosen = LlmSettings(**defaults | {"served_model_name": ("tiny",), "drain_timeout": 3} | settings)
        port = await stack.enter_async_context(llm_server.running(chosen, checkpoint_of(chosen)))
        channel = await stack.enter_async_context(channels.open_channel(f"127.0.0.1:{port}"))
        yield Llm(f"127.0.0.1:{port}", llm_pb2_grpc.LlmServiceStub(channel))


async def refusal(call):
    """The error that a call ends with."""
    with pytest.raises(grpc.aio.AioRpcError) as failure:
        await call
    error = status.received_error(failure.value, "It")
    assert failure.value.code().name == error.grpc_code
    return error


class TowerGate:
    """Counts the tower's batches, and holds each back until the test lets it through. Make it after start-up."""

    def __init__(self, monkeypatch, is_open=False, tower=Idefics3Tower):
        self.started = []
        self.finished = []
        self.abandoned = 0
        self._permits = threading.Semaphore(10**6 if is_open else 0)
        real_run = tower.run

        def run(instance, tiles, wanted):
            self.started.append(len(tiles))
            while wanted() and not self._permits.acquire(timeout=0.01):
                pass
            self.abandoned += not wanted()
            rows = real_run(instance, tiles, wanted)
            self.finished.append(len(tiles))
            return rows

        monkeypatch.setattr(tower, "run", run)

    def let(self, batches=10**6):
        self._permits.release(batches)


def before_sampling(monkeypatch, see_row):
    """Calls `see_row(logits, state)` for each row that a token is sampled from. Drafts then go row by row.

    Trial steps are left alone.
    """
    real_launch = Sampler.launch

    def launch(sampler, logits, states):
        for row, state in zip(logits, states, strict=True):
            if state.config is not GREEDY:
                state.ignores_history = False
                see_row(row, state)
        return real_launch(sampler, logits, states)

    monkeypatch.setattr(Sampler, "launch", launch)


def record_logits(monkeypatch):
    """A list that gains each row of logits that the engine samples from."""
    rows = []
    before_sampling(monkeypatch, lambda row, _: rows.append(row.cpu().clone()))
    return rows


def record_logits_by_tag(monkeypatch, tag=lambda state: state.params.seed):
    """The same, for requests that run together. A greedy request's seed does nothing else."""
    rows = defaultdict(list)
    before_sampling(monkeypatch, lambda row, state: rows[tag(state)].append(row.cpu().clone()))
    return rows


class Lockstep:
    """Holds the engine until `count` requests have come, and while embeddings are on their way, so that they meet."""

    def __init__(self, monkeypatch, count):
        self.widest = 0
        self.preemptions = 0
        self._released = False
        real_schedule = Scheduler.schedule

        def schedule(scheduler):
            self._released = self._released or len(scheduler.waiting) >= count
            if not self._released:
                return SchedulerOutput([])
            before, step = scheduler.num_preemptions, real_schedule(scheduler)
            if any(sequence.encoder_inputs.num_awaited for sequence in scheduler.running):
                step = step._replace(chunks=[])
            self.widest = max(self.widest, len(step.chunks))
            self.preemptions += scheduler.num_preemptions - before
            return step

        monkeypatch.setattr(Scheduler, "schedule", schedule)


def preempt_each(monkeypatch, *decodes):
    """Preempts every sequence after each of these numbers of decode steps, whatever the cache's size."""
    counts = defaultdict(int)
    real_schedule = Scheduler.schedule

    def schedule(scheduler):
        for sequence in [each for each in scheduler.running if each.is_decoding]:
            counts[sequence.id] += 1
            if counts[sequence.id] in decodes:
                scheduler.preempt(sequence)
        return real_schedule(scheduler)

    monkeypatch.setattr(Scheduler, "schedule", schedule)
