"""When tokens leave the engine's thread."""

import asyncio
import threading
from unittest.mock import Mock

import pytest

from support.calls import eventually
from support.checksum_engine import Client, Harness
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.engine.outbox import Outbox


@pytest.mark.parametrize("holds", [False, True])
def test_only_later_tokens_wait_and_only_until_the_next_launch(holds):
    harness = Harness(60)
    outbox = Outbox(harness._route, holds)
    client = harness.add([[3, 4]], 50)
    before_launch, after_launch = [], []

    def on_launch():
        before_launch.append(len(client.got))
        outbox.flush()
        after_launch.append(len(client.got))

    harness.engine.on_launch = on_launch
    for _ in range(4):
        harness.engine.step(outbox.put)
    assert before_launch == ([0, 1, 1, 2] if holds else [0, 1, 2, 3])
    assert after_launch == [0, 1, 2, 3]


def test_many_sequences_send_several_tokens_at_a_time_but_an_end_does_not_wait(monkeypatch):
    clock = Mock(return_value=1000.0)
    monkeypatch.setattr("triptych_llm.engine.outbox.time", Mock(monotonic=clock))
    harness = Harness(60)
    outbox = Outbox(harness._route, holds=True)
    harness.engine.on_launch = outbox.note_launch
    short, long = harness.add([[3, 4]], 4), harness.add([[5, 6]], 50)
    for _ in range(6):
        harness.engine.step(outbox.put)
    assert (short.got, len(long.got)) == (short.solo, 2)
    clock.return_value += 0.001
    harness.engine.step(outbox.put)
    assert long.got == long.solo[:6]


async def test_on_a_gpu_the_last_token_comes_though_no_step_follows():
    engine = AsyncEngine(Harness(60).engine, lambda: False, on_gpu=True)
    thread = threading.Thread(target=engine.run, daemon=True)
    thread.start()
    client = Client([[3, 4]], 6)
    async with asyncio.timeout(60), engine.generate(client.sequence, Mock(), Mock()) as batches:
        assert [token.token_id async for batch in batches for token in batch] == client.solo
    engine.stop()
    await eventually(lambda: not thread.is_alive())
