"""Steps that overlap: each is launched before the tokens of the one before it are known."""

import asyncio

import pytest
import torch

from support import media
from support.calls import request
from support.checksum_engine import Harness
from support.recordings import sound, wav
from support.stack import running_llm
from triptych_kernels import Kernels
from triptych_llm.worker.sampler import Draw
from triptych_llm.worker.worker import Worker


def overlapping(blocks=60, **options):
    return Harness(blocks, async_scheduling=True, **options)


def trace(monkeypatch, harness):
    """A list that gains the size of each forward pass, and each wait for tokens."""
    events, execute, collect = [], harness.runner.execute, Draw.collect
    monkeypatch.setattr(harness.runner, "execute", lambda inputs: events.append(len(inputs)) or execute(inputs))
    monkeypatch.setattr(Draw, "collect", lambda draw: events.append("wait") or collect(draw))
    return events


@pytest.mark.parametrize(
    ("overlaps", "expected"), [(False, [1, "wait"] * 3), (True, [1, 1, "wait", 1, "wait", "wait"])]
)
def test_the_host_waits_only_with_a_step_queued_and_none_is_run_past_max_tokens(monkeypatch, overlaps, expected):
    harness = Harness(60, async_scheduling=overlaps)
    events = trace(monkeypatch, harness)
    client = harness.add([[3, 4]], 3)
    harness.run_until_idle()
    assert (events, client.got) == (expected, client.solo)


def test_the_next_request_has_the_place_of_one_whose_last_token_is_pending(monkeypatch):
    harness = overlapping(2, max_seqs=1)
    events = trace(monkeypatch, harness)
    clients = [harness.add([[token] * 7], 1) for token in (3, 4)]
    harness.run_until_idle()
    assert events == [1, 1, "wait", "wait"] and all(each.got == each.solo for each in clients)


def test_the_step_that_was_launched_after_a_stop_token_gives_nothing(monkeypatch):
    harness = overlapping()
    events = trace(monkeypatch, harness)
    other = harness.add([[3, 4]], 5)
    stopping = harness.add([[3, 4]], 5, stop_token=other.solo[1])
    harness.run_until_idle()
    assert [each for each in events if each != "wait"] == [2, 2, 2, 1, 1]
    assert (stopping.got, stopping.sequence.num_output_tokens, other.got) == (other.solo[:2], 2, other.solo)


def test_a_cancelled_request_is_not_billed_for_its_pending_token():
    harness = overlapping()
    client = harness.add([[3, 4]], 50)
    for _ in range(3):
        harness.step()
    harness.engine.abort(client.sequence)
    harness.run_until_idle()
    assert len(client.got) == client.sequence.num_output_tokens == 2 and harness.pool.num_free == 60


@pytest.mark.parametrize("max_tokens", [1, 9])
def test_an_overflow_takes_back_the_blocks_that_were_published_ahead_of_it(monkeypatch, max_tokens):
    harness = overlapping()
    execute = harness.runner.execute
    failing = harness.add([[5] * 13], max_tokens)
    with monkeypatch.context() as patch:
        patch.setattr(harness.runner, "execute", lambda inputs: execute(inputs) * torch.nan)
        harness.run_until_idle()
    later = harness.add([[5] * 13], 2)
    harness.run_until_idle()
    assert "overflowed" in failing.error.message and not failing.got
    assert (later.sequence.num_cached_tokens, later.got) == (0, later.solo)


def test_a_step_that_fails_with_pending_tokens_ends_only_its_cause(monkeypatch):
    harness = overlapping()
    first, cause, last = (harness.add([[token] * 3], 9) for token in (2, 3, 4))
    execute = harness.runner.execute

    def failing(inputs):
        assert not any(each.chunk.sequence_id == cause.sequence.id and each.chunk.end == 7 for each in inputs)
        return execute(inputs)

    monkeypatch.setattr(harness.runner, "execute", failing)
    harness.run_until_idle()
    assert "decoder failed" in cause.error.message and cause.got == cause.solo[:4]
    assert all(each.got == each.solo for each in (first, last)) and harness.pool.num_free == 60


@pytest.mark.parametrize(("others", "drafts"), [(0, True), (3, True), (4, False)])
def test_drafts_are_waited_for_only_if_enough_of_the_batch_has_them(others, drafts):
    harness = overlapping(200, max_seqs=8, max_tokens=64)
    clients = [harness.add([[9]], 30).draft_with(), *(harness.add([[2 + each]], 30) for each in range(others))]
    harness.run_until_idle()
    assert bool(clients[0].drafter.num_accepted) == drafts and all(each.got == each.solo for each in clients)


async def in_turn_and_overlapped(monkeypatch, folder, ask):
    """What `ask` gets from a service on a CPU, and from one that takes its CPU for a card."""
    num_deferred, collect = [], Worker.collect
    monkeypatch.setattr(Worker, "collect", lambda worker: num_deferred.append(1) or collect(worker))
    async with running_llm(folder, max_num_batched_tokens=48) as llm:
        expected = await ask(llm)
    assert not num_deferred
    monkeypatch.setattr(Kernels, "queues_work", True)
    async with running_llm(folder, max_num_batched_tokens=48) as llm:
        actual = await ask(llm)
        assert await llm.is_idle()
    assert num_deferred
    return expected, actual


@pytest.mark.parametrize(
    "family", ["qwen2-vl", *(pytest.param(each, marks=pytest.mark.slow) for each in ("mllama", "gemma4", "qwen3.5"))]
)
async def test_a_service_answers_the_same(tiny, family, monkeypatch):
    penalized = {"seed": 1, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3, "frequency_penalty": 0.5}
    calls = [
        request(*media.prompt(family), max_tokens=20),
        request("Why?", sampling=penalized, max_tokens=30, n=2),
        request("A number:", sampling={"seed": 2}, response_format={"regex": "[0-9]{12}"}, max_tokens=30),
        *(request("7" * length, sampling={"seed": length}, max_tokens=length) for length in (1, 40, 60)),
    ]

    async def ask(llm):
        replies = await asyncio.gather(*map(llm.generate, calls))
        return [(sorted(each.tokens), each.finished.usage.completion_tokens) for each in replies]

    expected, actual = await in_turn_and_overlapped(monkeypatch, tiny(family), ask)
    assert actual == expected


@pytest.mark.slow
async def test_a_transcript_is_the_same(tiny, monkeypatch):
    async def ask(llm):
        return (await llm.transcribe(wav(sound(0, 0.9)), word_times="WORD_TIMES_ALIGNED")).segments

    expected, actual = await in_turn_and_overlapped(monkeypatch, tiny("whisper"), ask)
    assert expected and actual == expected
