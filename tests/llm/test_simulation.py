"""The forecast's simulation, against the real scheduler and core sharing with an encoder on a made-up clock."""

import itertools
import math
from collections import deque
from statistics import fmean

import pytest

from support.checksum_engine import Harness
from triptych_llm.encoder.speed import EncoderSpeed, RecentItems
from triptych_llm.engine.core_sharing import CoreSharing
from triptych_llm.layers.cache_size import TableShape
from triptych_llm.serving.capacity.forecast import step_ends
from triptych_llm.serving.capacity.simulation import SEND_S, Load, Services, Simulation
from triptych_llm.worker.step_times import StepWork

TILE_TOKENS = 10
TEXT_TOKENS = 12


def step_s(work):
    return 0.02 + 2e-3 * work.tokens + 1e-3 * work.samples


class Stack:
    """The real engine, and an encoder that takes requests in turns, tile by tile."""

    def __init__(self, load, services, **caches):
        self.load, self.services = load, services
        self.harness = Harness(600, max_seqs=16, max_tokens=services.max_batched_tokens, **caches)
        self.sharing = CoreSharing(self.harness.engine, lambda: services.shared_encoder_speed < 1)
        self.now, self.tile_left_s = 0.0, services.tile_s
        self.starts = deque()
        self.encoding = deque()
        self.times = {}  # Of each client: its arrival, its first token and its last.
        real_execute = self.harness.runner.execute

        def execute(inputs):
            self.queue_tiles()
            is_shared = self.encoding and services.shared_encoder_speed < 1
            self.step_s = services.step_s(StepWork.of(inputs, load.tables)) * (
                services.shared_step_slowdown if is_shared else 1
            )
            return real_execute(inputs)

        self.harness.runner.execute = execute

    def send(self, sent_at):
        image = (len(self.times), self.load.media_tokens)
        self.times[self.harness.add([image, [7] * TEXT_TOKENS], self.load.output_tokens)] = [sent_at]

    def queue_tiles(self):
        self.encoding += [client for client in self.times if client.owed and client not in self.encoding]

    def advance(self, seconds, encoder_speed=1.0):
        self.now += seconds
        self.tile_left_s -= seconds * encoder_speed * bool(self.encoding)
        while self.encoding and self.tile_left_s <= 1e-9:
            self.harness.deliver(client := self.encoding.popleft(), most=TILE_TOKENS)
            self.encoding += [client] * bool(client.owed)
            self.tile_left_s = self.services.tile_s + (self.tile_left_s if self.encoding else 0)

    def send_soon(self):
        self.starts.append(max(self.now, *self.starts, 0) + SEND_S)

    def run(self):
        for _ in range(self.load.callers):
            self.send_soon()
        while len(done := [times for times in self.times.values() if len(times) == 3]) < 2 * self.load.callers + 12:
            while self.starts and self.starts[0] <= self.now:
                self.send(self.starts.popleft())
            self.sharing.before_step()
            had_work = self.harness.engine.step(self.harness._route)
            self.queue_tiles()
            if had_work:
                self.advance(self.step_s, self.services.shared_encoder_speed)
            self.note_progress()
            wait_s = self.sharing.pause_s(self.step_s) if had_work else math.inf
            next_tile_s = self.tile_left_s if self.encoding else math.inf
            self.advance(min(wait_s, next_tile_s, max(0, self.starts[0] - self.now) if self.starts else math.inf))
        sent, first, last = map(fmean, zip(*done[2 * self.load.callers :], strict=True))
        return (self.load.output_tokens - 1) / (last - first), first - sent

    def note_progress(self):
        for client, times in self.times.items():
            if len(times) == 1 and client.got:
                times.append(self.now)
            elif len(times) == 2 and client.ended:
                times.append(self.now)
                self.send_soon()


SHAPES = [(1, 8, 3), (2, 8, 1), (5, 12, 1), (3, 90, 1), (3, 30, 4)]


@pytest.mark.parametrize(("shape", "shares_cores"), list(itertools.product(SHAPES, [False, True])), ids=str)
def test_the_simulation_follows_the_engine(shape, shares_cores):
    callers, output_tokens, tiles = shape
    media_tokens = tiles * TILE_TOKENS
    sequence_tokens = media_tokens + media_tokens // 5 + TEXT_TOKENS  # The stand-in puts markers between embeddings.
    load = Load(callers, sequence_tokens, output_tokens, media_tokens, tiles=tiles)
    sharing = {"shared_step_slowdown": 1.7, "shared_encoder_speed": 0.7} if shares_cores else {}
    services = Services(step_s, 64, tile_s=0.8, **sharing)
    assert Simulation(load, services).run() == pytest.approx(Stack(load, services).run(), rel=0.1)


def test_snapshots_of_recurrent_state_cost_steps():
    load = Load(1, 24, 8, 10, tiles=1)
    services = Services(lambda work: 0.15 + step_s(work), 64, tile_s=0.8)
    stack = Stack(load, services, states=40)
    expected = stack.run()
    with_snapshots = load._replace(step_ends=step_ends(stack.harness.scheduler.config, 24, 10))
    assert Simulation(with_snapshots, services).run() == pytest.approx(expected, rel=0.1)
    assert Simulation(load, services).run() != pytest.approx(expected, rel=0.1)


def test_keys_beyond_a_window_cost_nothing():
    load = Load(1, 24, 60, 10, tiles=1, tables=[TableShape(None, 5), TableShape(12)])
    services = Services(lambda work: step_s(work) + 0.01 * work.keys_read, 64, tile_s=2.0)
    expected = Stack(load, services, tables=load.tables).run()
    assert load.decode_work(1).keys_read == pytest.approx((54 + 5 * 12) / 6)
    assert Simulation(load, services).run() == pytest.approx(expected, rel=0.1)


def test_encoders_on_their_own_cores_divide_the_queue():
    load = Load(8, 40, 4, 10, tiles=1)
    first_tokens_s = [Simulation(load, Services(step_s, 64, 5.0, encoders=n)).run().first_token_s for n in (1, 4)]
    assert first_tokens_s == pytest.approx([8 * 5.0, 2 * 5.0], rel=0.02)


def test_a_negative_time_from_an_older_encoder_counts_as_none():
    load = Load(8, 40, 4, 10, tiles=2)
    assert Simulation(load, Services(step_s, 64, -0.01)).run() == Simulation(load, Services(step_s, 64, 0.0)).run()


def test_long_answers_are_not_simulated_step_by_step():
    steps = []
    load = Load(64, 2000, 100_000, 1000, tiles=4)
    Simulation(load, Services(lambda work: steps.append(work) or step_s(work), 4096, tile_s=0.5)).run()
    assert len(steps) < 10_000


def test_an_encoders_speed_is_that_of_its_recent_items():
    items = RecentItems()
    items.shared_steps_s = iter([0.0] * 20 + [0.5 * n for n in range(1, 21)]).__next__
    assert items.speed() is None
    for number in range(40):
        items.record(100, 9.0 if number < 20 else 2.0, 0.25)
    assert items.speed() == pytest.approx(EncoderSpeed(0.02, 0.0025, 0.005))
