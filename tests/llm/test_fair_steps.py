"""How requests share steps, places and blocks, on the stand-in decoder."""

import random

import pytest

from support.checksum_engine import BLOCK, VOCAB, Harness
from triptych_llm.scheduler.encoder_inputs import EncoderInput
from triptych_llm.scheduler.sequence import Sequence

HI = [[9, 8, 7]]


def prompt(length, seed=0):
    return [random.Random(seed).choices(range(2, VOCAB), k=length)]


def steps_until_ended(harness, client):
    """Each step's tokens by sequence id."""
    steps = []
    while not client.ended:
        assert harness.step() and len(steps) < 2000
        steps.append(harness.scheduler.last_step)
    assert client.got == client.solo
    return steps


def finish(harness):
    harness.run_until_idle()
    assert all(client.got == client.solo for client in harness.clients.values())


@pytest.mark.parametrize("lengths", [[2000], [2000, 900, 400], [200] * 8], ids=["long", "nested", "queue"])
def test_a_short_request_takes_as_many_steps_beside_long_prompts_as_alone(lengths):
    harness = Harness(1000, max_seqs=8, max_tokens=64)
    for seed, length in enumerate(lengths):
        harness.add(prompt(length, seed), 2)
        harness.step()
    assert len(steps_until_ended(harness, harness.add(HI, 5))) == 5
    finish(harness)


def test_a_sequel_is_no_new_request_and_leaves_a_long_prompt_its_steps():
    harness = Harness(1000, max_tokens=64)
    long = harness.add(prompt(2000), 1)
    harness.step()
    sequel = harness.add(HI, 5)
    sequel.sequence.arrival = long.sequence.arrival
    assert [step[long.sequence.id] for step in steps_until_ended(harness, sequel)] == [61] + [63] * 4


def test_a_long_prompt_gets_little_of_a_new_answers_steps_and_then_the_rest():
    harness = Harness(1000, max_tokens=64)
    long = harness.add(prompt(2000), 1)
    harness.step()
    shares = [step[long.sequence.id] for step in steps_until_ended(harness, harness.add(HI, 40))]
    assert shares == [3] + [2] * 31 + [63] * 8


def test_chunks_shrink_as_their_context_grows_but_only_to_a_quarter():
    harness = Harness(1000, max_tokens=64, plain_context=128)
    long = harness.add(prompt(800), 1)
    chunks = [step[long.sequence.id] for step in steps_until_ended(harness, long)]
    assert chunks[:5] == [64, 64, 64, 43, 35] and chunks[-10:-1] == [16] * 9


def test_a_long_prompt_gets_about_half_of_each_step_in_a_flood_of_shorter_ones():
    harness = Harness(1000, max_seqs=8, max_tokens=64)
    long = harness.add(prompt(1000), 1)
    for seed in range(1000 // 30):
        harness.add(prompt(40, seed + 1), 1)
        harness.step()
    assert long.ended
    finish(harness)


def test_equal_prompts_go_in_turn_and_so_reuse_their_common_prefix():
    harness = Harness(1000, max_tokens=64)
    clients = [harness.add(prompt(400) + prompt(30 - seed, seed), 1) for seed in range(4)]
    finish(harness)
    assert all(client.sequence.num_cached_tokens >= 400 - 64 for client in clients[1:])


def test_a_follow_up_in_a_long_conversation_counts_as_short():
    harness = Harness(2000, max_tokens=64)
    harness.add(prompt(1500, 1), 1)
    finish(harness)
    harness.add(prompt(2000), 1)
    harness.step()
    assert len(steps_until_ended(harness, harness.add(prompt(1500, 1) + HI, 3))) == 3


def test_a_short_request_passes_a_prompt_that_waits_for_blocks_without_starving_it():
    harness = Harness(320, max_seqs=32, max_tokens=64)
    first, second = (harness.add(prompt(800, seed), 30) for seed in range(2))
    harness.step()
    assert len(steps_until_ended(harness, harness.add(HI, 3))) == 3 and not first.got
    while not first.ended:
        harness.add(HI, 20)
        harness.step()
    harness.step()
    assert second.sequence.block_tables
    finish(harness)


@pytest.mark.parametrize("max_tokens", [8, 64])
def test_many_choices_take_every_place_only_while_nobody_else_wants_one(max_tokens):
    harness = Harness(1000, max_seqs=8, max_tokens=max_tokens)
    harness.add(prompt(9), 40, forks=19)
    for _ in range(10):
        harness.step()
    assert len(harness.scheduler.last_step) == 8
    steps = steps_until_ended(harness, harness.add([[9]], 5))
    assert len(steps) == 5 and all(len(step) <= 4 for step in steps)  # Those steps are light, too.
    harness.step()
    assert len(harness.scheduler.last_step) == 8
    finish(harness)


def test_two_requests_of_many_choices_get_equal_places():
    harness = Harness(1000, max_seqs=8, max_tokens=64)
    requests = []
    for seed in range(2):
        requests.append(harness.add(prompt(9, seed), 60, forks=15))
        for _ in range(6):
            harness.step()
    places = [sum(each.sequence.id in harness.scheduler.last_step for each in first.family) for first in requests]
    assert places == [4, 4]
    finish(harness)


def test_further_choices_give_up_their_blocks_before_another_request_does():
    harness = Harness(40, max_seqs=16, max_tokens=64)
    harness.add(prompt(5), 60, forks=15)
    while not harness.scheduler.num_preemptions:
        harness.step()
    short = harness.add(HI, 20)
    assert len(steps_until_ended(harness, short)) <= 20 + BLOCK and not short.sequence.num_preemptions
    finish(harness)


def test_hashing_a_block_looks_only_at_the_images_in_it(monkeypatch):
    looked_at = []
    real = EncoderInput.embeddings_within
    monkeypatch.setattr(EncoderInput, "embeddings_within", lambda *args: looked_at.append(args) or real(*args))

    def hashes(odd_one):
        media = [EncoderInput(b"%d" % (n == odd_one), range(10 * n + 1, 10 * n + 9)) for n in range(400)]
        return Sequence([0] * 4000, media).block_hashes(0, 250, 16)

    plain = hashes(None)
    assert len(looked_at) < 3 * 250
    for odd_one in (0, 7, 8, 399):
        first_block = (10 * odd_one + 1) // 16
        assert [a == b for a, b in zip(plain, hashes(odd_one), strict=True)] == [n < first_block for n in range(250)]
