"""The scheduler and engine, on a stand-in decoder whose answer can be computed by hand."""

import pickle
import random
from collections import Counter

import pytest

from support.checksum_engine import VOCAB, Harness
from support.guessers import BoldGuesser, Guesser
from triptych_llm.scheduler.encoder_inputs import EmbeddingRange
from triptych_llm.scheduler.scheduler import Scheduler
from triptych_llm.worker.protocol import DraftCosts


def random_caches(rng):
    """Those of a model that is more than plain attention, with a pool that barely fits the longest sequence."""
    window = rng.randint(2, 14), rng.choice((1, 1, 2))
    full = None, rng.randint(1, 3)
    tables = rng.choice(([full, window], [full, window], [window], [full], [full, window, (17, 1)]))
    states = rng.choice((2, 3, 5, 20)) if tables == [full] or rng.random() < 0.3 else 0
    return {"tables": tables, "states": states, "two_way": rng.random() < 0.6}


def fail_some_batches(harness, rng):
    """They fail late, when their states have been written."""
    execute = harness.runner.execute

    def failing(inputs):
        logits = execute(inputs)
        if (len(inputs) > 1 or inputs[0].chunk.draft) and rng.random() < 0.02:
            raise MemoryError
        return logits

    harness.runner.execute = failing


def add_drafters(client, rng, share):
    """They are right, wrong or partly right."""
    for each in client.family:
        if rng.random() < share:
            each.draft_with(
                rng.choice((Guesser, BoldGuesser)), accuracy=rng.choice((0, 0.6, 0.9, 1)), seed=rng.random()
            )


def random_run(seed, is_plain, drafts=False):
    """Of four seeds in turn, two overlap their steps."""
    rng = random.Random(seed)
    blocks, *limits = rng.randint(19, 40), rng.randint(1, 6), rng.randint(6, 30), rng.random() < 0.75
    caches = {} if is_plain else random_caches(rng)
    blocks += Harness(1, *limits, **caches).scheduler.config.cache.blocks_for(76, max(11, limits[1])) - 19
    config = {"plain_context": 20, "max_adapters": rng.randint(1, 3), "max_lookahead": (0, 12, 25, 99, 99)[seed % 5]}
    harness = Harness(blocks, *limits, **caches, **config, async_scheduling=seed % 4 in (1, 2))
    if not is_plain:
        fail_some_batches(harness, rng)
    harness.scheduler.drafts.costs = DraftCosts([1 + rows / 1000 for rows in range(40)])
    crosses = is_plain and seed % 3 == 0
    adapters = range(4 if seed % 2 else 1)
    texts = [[rng.randrange(2, VOCAB) for _ in range(rng.randint(1, 12))] for _ in range(4)]
    parts = texts + [(image, rng.choice((6, 6, 11))) for image in range(4)]  # Few, so that prefixes recur.
    if not is_plain:
        parts[-2:] = [(*part, 11) for part in parts[-2:]]
    encoder_speed, cancelled = rng.choice((0.05, 0.3, 0.9)), set()
    for _ in range(150):
        if rng.random() < 0.2:
            cross = rng.choices(parts[4:], k=rng.randint(0, 2)) if crosses else ()
            own = rng.choices(texts if crosses else parts, k=rng.randint(1, 3))
            options = {"forks": rng.choice((0, 0, 0, 2)), "adapter": rng.choice(adapters)}
            if drafts or seed % 8 in (1, 6):
                options["stop_token"] = rng.randrange(VOCAB)
            client = harness.add(own, rng.randint(1, 30), rng.choice(("", "", "salt")), cross, **options)
            if drafts:
                add_drafters(client, rng, 0.3 if seed % 4 == 2 else 0.8)  # With few, some steps defer and others draft.
        if harness.clients and rng.random() < 0.05:
            family = rng.choice(list(harness.clients.values())).family
            harness.engine.abort(family[0].sequence)
            for client in family:
                client.ended = True
                cancelled.add(client)
        for client in harness.clients.values():  # The cancelled get their late embeddings too.
            if client.owed and rng.random() < encoder_speed:
                harness.deliver(client, rng.randrange(len(client.owed)), rng.randint(1, 8))
        harness.step()
    harness.run_until_idle()
    return harness, cancelled


@pytest.mark.parametrize("seeds", [range(18), pytest.param(range(18, 150), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("is_plain", [True, False], ids=["plain", "windows, states and two-way images"])
def test_blocks_add_up_and_outputs_equal_solo_outputs(seeds, is_plain):
    seen = Counter()
    for seed in seeds:
        harness, cancelled = random_run(seed, is_plain)
        for client in harness.clients.values():
            assert client.got == (client.solo[: len(client.got)] if client in cancelled else client.solo), seed
            seen["prefix hits"] += bool(client.sequence.num_cached_tokens)
            seen["embeddings asked again"] += len(client.asked) > len(client.images)
            seen["cut short"] += len(client.got) < len(client.solo)
        assert harness.pool.num_free == harness.pool.total
        assert not (harness.engine.sequences or harness.engine.worker._sequences or harness.scheduler._by_request)
        seen["asked ahead"] += harness.scheduler.num_asked_ahead
        seen["preemptions"] += harness.scheduler.num_preemptions
        seen["hits within a block"] += is_plain or harness.runner.num_copies
    assert min(seen.values()) > len(seeds) / 4, seen  # The runs did reach each case.


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 36), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("is_plain", [True, False], ids=["plain", "windows, states and two-way images"])
def test_no_draft_changes_an_output_or_leaves_anything_behind(seeds, is_plain):
    seen = Counter()
    for seed in seeds:
        harness, cancelled = random_run(seed, is_plain, drafts=True)
        for client in harness.clients.values():
            assert client.got == (client.solo[: len(client.got)] if client in cancelled else client.solo), seed
            steps = client.drafter.steps if client.drafter else ()
            seen.update("whole" if accepted == count else "part" if accepted else "none" for count, accepted in steps)
        assert harness.pool.num_free == harness.pool.total and not harness.engine.sequences
        seen["preemptions"] += harness.scheduler.num_preemptions
    assert len(seen) == 4 and min(seen.values()) > len(seeds) / 4, seen


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 20), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("is_plain", [True, False], ids=["plain", "windows, states and two-way images"])
def test_tenants_turns_change_no_output_and_leave_nothing_behind(seeds, is_plain, monkeypatch):
    real_add = Scheduler.add
    tenants = {}

    def add(scheduler, sequence):
        sequence.tenant = tenants.setdefault(sequence.request_key, rng.choice("aaabc"))
        real_add(scheduler, sequence)

    monkeypatch.setattr(Scheduler, "add", add)
    for seed in seeds:
        rng = random.Random(seed)
        harness, cancelled = random_run(seed, is_plain)
        for client in harness.clients.values():
            assert client.got == (client.solo[: len(client.got)] if client in cancelled else client.solo), seed
        turns = harness.scheduler._turns
        assert harness.pool.num_free == harness.pool.total and not (turns.num_tenants or turns._num_running)


def test_a_prefix_hit_asks_only_for_the_embeddings_it_lacks():
    harness, tail = Harness(40), [7] * 8
    harness.add([[5, 6], (0, 10), tail], 1)
    harness.run_until_idle()
    whole, longer = harness.add([[5, 6], (0, 10), tail, [9]], 2), harness.add([[5, 6], (0, 10), [8] * 8], 2)
    other_image, other_salt = harness.add([[5, 6], (1, 10), tail], 2), harness.add([[5, 6], (0, 10), tail], 2, "x")
    harness.run_until_idle()
    assert whole.asked == []
    assert longer.asked == [EmbeddingRange(0, 8, 10)]
    assert other_image.asked == other_salt.asked == [EmbeddingRange(0, 0, 10)]
    assert all(client.got == client.solo for client in harness.clients.values())


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_requests_stuck_on_their_encoder_hold_up_no_text(prefix_caching):
    harness = Harness(12, max_seqs=1, prefix_caching=prefix_caching)
    stuck = [harness.add([[3, 4], (image, 11)], 3) for image in range(6)]
    harness.run_until_idle(delivering=False)
    assert harness.pool.num_free == 0
    text = harness.add([[9] * 30], 18)  # It needs every block.
    harness.run_until_idle(delivering=False)
    assert text.got == text.solo
    assert [len(client.asked) for client in stuck] == [1, 1, 1, 0, 0, 0]  # Embeddings on their way stay bounded.
    harness.run_until_idle()
    assert all(client.got == client.solo and len(client.asked) == 1 for client in stuck)


def test_short_requests_do_not_starve_a_long_one():
    harness = Harness(10)
    harness.add([[2] * 8], 6)
    harness.step()
    long = harness.add([[3] * 37], 2)
    for _ in range(20):
        harness.add([[4] * 8], 6)
        harness.step()
    assert long.got == long.solo


@pytest.mark.parametrize("cross", [(), [(1, 14)]])
def test_an_adapter_hits_only_its_own_blocks(cross):
    harness = Harness(60)
    hits = []
    for adapter, salt in [(0, ""), (1, ""), (2, ""), (0, "1"), (0, "1 "), (1, ""), (0, "")]:
        client = harness.add([[5] * 13], 2, salt, cross, adapter=adapter, forks=1)
        harness.run_until_idle()
        hits.append(bool(client.sequence.num_cached_tokens))
        assert all(each.got == client.solo for each in client.family)
    assert hits == [False] * 5 + [True] * 2


@pytest.mark.parametrize("prompt_tokens", [3, 150])
def test_a_busy_adapter_keeps_out_neither_another_nor_the_base(prompt_tokens):
    """Each step brings one more request of the first adapter, and the base always has a long prompt under way."""
    harness = Harness(2000, max_seqs=64, max_tokens=32, prefix_caching=False, max_adapters=1)
    long = harness.add([[7] * 200], 1)
    harness.add([[2] * 3], 6, adapter=1)
    harness.step()
    other = harness.add([[3] * prompt_tokens], 4, adapter=2)
    base = harness.add([[4] * 3], 2)
    for step in range(40):
        harness.add([[2] * 3], 6, adapter=1)
        if long.sequence.num_uncomputed_tokens < 64:
            long = harness.add([[7] * 200], 1)
        harness.step()
        assert base.ended or step < 2
    assert other.got == other.solo


def test_a_request_stuck_on_its_encoder_holds_no_adapter_slot():
    harness = Harness(40, max_adapters=1)
    stuck = harness.add([[3], (0, 6)], 3, adapter=1)
    text = harness.add([[9] * 5], 8, adapter=2)
    for _ in range(4):
        harness.step()
    assert text.got
    harness.run_until_idle()
    assert (stuck.got, text.got) == (stuck.solo, text.solo)


def test_a_worker_may_be_in_another_process(monkeypatch):
    harness = Harness(30, max_tokens=7)
    clients = [harness.add([[3] * 9, (0, 6)], 14).draft_with(), harness.add([[4]], 9)]
    worker = harness.engine.worker
    launch, sample = worker.launch, worker.sample

    def through_pickle(message):
        return pickle.loads(pickle.dumps(message))

    monkeypatch.setattr(worker, "launch", lambda step: launch(through_pickle(step)))
    monkeypatch.setattr(worker, "sample", lambda: through_pickle(sample()))
    harness.run_until_idle()
    assert clients[0].drafter.num_accepted and all(client.got == client.solo and client.ended for client in clients)
    assert harness.pool.num_free == 30
