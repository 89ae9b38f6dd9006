"""Tenants take turns in the scheduler, on a stand-in decoder."""

import itertools

import pytest

from support.checksum_engine import Client, Harness


class Tenants(Harness):
    """No two of its prompts share a prefix."""

    _salts = itertools.count()

    def send(self, tenant, num_tokens=4, max_tokens=4, forks=0, media=()):
        client = Client([*media, [2] * num_tokens], max_tokens, str(next(self._salts)))
        client.sequence.tenant = tenant
        for _ in range(forks):
            client.fork()
        self.clients |= {each.sequence: each for each in client.family}
        self.engine.add(client.sequence)
        return client

    def steps_until(self, condition, most=200):
        for count in range(most):
            if condition():
                return count
            self.step()
        pytest.fail("it never came to that")

    def places(self, tenant):
        return sum(each.tenant == tenant and each.id in self.scheduler.last_step for each in self.clients)


@pytest.mark.parametrize(("tenant", "before"), [("b", 1), ("a", 20)])
def test_a_newcomer_gets_the_next_place_unless_the_backlog_is_its_own(tenant, before):
    harness = Tenants(40, max_seqs=1)
    backlog = [harness.send("a") for _ in range(20)]
    harness.step()
    late = harness.send(tenant)
    harness.steps_until(lambda: late.got)
    assert sum(each.ended for each in backlog) == before


def test_backlogs_alternate_and_each_keeps_its_order():
    harness = Tenants(40, max_seqs=1)
    sent = {harness.send(tenant, max_tokens=1): f"{tenant}{n}" for tenant in "abc" for n in range(3)}
    order = []
    while harness.step():
        order += [name for client, name in sent.items() if client.ended and name not in order]
    assert order == ["a0", "b0", "c0", "a1", "b1", "c1", "a2", "b2", "c2"]


def test_tenants_that_send_one_request_after_another_do_not_starve_a_backlog():
    harness = Tenants(40, max_seqs=1)
    backlog = [harness.send("a", max_tokens=1) for _ in range(10)]
    latest = {tenant: harness.send(tenant, max_tokens=1) for tenant in "bc"}
    for _ in range(30):
        harness.step()
        latest |= {tenant: harness.send(tenant, max_tokens=1) for tenant in latest if latest[tenant].ended}
    assert all(each.ended for each in backlog)


def test_long_answers_get_no_more_places_than_short_ones():
    harness = Tenants(200, max_seqs=4)
    for _ in range(30):
        harness.send("long", max_tokens=40)
        harness.send("short", max_tokens=3)
    for _ in range(30):
        harness.step()
    assert (harness.places("long"), harness.places("short")) == (2, 2)


def test_a_backlog_does_not_keep_out_another_tenants_further_choices():
    harness = Tenants(200, max_seqs=4)
    backlog = [harness.send("a") for _ in range(60)]
    choices = harness.send("b", max_tokens=12, forks=1).family
    harness.steps_until(lambda: all(each.ended for each in choices))
    assert sum(each.ended for each in backlog) < 15


def test_many_choices_yield_half_of_the_places_to_another_tenant():
    harness = Tenants(400, max_seqs=4)
    harness.send("a", max_tokens=60, forks=9)
    harness.steps_until(lambda: len(harness.scheduler.running) == 4)
    for _ in range(6):
        harness.send("b", max_tokens=60)
    for _ in range(5):
        harness.step()
    assert (harness.places("a"), harness.places("b")) == (2, 2)


@pytest.mark.parametrize(("tenant", "shares"), [("b", True), ("a", False)])
def test_a_long_prompt_shares_its_steps_with_another_tenants(tenant, shares):
    harness = Tenants(200)
    first = harness.send("a", 200)
    harness.step()
    second = harness.send(tenant, 200)
    harness.steps_until(lambda: first.got)
    assert (second.sequence.num_computed_tokens > 50) == shares


def test_a_prompt_that_waits_for_blocks_is_neither_passed_for_ever_nor_preempted_by_an_older_backlog():
    harness = Tenants(64)
    backlog = [harness.send("a", 2, max_tokens=2 + number % 3) for number in range(60)]
    harness.step()
    large = harness.send("b", 250, max_tokens=2)
    harness.steps_until(lambda: large.sequence.block_tables)
    assert sum(each.ended for each in backlog) <= 5
    harness.steps_until(lambda: large.ended)
    assert harness.scheduler.num_preemptions and not large.sequence.num_preemptions


def test_the_tenant_with_the_most_running_is_preempted():
    harness = Tenants(12)
    many = [harness.send("a", max_tokens=20) for _ in range(3)]
    harness.step()
    one = harness.send("b", max_tokens=20)
    harness.steps_until(lambda: harness.scheduler.num_preemptions)
    assert many[-1].sequence.num_preemptions and not one.sequence.num_preemptions


def test_the_encoder_is_asked_ahead_in_turns():
    harness = Tenants(100, max_seqs=1, max_lookahead=12)
    harness.send("a", max_tokens=30)
    harness.step()
    backlog = [harness.send("a", media=[(image, 6)]) for image in range(5)]
    late = harness.send("b", media=[(9, 6)])
    harness.step()
    assert late.asked and [bool(each.asked) for each in backlog] == [True, False, False, False, False]
