"""Decoding jobs stay within their memory, and take turns."""

import asyncio
import threading
import time
import weakref

import pytest

from support import media
from support.calls import eventually
from support.pictures import CAT
from triptych_common.errors import InvalidMedia
from triptych_common.media import Modality
from triptych_common.settings import GIB, MIB, EncoderSettings
from triptych_encoder import lanes
from triptych_encoder.decoding.footprints import read_footprint
from triptych_encoder.lanes import Lanes


class Jobs:
    """Jobs that note their start, and then hang until they are let go."""

    def __init__(self, modality):
        self.started = []
        self._modality = modality
        self._lanes = Lanes()
        self._ends = {}

    async def add(self, name, size_bytes):
        end = self._ends[name] = threading.Event()

        def work(wanted):
            self.started.append(name)
            end.wait()

        task = asyncio.create_task(self._lanes.of(self._modality, size_bytes).run(size_bytes, work))
        await asyncio.sleep(0.02)
        return task

    def end(self, *names):
        for name in names or self._ends:
            self._ends[name].set()


@pytest.fixture
def jobs():
    each = Jobs(Modality.VIDEO)
    yield each
    each.end()


async def test_jobs_start_in_order_as_their_memory_comes_free(jobs):
    sizes = {"a": 400 * MIB, "b": 400 * MIB, "over the bound": 3 * GIB, "c": 300 * MIB, "small": MIB}
    tasks = [await jobs.add(name, size_bytes) for name, size_bytes in sizes.items()]
    await eventually(lambda: sorted(jobs.started) == ["a", "b", "small"])
    jobs.end("a", "b")
    await eventually(lambda: jobs.started[3:] == ["over the bound"])
    jobs.end()
    await asyncio.gather(*tasks)
    assert jobs.started[4:] == ["c"]


async def test_a_cancelled_job_holds_its_memory_until_it_stops_and_one_that_waits_never_starts(jobs):
    running, waiting, last = [await jobs.add(name, GIB) for name in ("running", "waiting", "last")]
    await eventually(lambda: jobs.started)
    running.cancel()
    waiting.cancel()
    await asyncio.sleep(0.05)
    assert jobs.started == ["running"]
    jobs.end()
    await last
    assert jobs.started == ["running", "last"]


async def test_long_jobs_take_turns_two_at_a_time_or_singly_beside_a_short_one(monkeypatch):
    monkeypatch.setattr(lanes, "_SHORT_JOB_S", 0)
    monkeypatch.setattr(lanes, "_TURN_S", 0)
    lane, running, steps, most = Lanes().of(Modality.VIDEO, MIB), set(), [0] * 6, [0]

    def endless(number, wanted):
        while wanted():
            running.add(number)
            most[0] = max(most[0], len(running))
            time.sleep(0.001)
            steps[number] += 1
            running.remove(number)

    def short(wanted):
        """The most long jobs that ran beside it, once they had all noticed it."""
        for _ in range(2):
            most[0], enough = 0, max(steps) + 3
            while min(steps) < enough:
                time.sleep(0.001)
        return most[0]

    tasks = [asyncio.create_task(lane.run(MIB, lambda wanted, n=n: endless(n, wanted))) for n in range(6)]
    try:
        await eventually(lambda: min(steps) > 10)
        assert most[0] <= 2
        assert await lane.run(MIB, short) == 1
    finally:
        for task in tasks:
            task.cancel()


async def test_a_refusal_does_not_keep_what_was_decoded():
    pictures = weakref.WeakSet()

    def work(wanted):
        picture = threading.Event()
        pictures.add(picture)
        raise InvalidMedia("Truncated.")

    with pytest.raises(InvalidMedia, match="Truncated") as refusal:
        await Lanes().of(Modality.IMAGE, MIB).run(MIB, work)
    assert refusal.value and not pictures


def test_a_videos_memory_goes_by_its_frames_size():
    def footprint(data):
        return read_footprint(Modality.VIDEO, data, EncoderSettings())

    assert footprint(media.video(0, 128, 96).data).decoding_bytes == 4 * footprint(media.video(0).data).decoding_bytes
    assert footprint(CAT * 3).pixels == read_footprint(Modality.IMAGE, CAT, EncoderSettings()).pixels
    assert footprint(b"nonsense").decoding_bytes


async def test_a_tenants_job_does_not_wait_for_anothers_backlog():
    lane, started, permits = Lanes().of(Modality.IMAGE, 1), [], threading.Semaphore(0)

    def job(tenant):
        return asyncio.create_task(lane.run(1, lambda _: started.append(tenant) or permits.acquire(), tenant))

    jobs = [job(tenant) for tenant in "aaaaaab"]
    try:
        await eventually(lambda: len(started) == 2)
        permits.release()
        await eventually(lambda: len(started) == 3)
    finally:
        permits.release(len(jobs))
    await asyncio.gather(*jobs)
    assert started[2] == "b"
