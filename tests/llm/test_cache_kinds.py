"""What is freed and what is reused where layers have windows, two-way images or recurrent state."""

import random

import pytest

from support.checksum_engine import BLOCK, VOCAB, Harness
from triptych_llm.scheduler.branch_points import REWRITTEN_TOKENS
from triptych_llm.scheduler.encoder_inputs import EmbeddingRange

WINDOW = 12
MIXED = {"tables": [(None, 5), (WINDOW, 1)]}
ALL_WINDOWS = {"tables": [(WINDOW, 1)]}
STATES = {"states": 24}
KINDS = pytest.mark.parametrize("caches", [MIXED, ALL_WINDOWS, STATES], ids=["mixed", "windows", "states"])


def text(length, seed=0):
    return random.Random(seed).choices(range(2, VOCAB), k=length)


def answered(harness, *parts, max_tokens=3, first_message_end=0, **options):
    client = harness.add(list(parts), max_tokens, **options)
    client.sequence.first_message_end = first_message_end
    harness.run_until_idle()
    assert all(each.got == client.solo for each in client.family)
    return client


def cached(harness, *parts, **options):
    return answered(harness, *parts, **options).sequence.num_cached_tokens


def fill(harness):
    """Leaves no blank block or slot, as in a service that has run for a while."""
    for seed in range(100, 140):
        answered(harness, text(40, seed), max_tokens=1)


@pytest.mark.parametrize(("caches", "blocks"), [(MIXED, 30 + 8), (ALL_WINDOWS, 8)])
def test_a_long_sequence_holds_only_its_window_and_a_step(caches, blocks):
    harness = Harness(blocks, **caches)
    assert harness.scheduler.config.cache.blocks_for(600) == blocks
    answered(harness, text(560), max_tokens=40)
    assert not harness.scheduler.num_preemptions and harness.pool.num_free == blocks


@pytest.mark.parametrize("caches", [MIXED, {"states": 5}], ids=["mixed", "states"])
def test_as_many_run_at_once_as_the_size_says(caches):
    harness = Harness(90, max_seqs=30, max_tokens=32, **caches)
    count = int(harness.scheduler.config.cache.max_sequences(40, 80))
    clients = [harness.add([text(40, seed)], 40) for seed in range(count)]
    widest = 0
    while harness.step():
        widest = max(widest, len(harness.scheduler.running))
    assert widest == count >= 4 and not harness.scheduler.num_preemptions
    assert all(client.got == client.solo for client in clients)


@KINDS
def test_one_long_prompt_does_not_push_out_the_others(caches):
    harness = Harness(330 if caches is STATES else 100, **caches)
    fill(harness)
    answered(harness, text(50, seed=1))
    answered(harness, text(1000, seed=2), max_tokens=100)
    assert cached(harness, text(50, seed=1)) >= 40


@KINDS
@pytest.mark.parametrize("length", range(60, 60 + BLOCK))
def test_a_next_turn_hits_though_the_template_rewrites_the_prompts_end(caches, length):
    harness = Harness(80, **caches)
    fill(harness)
    answered(harness, text(length), max_tokens=70)
    assert cached(harness, text(length)[:-6], text(30, seed=1)) > length - REWRITTEN_TOKENS - BLOCK


@KINDS
def test_a_next_turn_that_repeats_the_answer_hits_to_its_end(caches):
    harness = Harness(80, **caches)
    fill(harness)
    first = answered(harness, text(61), max_tokens=50)
    assert cached(harness, text(61), first.got, text(9, seed=1)) == 108


@KINDS
def test_a_new_question_about_an_image_hits_to_the_images_last_block(caches):
    harness = Harness(80, **caches)
    fill(harness)
    answered(harness, [3, 4], (0, 50, 50), text(60), max_tokens=30)
    again = answered(harness, [3, 4], (0, 50, 50), text(60, seed=1))
    assert again.sequence.num_cached_tokens == 52 and again.asked == [EmbeddingRange(0, 49, 50)]


@KINDS
def test_a_system_prompt_and_a_document_hit_from_their_second_use(caches):
    harness = Harness(200, **caches)
    fill(harness)
    answered(harness, text(100), text(70, seed=1), first_message_end=99)
    assert cached(harness, text(100), text(70, seed=2)) >= 96
    answered(harness, text(400, seed=3), text(40, seed=4))
    assert cached(harness, text(400, seed=3), text(40, seed=5)) >= 300


@pytest.mark.parametrize("caches", [MIXED, STATES], ids=["mixed", "states"])
def test_any_shared_prefix_hits_from_its_third_use(caches):
    harness = Harness(150, **caches)
    fill(harness)
    hits = [cached(harness, text(100), text(70, seed)) for seed in (1, 2, 3)]
    assert hits[1] < 100 == hits[2]


def test_prompts_that_come_together_wait_for_the_snapshot_that_they_share():
    harness = Harness(400, max_tokens=500, **STATES)
    clients = [harness.add([text(100), text(30, seed)], 2) for seed in (1, 2, 3)]
    for client in clients:
        client.sequence.first_message_end = 100
    harness.run_until_idle()
    assert [client.sequence.num_cached_tokens for client in clients] == [0, 100, 100]


def test_nobody_waits_for_the_snapshot_of_a_request_that_waits_for_its_encoder():
    harness = Harness(400, **STATES)
    stuck = harness.add([(0, 30), text(30)], 2)
    harness.step()
    other = harness.add([(0, 30), text(30)], 2)
    harness.step()
    harness.deliver(other)
    harness.run_until_idle(delivering=False)
    assert other.got == other.solo and not stuck.got


@KINDS
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_choices_share_the_prompt(caches, prefix_caching):
    first = answered(Harness(80, prefix_caching=prefix_caching, **caches), text(70), forks=3)
    assert all(each.sequence.num_cached_tokens >= 60 for each in first.family[1:])


@KINDS
def test_a_failed_sequence_leaves_nothing_in_the_prefix_cache(caches, monkeypatch):
    """Not even the blocks and snapshots that it had let go of by then."""
    harness = Harness(80, **caches)
    client = harness.add([text(61)], 50)
    while len(client.got) < 40:
        harness.step()
    with monkeypatch.context() as patch:
        execute = harness.runner.execute
        patch.setattr(harness.runner, "execute", lambda inputs: execute(inputs) * float("nan"))
        harness.step()
    assert client.error and not cached(harness, text(61), client.got)


def test_a_step_that_fails_after_it_has_updated_the_states_ends_only_its_cause(monkeypatch):
    harness = Harness(80, **STATES)
    first, cause, last = (harness.add([text(9, seed)], 30) for seed in range(3))
    execute = harness.runner.execute

    def failing(inputs):
        logits = execute(inputs)
        assert not any(each.chunk.sequence_id == cause.sequence.id and each.chunk.end > 22 for each in inputs)
        return logits

    monkeypatch.setattr(harness.runner, "execute", failing)
    harness.run_until_idle()
    assert cause.error and cause.got == cause.solo[:14]
    assert all(each.got == each.solo for each in (first, last)) and harness.scheduler.num_preemptions


def test_a_hit_ends_with_an_image_that_attends_both_ways():
    harness = Harness(80, two_way=True, **MIXED)
    fill(harness)
    answered(harness, [3, 4], (0, 50, 50), text(60), max_tokens=30)
    again = answered(harness, [3, 4], (0, 50, 50), text(60, seed=1))
    assert again.sequence.num_cached_tokens == 53 and not again.asked
    assert cached(harness, [3, 4], (1, 50, 50), text(60)) == 0


def test_an_image_is_computed_in_one_step_once_all_of_it_has_come():
    harness = Harness(80, two_way=True, **MIXED)
    client = harness.add([[3, 4], (0, 50, 50), text(20)], 2)
    harness.step()
    harness.deliver(client, most=49)
    harness.run_until_idle(delivering=False)
    assert client.sequence.num_computed_tokens == 3
    harness.deliver(client)
    harness.step()
    assert harness.scheduler.last_step == {client.sequence.id: 50}


def test_large_images_and_a_stream_of_short_requests_do_not_starve_each_other():
    harness = Harness(400, max_seqs=8, two_way=True, **MIXED)
    albums = [harness.add([(image, 120, 40), text(5)], 1) for image in range(2)]
    short = []
    for seed in range(24):
        short.append(harness.add([text(3, seed)], 3))
        harness.step()
        for album in albums:
            if album.owed:
                harness.deliver(album)
    assert all(each.got == each.solo for each in (*albums, *short[:18]))
