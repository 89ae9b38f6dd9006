"""Live sessions whose replica or gateway is lost, full or stopping."""

import asyncio
import contextlib

import pytest

from support.calls import eventually
from support.realtime import BY_HAND, LETTER_BYTES, scripted_llm, session_with
from support.rest import running_gateway
from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import QueueFull, Stalled
from triptych_common.rpc import channels
from triptych_gateway.routes import realtime_session
from triptych_gateway.upstream.live import outbox


@pytest.fixture(autouse=True)
def prompt_checks(monkeypatch):
    monkeypatch.setattr(realtime_session, "_CHECK_S", 0.02)


@pytest.fixture
async def pair():
    """A session's client, its replica, and the other replica."""
    async with (
        scripted_llm() as one,
        scripted_llm() as two,
        running_gateway(one.address, two.address) as http,
        session_with(http) as client,
    ):
        await client.update({"user": "ann"})
        yield (client, one, two) if one.calls else (client, two, one)


async def is_stopped(llm):
    return not await asyncio.to_thread(channels.is_serving, llm.address)


def billed(lines):
    return [(line["id"], line["outcome"], line["usage"]["total_tokens"], line["audio_seconds"]) for line in lines]


async def test_items_without_text_move_unnoticed_with_their_own_options(pair, usage_log):
    client, first, second = pair
    await client.say(" one ")
    await client.until("completed")
    first.answers.clear()
    await client.say("  two ")
    await client.update(transcription={"language": "de"}, **BY_HAND)
    await client.say("oops")
    await client.send("input_audio_buffer.clear")
    await client.say("th ree", commit=True)
    await client.update(transcription={"language": "fr"}, turn_detection={})
    await client.say(" fo")
    await client.until("speech_started")
    first.reads.clear()
    await client.say("ur ")
    await client.send("input_audio_buffer.commit", event_id="open question")
    first.lose_calls()
    while client.story()[-1] != "5 completed four":
        await client.next()
    await client.say(" five ")
    while client.story()[-1] != "6 completed five":
        await client.next()
    assert [step for step in client.story() if "speech" in step] == [
        *("1 speech_started 100", "1 speech_stopped 500", "2 speech_started 700", "2 speech_stopped 1100"),
        *("5 speech_started 2200", "5 speech_stopped 2700", "6 speech_started 2800", "6 speech_stopped 3300"),
    ]
    assert [step for step in client.story() if "committed" in step] == [f"{n} committed" for n in (1, 2, 4, 5, 6)]
    assert [event["transcript"] for event in client.seen if "transcript" in event] == [
        *("one", "two", "three", "four", "five")
    ]
    assert [event["error"]["event_id"] for event in client.seen if "error" in event] == ["open question"]
    assert [each.transcription.language for each in second.calls[0].options] == ["fr", "", "de", "fr"]
    _, two, _, three, four = first.calls[0].usage_ids
    assert billed(usage_log()) == [(each, "unavailable", 0, 0) for each in (two, three, four)]


async def test_items_with_text_fail_and_an_unfinished_turn_is_heard_again(pair, usage_log):
    client, first, _ = pair
    first.answers.clear()
    await client.say("sEen hAl")
    await client.until("committed")
    await client.until("delta")
    first.lose_calls()
    await client.until("failed")
    await client.say("f ")
    await client.until("completed")
    assert client.story()[6:] == [
        *("1 failed", "2 failed", "3 speech_started 500", "3 delta hA"),
        *("3 speech_stopped 1000", "3 committed", "3 delta lf", "3 completed hAlf"),
    ]
    await eventually(lambda: len(usage_log()) == 2)
    seen, half = first.calls[0].usage_ids
    assert set(billed(usage_log())) == {(seen, "unavailable", 1502, 0.5), (half, "unavailable", 0, 0)}
    assert {(line["source"], line["model"], line["user"]) for line in usage_log()} == {("gateway", "scribe", "ann")}


async def test_a_session_goes_back_to_a_replica_that_it_once_lost(pair):
    client, first, second = pair

    async def both_serve():
        return (await client.http.get("/health")).json()["status"] == "ok"

    for lost in (first, second, first):
        await eventually(both_serve)
        lost.lose_calls()
        await client.say("on ")
        assert await client.transcript() == "on"
        await client.update()
    assert (len(first.calls), len(second.calls)) == (2, 2)


async def test_with_no_replica_left_the_items_fail_and_the_session_ends(pair, usage_log):
    client, first, second = pair
    first.answers.clear()
    second.refusal = QueueFull("Busy.")
    await client.say("gone ")
    await client.until("item.done")
    first.lose_calls()
    assert (await client.next())["type"].endswith("failed") and await client.ending() == ("queue_full", 1013)
    await eventually(usage_log)
    assert billed(usage_log()) == [(first.calls[0].usage_ids[0], "queue_full", 1500, 0.5)]


async def test_a_replica_that_ends_the_session_is_believed_and_not_replaced(pair):
    client, first, second = pair
    first.end_calls(Stalled("Too quiet."))
    assert await client.ending() == ("stalled", 1008) and not second.calls


async def test_a_session_ends_if_audio_that_it_needs_was_not_kept(pair, monkeypatch):
    monkeypatch.setattr(outbox, "_MAX_KEPT_BYTES", 2 * LETTER_BYTES)
    client, first, second = pair
    await client.say("toolong")
    await client.update()
    first.lose_calls()
    await client.until("failed")
    assert await client.ending() == ("unavailable", 1013) and not second.calls


async def test_a_session_starts_on_a_replica_with_room_or_is_told(pair):
    client, first, second = pair
    first.refusal = QueueFull("Busy.")
    for _ in range(8):  # Each chooses its first replica at random.
        async with session_with(client.http) as other:
            assert (await other.update())["type"] == "session.updated"
    second.refusal = first.refusal
    async with session_with(client.http) as other:
        await other.say("a")
        assert await other.ending() == ("queue_full", 1013) and len(second.calls) == 8


async def test_an_item_that_finds_its_replica_full_moves(pair):
    client, first, _ = pair
    first.item_failure = pb.LiveError(code="queue_full", message="Busy.")
    await client.say("hi ")
    await client.until("completed")
    assert client.story() == [
        "1 speech_started 0",
        "1 speech_stopped 300",
        "1 committed",
        "1 delta hi",
        "1 completed hi",
    ]


@pytest.mark.slow
async def test_a_stopping_replica_is_left_as_soon_as_no_item_needs_it(pair):
    client, first, second = pair
    await client.say("Sta")
    await client.until("delta")
    stopping = asyncio.create_task(first.stop())
    await eventually(lambda: is_stopped(first))
    await client.say("ys mov")
    assert await client.transcript() == "Stays"
    await stopping
    await client.say("es ")
    assert await client.transcript() == "moves" and second.calls
    assert not any("failed" in step for step in client.story())
    await second.stop()  # An idle session does not hold it up either.
    assert await client.ending() == ("unavailable", 1013)


async def test_a_client_that_leaves_ends_its_call(pair):
    client, first, _ = pair
    await client.say("Bye")
    await client.until("delta")
    await client.websocket.close()
    await eventually(lambda: not first.calls[0].is_open)


@pytest.mark.slow
async def test_a_stopping_gateway_lets_the_speaker_finish_and_ends_idle_sessions():
    async with scripted_llm() as llm, contextlib.AsyncExitStack() as gateway:
        http = await gateway.enter_async_context(running_gateway(llm.address, drain_timeout=600))
        async with session_with(http) as speaking, session_with(http) as idle:
            await speaking.say("Fin")
            await speaking.until("delta")
            stopping = asyncio.create_task(gateway.aclose())
            assert await idle.ending() == ("unavailable", 1012)
            await speaking.say("ish ")
            assert await speaking.transcript() == "Finish" and await speaking.ending() == ("unavailable", 1012)
            await stopping


@pytest.mark.slow
async def test_a_stopping_gateway_cuts_a_turn_short_and_fails_what_is_not_answered_in_time():
    async with scripted_llm() as llm, contextlib.AsyncExitStack() as gateway:
        http = await gateway.enter_async_context(running_gateway(llm.address, drain_timeout=0.5))
        llm.answers.clear()
        async with session_with(http) as client:
            await client.say("Endless")
            await client.until("delta")
            await gateway.aclose()
            await client.until("failed")
            assert (await client.ending())[0] == "unavailable"
