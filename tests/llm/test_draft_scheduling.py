"""How much of a draft is computed, and what is left of it afterwards, on the stand-in decoder."""

import random
from types import SimpleNamespace

import pytest
import torch

from support.checksum_engine import BLOCK, VOCAB, Harness
from support.guessers import BoldGuesser, Guesser
from triptych_common.errors import InvalidRequest
from triptych_llm.engine import core
from triptych_llm.scheduler.drafts import TYPICAL_COSTS
from triptych_llm.worker import draft_costs
from triptych_llm.worker.protocol import DraftCosts
from triptych_llm.worker.sampler import LogitsProcessor

CACHES = {"full": {}, "windows": {"tables": [(None, 5), (12, 1)]}, "states": {"states": 24}}
KINDS = pytest.mark.parametrize("caches", CACHES.values(), ids=CACHES)


def text(length, seed=0):
    return random.Random(seed).choices(range(2, VOCAB), k=length)


def count_steps(harness):
    num_steps = 0
    while harness.step():
        num_steps += 1
    assert all(client.got == client.solo for client in harness.clients.values())
    return num_steps


def test_drafts_grow_while_they_are_right():
    harness = Harness(60, max_tokens=64)
    drafter = harness.add([text(5)], 150).draft_with().drafter
    assert count_steps(harness) < 12
    lengths = [proposed for proposed, _ in drafter.steps[:-1]]
    assert lengths == sorted(lengths) and lengths[0] < 10 and lengths[-1] > 20 and not drafter.num_rejected


@pytest.mark.parametrize(("kind", "most_wasted"), [(Guesser, 20), (BoldGuesser, 120)])
def test_a_wrong_drafter_soon_costs_no_rows_and_is_back_once_it_is_right(kind, most_wasted):
    harness = Harness(80, max_tokens=64)
    client = harness.add([text(5)], 250).draft_with(kind, accuracy=0)
    for _ in range(150):
        harness.step()
    assert client.drafter.num_rejected < most_wasted and len(client.drafter.steps) < 40
    client.drafter.accuracy = 1
    assert count_steps(harness) < (20 if kind is Guesser else 70)


def test_drafts_shrink_as_the_batch_fills():
    def drafted_each(num_sequences):
        harness = Harness(800, max_seqs=64, max_tokens=256)
        clients = [harness.add([[2 + seed % 40]], 24, str(seed)) for seed in range(num_sequences)]
        for seed, client in enumerate(clients):
            client.draft_with(accuracy=0.7, seed=seed)
        count_steps(harness)
        return sum(each.drafter.num_accepted + each.drafter.num_rejected for each in clients) / num_sequences

    assert drafted_each(1) > 2 * drafted_each(24) > 0


def test_a_full_step_has_no_drafts():
    harness = Harness(100, max_seqs=8, max_tokens=8)
    clients = [harness.add([[2 + number]], 10).draft_with(BoldGuesser) for number in range(8)]
    assert count_steps(harness) == 10 and not any(client.drafter.steps for client in clients)


def test_only_a_long_likely_draft_is_worth_a_surcharge():
    def drafts(**options):
        harness = Harness(60, max_tokens=64)
        harness.scheduler.drafts.costs = DraftCosts([1.0] * 65, surcharge=3)
        client = harness.add([text(5)], 100).draft_with(**options)
        count_steps(harness)
        return [proposed for proposed, _ in client.drafter.steps]

    assert not drafts(most=2) and min(drafts()) > 3


@KINDS
def test_drafts_preempt_nobody_and_delay_no_prompt(caches):
    """The pool fits the sequences exactly, and the last comes while the others are drafting."""
    size = Harness(1, **caches).scheduler.config.cache
    harness = Harness(size.blocks_for(40) + 2 * size.blocks_for(24), **caches)
    for seed in (1, 2):
        harness.add([text(4, seed)], 20).draft_with(BoldGuesser, accuracy=0.5, seed=seed)
    for _ in range(3):
        harness.step()
    late = harness.add([text(36)], 4)
    harness.step()
    assert late.sequence.num_computed_tokens >= 8
    count_steps(harness)
    assert not harness.scheduler.num_preemptions


def test_a_token_that_cannot_be_sampled_is_never_computed():
    harness = Harness(30, vocab_size=VOCAB)
    client = harness.add([text(5)], 20).draft_with(BoldGuesser)
    client.drafter.answer = [*client.solo[:4], *[VOCAB] * 16]
    count_steps(harness)
    assert client.drafter.steps == [(3, 3)]


def test_a_recurrent_state_speculates_and_goes_back():
    harness = Harness(60, states=3)
    drafter = harness.add([text(5)], 120).draft_with(accuracy=0.9).drafter
    assert count_steps(harness) < 70 and any(0 < accepted < proposed for proposed, accepted in drafter.steps)


@KINDS
@pytest.mark.parametrize("accuracy", [0.7, 1])
def test_the_prefix_cache_keeps_the_answer_and_nothing_past_its_stop(caches, accuracy):
    """The drafter knows how the answer would go on, and so does the next prompt."""
    endless = Harness(60).add([text(21)], 60).solo
    for end in (end for end in range(10, 20) if endless[end] not in endless[:end]):
        hits = []
        for drafts in (False, True):
            harness = Harness(80, **caches)
            client = harness.add([text(21)], 60, stop_token=endless[end])
            if drafts:
                client.draft_with(BoldGuesser, accuracy=accuracy)
            count_steps(harness)
            next_turn = harness.add([text(21), endless], 2)
            count_steps(harness)
            hits.append(next_turn.sequence.num_cached_tokens)
        assert hits[0] == hits[1] == (21 + end) // BLOCK * BLOCK


@KINDS
@pytest.mark.parametrize("fault", ["NaN", "error"])
def test_a_step_that_fails_for_its_draft_ends_nobody(caches, fault, monkeypatch):
    harness = Harness(60, **caches)
    client = harness.add([text(5)], 12).draft_with(BoldGuesser)
    execute = harness.runner.execute

    def failing(inputs):
        logits = execute(inputs)
        if inputs[0].chunk.draft and fault == "error":
            raise MemoryError
        return logits * torch.nan if inputs[0].chunk.draft else logits

    monkeypatch.setattr(harness.runner, "execute", failing)
    assert count_steps(harness) == 12 and client.drafter.steps


class Failing(LogitsProcessor):
    """Fails in `where`, once it has accepted `num_left` tokens. To restrict fails only once."""

    def __init__(self, num_left, where):
        self.num_left = num_left
        self.where = where

    @classmethod
    def restrict(cls, processors, logits):
        if not processors[0].num_left and processors[0].where == "restrict":
            processors[0].where = None
            raise MemoryError

    def accept(self, token_id, logit):
        if not self.num_left and self.where == "accept":
            raise InvalidRequest("It cannot go on.")
        self.num_left -= 1
        return False


@pytest.mark.parametrize(
    ("where", "stops_at", "num_tokens", "fails"),
    [("accept", None, 6, True), ("accept", 4, 5, False), ("restrict", None, 12, False)],
)
def test_a_failure_within_a_draft_keeps_the_tokens_before_it(where, stops_at, num_tokens, fails):
    harness = Harness(30)
    endless = Harness(30).add([text(5)], 12).solo
    stop_token = None if stops_at is None else endless[stops_at]
    processors = [Failing(6, where)]
    client = harness.add([text(5)], 12, stop_token=stop_token, processors=processors).draft_with(BoldGuesser)
    harness.run_until_idle()
    assert (client.got, bool(client.error)) == (endless[:num_tokens], fails)
    assert client.drafter.steps[0][0] > 6 and harness.pool.num_free == 30


def test_a_steps_tokens_share_its_time_and_count_as_its_work(monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(core, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    harness = Harness(30)
    harness.add([text(5)], 9).draft_with(BoldGuesser)
    gaps_s = []
    while harness.engine.step(lambda outputs: gaps_s.extend(output.gap_s for _, output in outputs)):
        clock.now += 2
    assert gaps_s == [0, *[0.25] * 8]
    assert [each.work[1:3] for each in harness.engine.worker.step_times.averages()] == [(5, 1), (8, 8)]


def measured(monkeypatch, device, step_s):
    """`step_s` takes the number of the trial, and its shape."""
    runner = SimpleNamespace(decoder=SimpleNamespace(kernels=SimpleNamespace(device=torch.device(device))))
    numbers = iter(range(100))
    monkeypatch.setattr(draft_costs, "trial_inputs", lambda runner, shape: shape)
    monkeypatch.setattr(draft_costs, "run_trial", lambda runner, shape: step_s(next(numbers), shape))
    return draft_costs.measure_draft_costs(runner, max_seqs=8, max_batched_tokens=256)


def test_a_cpus_costs_rise_by_groups_of_rows_whatever_disturbs_one_trial(monkeypatch):
    def cost(rows):
        return 0.9 + 0.1 * rows + (rows - 1) // 6

    costs = measured(
        monkeypatch, "cpu", lambda number, shape: 0.005 * cost(shape.num_new_tokens) + 0.05 * (number == 2)
    )
    assert costs.by_rows[1:] == pytest.approx([cost(rows) for rows in range(1, 65)]) and not costs.surcharge
    assert len(costs.by_rows) == len(TYPICAL_COSTS.by_rows)


def test_a_card_with_no_graph_for_drafts_has_a_surcharge(monkeypatch):
    def step_s(number, shape):
        return 1 if number < 4 else 0.015 if shape.num_draft_tokens else 0.005 + 1e-5 * (shape.num_sequences - 1)

    costs = measured(monkeypatch, "cuda", step_s)
    assert (costs.by_rows[51], costs.surcharge) == pytest.approx((1.1, 2), abs=0.01)
