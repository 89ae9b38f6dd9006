"""The scheduler and engine, on a stand-in decoder whose answer can be computed by hand."""

import copy
import random
import zlib
from collections import Counter

import pytest
import torch

from triptych_common.errors import RequestError
from triptych_llm.engine.core import Engine, Job, Token
from triptych_llm.engine.detokenizer import Answer
from triptych_llm.inputs.layout import Layout
from triptych_llm.request import SamplingParams, Stopping
from triptych_llm.scheduler.encoder_inputs import MediaSlots, RowRange
from triptych_llm.scheduler.scheduler import Limits, Scheduler
from triptych_llm.scheduler.sequence import Sequence
from triptych_llm.worker.sampler import SamplerState

BLOCK, VOCAB, SLOT, MARKER, PACKING = 4, 50, 0, 1, 3


def next_token(inputs):
    return 2 + zlib.crc32(repr(inputs).encode()) % (VOCAB - 2)


def row_value(image, row):
    return 1000 * (image + 1) + row


class PagedChecksum:
    """Writes each input to its slot, and answers with a checksum of what the block table leads to.

    A wrong, stale or wrongly shared block changes the answer, and so does a missing row.
    """

    packing = PACKING

    def __init__(self):
        self.slots = {}

    def run(self, pieces, sharing_cores):
        def slot(piece, place):
            cross_len = piece.layout.cross_len
            index, share = (
                divmod(place, PACKING) if place < cross_len else (place - cross_len + cross_len // PACKING, 0)
            )
            return piece.blocks[index // BLOCK], index % BLOCK, share

        for piece in pieces:
            rows = {p: int(v) for places, values in piece.rows for p, v in zip(places, values, strict=True)}
            for place, token in enumerate(piece.tokens, piece.start):
                self.slots[slot(piece, place)] = rows.get(place, token)
        contexts = [[self.slots[slot(p, i)] for i in range(p.start + len(p.tokens))] for p in pieces if p.needs_logits]
        return torch.eye(VOCAB)[[next_token(context) for context in contexts]]


class NoText:
    def has_text(self, token):
        return False

    def decode(self, tokens):
        return ""


class Client:
    """A request. Each of its parts is a list of tokens, or (image, rows). `cross` are images outside its text."""

    def __init__(self, parts, max_tokens, salt="", cross=()):
        inputs, slots, self.images = [], [], [image for image, _ in cross]
        for image, rows in cross:
            slots.append(MediaSlots(b"%d" % image, range(len(inputs), len(inputs) + rows)))
            inputs += [row_value(image, row) for row in range(rows)]
        inputs += [0] * (-len(inputs) % (BLOCK * PACKING))
        tokens, cross_len = [0] * len(inputs), len(inputs)
        for part in parts:
            if isinstance(part, list):
                tokens, inputs = tokens + part, inputs + part
                continue
            (image, rows), places = part, []
            for row in range(rows):
                markers = [MARKER] * (row % 5 == 0)
                tokens, inputs = [*tokens, *markers, SLOT], [*inputs, *markers, row_value(image, row)]
                places.append(len(tokens) - 1)
            slots.append(MediaSlots(b"%d" % image, places))
            self.images.append(image)
        self.solo = []
        for _ in range(max_tokens):
            self.solo.append(next_token(inputs + self.solo))
        sequence = Sequence(tokens[cross_len:], slots, salt, cross_len, PACKING)
        answer = Answer(NoText(), tokens, Stopping(), frozenset(), max_tokens)
        self.job = Job(sequence, SamplerState(SamplingParams(temperature=0), tokens), answer, Layout(cross_len))
        self.got, self.owed, self.asked, self.ended = [], [], [], False
        self.family = [self]

    def fork(self):
        other = copy.copy(self)
        other.job = Job(self.job.sequence.fork(), self.job.sampler, copy.deepcopy(self.job.answer), self.job.layout)
        other.got, other.owed, other.asked = [], [], []
        self.job.forks = [*self.job.forks, other.job]
        self.family.append(other)


class Harness:
    def __init__(self, blocks, max_seqs=4, max_tokens=16, prefix_caching=True):
        self.scheduler = Scheduler(Limits(blocks, BLOCK, max_seqs, max_tokens, prefix_caching))
        self.runner = PagedChecksum()
        self.engine, self.clients = Engine(self.scheduler, self.runner), {}

    def add(self, *arguments, forks=0):
        client = Client(*arguments)
        for _ in range(forks):
            client.fork()
        self.clients |= {each.job: each for each in client.family}
        self.engine.add(client.job)
        return client

    def deliver(self, client, which=0, most=10**6):
        item, start, end = client.owed.pop(which)
        stop = min(end, start + most)
        values = torch.tensor([row_value(client.images[item], row) for row in range(start, stop)])
        self.engine.deliver(client.job, item, start, values)
        client.owed += [RowRange(item, stop, end)] * (stop < end)

    def step(self):
        step, requests = self.engine.choose()
        limits = self.scheduler.limits
        assert len(step.work) <= limits.max_seqs and sum(step.work.values()) <= limits.max_batched_tokens
        assert all(sequence in step.work for sequence in self.scheduler.running if sequence.decoding)
        for job, wanted in requests:
            self.clients[job].owed += wanted.ranges
            self.clients[job].asked += wanted.ranges
        for job, token in self.engine.run(step) if step.work else ():
            client = self.clients[job]
            assert isinstance(token, Token) and not client.ended
            client.got.append(token.id)
            client.ended = token.last
        self.check_blocks()
        return bool(step.work)

    def check_blocks(self):
        pool = self.scheduler.pool
        held = Counter(block for sequence in self.scheduler.running for block in sequence.blocks)
        assert pool.holders == [held[block] for block in range(pool.total)]
        assert len(held) + pool.free == pool.total
        assert not any(sequence.blocks for sequence in self.scheduler.waiting)

    def run_until_idle(self, delivering=True):
        for _ in range(10_000):
            worked = self.step()
            owed = [client for client in self.clients.values() if client.owed and delivering]
            for client in owed:
                self.deliver(client)
            if not worked and not owed:
                return
        pytest.fail("the engine never went idle")


def random_run(seed):
    rng = random.Random(seed)
    harness = Harness(rng.randint(19, 40), rng.randint(1, 6), rng.randint(6, 30), rng.random() < 0.75)
    texts = [[rng.randrange(2, VOCAB) for _ in range(rng.randint(1, 12))] for _ in range(4)]
    parts = texts + [(image, rng.choice((6, 6, 11))) for image in range(4)]  # Few, so that prefixes recur.
    encoder_speed, cancelled = rng.choice((0.05, 0.3, 0.9)), set()
    for _ in range(150):
        if rng.random() < 0.2:
            cross = rng.choices(parts[4:], k=rng.randint(0, 2)) if seed % 3 == 0 else ()
            own = rng.choices(texts if seed % 3 == 0 else parts, k=rng.randint(1, 3))
            harness.add(own, rng.randint(1, 30), rng.choice(("", "", "salt")), cross, forks=rng.choice((0, 0, 0, 2)))
        if harness.clients and rng.random() < 0.05:
            for client in rng.choice(list(harness.clients.values())).family:
                harness.engine.remove(client.job)
                client.ended = True
                cancelled.add(client)
        for client in harness.clients.values():  # The cancelled get their late rows too.
            if client.owed and rng.random() < encoder_speed:
                harness.deliver(client, rng.randrange(len(client.owed)), rng.randint(1, 8))
        harness.step()
    harness.run_until_idle()
    return harness, cancelled


def test_blocks_add_up_and_outputs_equal_solo_outputs():
    seen = Counter()
    for seed in range(100):
        harness, cancelled = random_run(seed)
        for client in harness.clients.values():
            assert client.got == (client.solo[: len(client.got)] if client in cancelled else client.solo), seed
            assert not client.job.rows
            seen["prefix hits"] += bool(client.job.sequence.cached_tokens)
            seen["rows asked again"] += len(client.asked) > len(client.images)
            seen["cut short"] += len(client.got) < len(client.solo)
        assert harness.scheduler.pool.free == harness.scheduler.pool.total
        seen["preemptions"] += harness.scheduler.preemptions
    assert min(seen.values()) > 50, seen  # The runs did reach each case.


def test_a_prefix_hit_asks_only_for_the_rows_it_lacks():
    harness, tail = Harness(40), [7] * 8
    harness.add([[5, 6], (0, 10), tail], 1)
    harness.run_until_idle()
    whole, longer = harness.add([[5, 6], (0, 10), tail, [9]], 2), harness.add([[5, 6], (0, 10), [8] * 8], 2)
    other_image, other_salt = harness.add([[5, 6], (1, 10), tail], 2), harness.add([[5, 6], (0, 10), tail], 2, "x")
    harness.run_until_idle()
    assert whole.asked == []
    assert longer.asked == [RowRange(0, 8, 10)]
    assert other_image.asked == other_salt.asked == [RowRange(0, 0, 10)]
    assert all(client.got == client.solo for client in harness.clients.values())


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_requests_stuck_on_their_encoder_hold_up_no_text(prefix_caching):
    harness = Harness(12, max_seqs=1, prefix_caching=prefix_caching)
    stuck = [harness.add([[3, 4], (image, 11)], 3) for image in range(6)]
    harness.run_until_idle(delivering=False)
    assert harness.scheduler.pool.free == 0
    text = harness.add([[9] * 30], 18)  # It needs every block.
    harness.run_until_idle(delivering=False)
    assert text.got == text.solo
    assert [len(client.asked) for client in stuck] == [1, 1, 1, 0, 0, 0]  # Rows on their way stay bounded.
    harness.run_until_idle()
    assert all(client.got == client.solo and len(client.asked) == 1 for client in stuck)


def test_only_answers_to_media_give_way_to_a_queue_of_tiles():
    harness = Harness(60, max_seqs=8)
    engine = harness.engine
    engine.encoder_is_local = True

    def gives_way_after_adding(*parts):
        harness.add(parts, 50)
        for _ in range(3):
            engine.run(step := engine.choose()[0])
        return engine.starves_tower(step)

    first = harness.add([[3], (0, 2)], 50)
    engine.choose()
    engine.deliver(first.job, 0, 0, torch.tensor([row_value(0, row) for row in range(2)]))
    assert not gives_way_after_adding([3], (1, 4))
    assert gives_way_after_adding([3], (2, 4))
    assert not gives_way_after_adding([7, 8])


def test_short_requests_do_not_starve_a_long_one():
    harness = Harness(10)
    harness.add([[2] * 8], 6)
    harness.step()
    long = harness.add([[3] * 37], 2)
    for _ in range(20):
        harness.add([[4] * 8], 6)
        harness.step()
    assert long.got == long.solo


def test_running_out_of_memory_ends_only_the_request_that_caused_it(monkeypatch):
    harness = Harness(10)
    first, greedy, last = (harness.add([[token] * 5], 3) for token in (2, 3, 4))
    real_run = harness.runner.execute

    def run(pieces, sharing_cores):
        return torch.empty(1 << 60) if any(3 in piece.tokens for piece in pieces) else real_run(pieces, sharing_cores)

    with monkeypatch.context() as patch:
        patch.setattr(harness.runner, "run", run)
        events = dict(harness.engine.run(harness.engine.choose()[0]))
    assert isinstance(events[greedy.job], RequestError)
    harness.run_until_idle()
    assert all([events[client.job].id, *client.got] == client.solo for client in (first, last))
    assert harness.scheduler.pool.free == 10
