"""Asking the encoder for the embeddings of requests that are still in the queue."""

import pytest

from support.checksum_engine import Harness
from triptych_llm.engine.core_sharing import CoreSharing
from triptych_llm.scheduler.encoder_inputs import EmbeddingRange


def behind_a_long_prompt(**config):
    """An engine whose only place is taken for the next 25 steps."""
    harness = Harness(400, max_seqs=1, **config)
    harness.add([[9] * 400], 1)
    return harness


def run(harness, steps, delivering=True):
    for _ in range(steps):
        harness.step()
        for client in harness.clients.values():
            while client.owed and delivering:
                harness.deliver(client)


def finish(harness):
    harness.run_until_idle()
    assert all(client.got == client.solo for client in harness.clients.values() if not client.error)


@pytest.mark.parametrize(("max_lookahead", "step"), [(10, 1), (9, 26), (0, 26)])
def test_an_image_behind_a_long_prompt_is_asked_for_at_once_if_it_fits(max_lookahead, step):
    harness = behind_a_long_prompt(max_lookahead=max_lookahead)
    image = harness.add([(0, 10)], 2)
    run(harness, step - 1)
    assert not image.asked
    run(harness, 1)
    assert image.asked
    assert bool(image.sequence.times.admitted_at) == (step > 1)
    finish(harness)
    assert image.asked == [EmbeddingRange(0, 0, 10)]


@pytest.mark.parametrize("shares_cores", [True, False])
def test_an_encoder_on_the_same_cores_is_not_asked_ahead(shares_cores):
    harness = behind_a_long_prompt()
    image = harness.add([(0, 10)], 2)
    CoreSharing(harness.engine, lambda: False, lambda: shares_cores).before_step()
    run(harness, 3)
    assert bool(image.asked) != shares_cores
    finish(harness)


def test_the_budget_is_filled_in_order_and_a_cancel_frees_its_part():
    harness = behind_a_long_prompt(max_lookahead=27)
    first, second, third = (harness.add(parts, 2) for parts in ([(0, 10)], [(1, 10), (2, 10)], [(3, 6)]))
    run(harness, 5)
    assert [len(each.asked) for each in (first, second, third)] == [1, 1, 0]
    harness.engine.abort(first.sequence)
    del harness.clients[first.sequence]
    run(harness, 5)
    assert [len(each.asked) for each in (second, third)] == [2, 1]
    finish(harness)


def test_the_encoder_gets_one_steps_worth_at_a_time():
    harness = behind_a_long_prompt()
    images = [harness.add([(image, 10)], 2) for image in range(5)]
    run(harness, 3, delivering=False)
    assert [len(each.asked) for each in images] == [1, 1, 0, 0, 0]
    harness.deliver(images[0])
    run(harness, 3, delivering=False)
    assert [len(each.asked) for each in images] == [1, 1, 1, 0, 0]


def test_a_request_starts_without_waiting_for_all_that_it_asked_for():
    harness = behind_a_long_prompt()
    image = harness.add([[5] * 6, (0, 10)], 2)
    run(harness, 30, delivering=False)
    assert image.sequence.num_computed_tokens == 7
    finish(harness)


def test_what_the_prefix_cache_holds_is_not_asked_for():
    harness = Harness(400, max_seqs=1)
    harness.add([(0, 10), [7] * 8], 1)
    harness.run_until_idle()
    harness.add([[9] * 400], 1)
    later = harness.add([(0, 10), [7] * 8, (1, 6)], 2, forks=2)
    run(harness, 2)
    assert later.asked == [EmbeddingRange(1, 0, 6)]
    finish(harness)
    assert [each.asked for each in later.family] == [[EmbeddingRange(1, 0, 6)], [], []]


def test_embeddings_that_a_later_hit_makes_needless_are_not_left_behind():
    harness = behind_a_long_prompt()
    first, second = (harness.add([(0, 10), [7] * 8], 9) for _ in range(2))
    run(harness, 1, delivering=False)
    harness.deliver(first)
    run(harness, 40, delivering=False)
    assert first.ended and not second.got
    finish(harness)
    assert second.sequence.num_cached_tokens == 16
