"""How the services find out that they share cores, and what the decoder then does."""

import asyncio
import os
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest

from support.calls import eventually, request
from support.checksum_engine import Client, Harness
from support.pictures import noise
from support.stack import TowerGate, running_encoder, running_llm
from triptych_common import cpus
from triptych_common.cpus import CpuQuota, CpuUse, cpu_quota
from triptych_common.rpc import wire
from triptych_kernels.cpu.backend import CpuKernels
from triptych_llm.engine.async_engine import AsyncEngine
from triptych_llm.engine.core_sharing import CoreSharing

FOUR_CORES = CpuUse("here", frozenset(range(4)), threads=4)


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


V1 = "sys/fs/cgroup/cpu"
QUOTAS = {
    "no cgroups": ({}, None, None),
    "no limit": ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, None, None),
    "a container": ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "150000 100000"}, 2, "sys/fs/cgroup"),
    "a tighter parent": (
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/cpu.max": "300000 100000",
            "sys/fs/cgroup/pod/app/cpu.max": "800000 100000",
        },
        3,
        "sys/fs/cgroup/pod",
    ),
    "version 1, under the host's path": (
        {
            "proc/self/cgroup": "5:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
            f"{V1}/cpu.cfs_quota_us": "25000",
            f"{V1}/cpu.cfs_period_us": "50000",
        },
        1,
        V1,
    ),
    "version 1, no limit": (
        {"proc/self/cgroup": "1:cpu:/", f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100000"},
        None,
        None,
    ),
}


@pytest.mark.parametrize(("files", "cores", "cgroup"), QUOTAS.values(), ids=QUOTAS)
def test_the_tightest_cpu_quota_is_found(tmp_path, files, cores, cgroup):
    assert cpu_quota(system(tmp_path, files)) == (cores and CpuQuota(cores, (tmp_path / cgroup).stat().st_ino))


def test_two_threads_of_a_core_count_as_one_core(tmp_path, monkeypatch):
    siblings = {0: "0,2", 1: "1,3", 2: "0,2", 5: "4-5"}
    files = {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in siblings.items()}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*siblings, 9})
    use = CpuUse.of_this_process(3, system(tmp_path, files | {"proc/sys/kernel/random/boot_id": "booted"}))
    assert use == CpuUse("booted", frozenset({0, 1, 4, 9}), 3)


@pytest.mark.parametrize(
    ("ours", "theirs", "compete"),
    [
        ({}, {}, True),
        ({}, {"machine_id": "elsewhere"}, False),
        ({}, {"core_ids": frozenset(range(4, 8))}, False),
        ({}, {"core_ids": frozenset(range(2, 6))}, True),
        ({"threads": 2}, {"threads": 2}, False),
        ({"threads": 2, "quota": CpuQuota(2, 7)}, {"threads": 2, "quota": CpuQuota(2, 7)}, True),
        ({"threads": 2, "quota": CpuQuota(2, 7)}, {"threads": 2, "quota": CpuQuota(2, 8)}, False),
    ],
)
def test_who_competes_for_cores(ours, theirs, compete):
    told = wire.read_cpu_use(wire.write_cpu_use(replace(FOUR_CORES, **theirs)))
    assert replace(FOUR_CORES, **ours).competes_with(told) == compete


@pytest.mark.parametrize(("machine", "shares"), [("here", True), ("elsewhere", False)])
async def test_the_decoder_makes_room_only_while_an_encoder_on_its_cores_works(tiny_vlm, monkeypatch, machine, shares):
    """Both have a loopback address, which says nothing."""
    uses = iter([CpuUse(machine, frozenset([0]), 1), CpuUse("here", frozenset([0]), 1)])
    monkeypatch.setattr(CpuUse, "of_this_process", lambda threads: next(uses))
    async with running_encoder(tiny_vlm) as encoder, running_llm(tiny_vlm, encoder=(encoder,)) as llm:
        changes = []
        monkeypatch.setattr(CpuKernels, "share_cores", lambda _, sharing: changes.append(sharing))
        assert (await llm.info()).encoders[0].shares_cores == shares
        await llm.generate(request("a"))
        assert changes == []
        gate = TowerGate(monkeypatch)
        with_image = asyncio.ensure_future(llm.generate(request(noise(0), low=True)))
        await eventually(lambda: gate.started)
        await llm.generate(request("a"))
        gate.let()
        await with_image
    assert changes == ([True, False] if shares else [])


async def test_a_quota_bounds_the_threads_of_both_services(tiny_vlm, monkeypatch):
    asked, real_init = [], CpuKernels.__init__
    monkeypatch.setattr(cpus, "cpu_quota", lambda *_: CpuQuota(1, 7))
    monkeypatch.setattr("torch.get_num_threads", lambda: asked[-1] if asked else 64)
    monkeypatch.setattr("torch.set_num_threads", asked.append)
    threads = []
    monkeypatch.setattr(CpuKernels, "__init__", lambda self, *a: real_init(self, *a) or threads.append(self.threads))
    async with running_llm(tiny_vlm) as llm:
        assert (await llm.info()).encoders[0].shares_cores
    assert threads == [1, 1]


def test_only_answers_about_media_pause_for_a_backlog_of_images():
    harness = Harness(60, max_seqs=8)
    competes = Mock(return_value=True)
    sharing = CoreSharing(harness.engine, competes)

    def pause_after_adding(*parts):
        if parts:
            harness.add(parts, 50)
        for _ in range(3):
            sharing.before_step()
            harness.step()
        return sharing.pause_s(0.01)

    answering = harness.add([[3], (0, 2)], 50)
    harness.step()
    harness.deliver(answering)
    assert pause_after_adding([3], (1, 4)) == 0
    assert pause_after_adding([3], (2, 4)) == pytest.approx(0.06)
    assert sharing.pause_s(10) == 0.25
    competes.return_value = False
    assert pause_after_adding() == 0
    competes.return_value = True
    assert pause_after_adding([7, 8]) == 0
    assert harness.runner.core_sharing == [True, False, True]


def sharing_harness(shares=True, blocks=60):
    harness = Harness(blocks)
    sharing = CoreSharing(harness.engine, lambda: shares, lambda: shares)
    return harness, sharing, lambda: harness.engine.step(harness._route, sharing.postpones)


@pytest.mark.parametrize("shares", [True, False])
def test_on_shared_cores_a_prompts_first_text_waits_for_its_first_embeddings(shares):
    harness, _, step = sharing_harness(shares)
    client = harness.add([[3, 4, 5], (0, 4)], 2)
    assert step() != shares and client.owed
    assert client.sequence.num_computed_tokens == (0 if shares else 4)  # With the image's marker.
    harness.deliver(client, most=2)
    assert step() and client.sequence.num_computed_tokens >= 6
    harness.run_until_idle()
    assert client.got == client.solo


def test_text_does_not_wait_if_it_fills_a_step_or_one_runs_anyway():
    harness, _, step = sharing_harness()
    client = harness.add([[3] * 20, (0, 4)], 2)
    assert step() and not step() and client.sequence.num_computed_tokens == 16
    harness.add([[7, 8]], 2)
    assert step() and client.sequence.num_computed_tokens == 21


def test_text_that_waits_keeps_nobody_from_its_blocks():
    harness, _, step = sharing_harness(blocks=5)
    harness.add([[3] * 10, (0, 4)], 2)
    assert not step()
    newcomer = harness.add([[7] * 12], 2)
    while step():
        pass
    assert newcomer.got == newcomer.solo


def test_the_engine_lingers_only_while_every_sequence_awaits_more_embeddings():
    harness, sharing, step = sharing_harness()
    client = harness.add([[3], (0, 4)], 2)
    assert sharing.linger_s() == 0
    step()
    harness.deliver(client, most=2)
    assert sharing.linger_s() > 0
    text = harness.add([[7, 8]], 2)
    assert sharing.linger_s() == 0
    harness.engine.abort(text.sequence)
    harness.deliver(client)
    assert sharing.linger_s() == 0


async def test_a_pause_ends_when_something_arrives(monkeypatch):
    """Every pause is endless, so only a new request, a cancel or the stop can let the engine go on."""
    monkeypatch.setattr(CoreSharing, "pause_s", lambda *_: 10**6)
    harness = Harness(60)
    engine = AsyncEngine(harness.engine, lambda: True)
    thread = threading.Thread(target=engine.run, daemon=True)
    thread.start()
    first, second = Client([[3, 4]], 50), Client([[5, 6]], 50)
    async with asyncio.timeout(60), engine.generate(first.sequence, Mock(), Mock()) as first_tokens:
        assert [token.token_id for token in await anext(first_tokens)] == first.solo[:1]
        async with engine.generate(second.sequence, Mock(), Mock()) as second_tokens:
            assert [token.token_id for token in await anext(second_tokens)] == second.solo[:1]
        await eventually(lambda: first.sequence.num_output_tokens == 3)
        assert engine.load().num_running == 1
    engine.stop()
    await eventually(lambda: not thread.is_alive())
