"""benchmarks/peers.py: its arithmetic, a turn on a tiny model, and how it suspends a server."""

import os
import runpy
from types import SimpleNamespace

import psutil
import pytest

from support.pictures import ROOT
from support.processes import started, wait_for
from support.rest import CHAT, body, running_gateway
from support.stack import running_llm

peers = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "peers.py")))


def cells(name, figures, prompt_tokens=(10, 10)):
    """The table's cells after the workload's name, for rounds with these pairs of figures."""
    rounds = [tuple(map(peers.Turn, pair, prompt_tokens)) for pair in figures]
    return peers.table_row(peers.WORKLOADS[name], rounds).strip("| ").split(" | ")[1:]


def test_the_ratio_is_the_median_of_the_rounds_and_above_one_where_the_first_is_better():
    figures = [(1, 4), (2, 1), (5, 400)]  # The ratio of the medians is 2.
    assert cells("prefill", figures) == ["2.00 s", "4.00", "4.00× (0.50–80.00)"]
    assert cells("decode_1", figures) == ["2.00 tokens/s", "4.00", "0.25× (0.01–2.00)"]


def test_unequal_work_has_no_ratio():
    expected = ["1,234 requests/min", "0.250", "unequal work: 20 and 22 prompt tokens"]
    assert cells("captions", [(1234, 0.25)] * 2, (10, 11)) == expected


def test_a_seed_decides_the_prompts_and_none_repeats():
    def contents(seed):
        prompts = peers.Prompts(seed)
        return [str(part) for _ in range(2) for part in (prompts.story(8), prompts.image())]

    assert contents(0) == contents(0)
    assert len({*contents(0), *contents(1)}) == 8


async def test_a_turn_counts_the_workloads_prompt_tokens_but_not_the_warm_ups(tiny_vlm):
    async with running_llm(tiny_vlm) as llm, running_gateway(llm.address) as http:
        server = peers.Server(str(http.base_url), None)
        turn = await server.take_turn(peers.WORKLOADS["first_token"], seed=0)
        parts = [peers.Prompts(0).image(), peers.text("Describe this image.")]
        one = await http.post(CHAT, json=body(*parts))
    assert turn.figure > 0 and turn.prompt_tokens == 5 * one.json()["usage"]["prompt_tokens"]


def test_a_suspended_tree_resumes_after_a_failure():
    with started(["sh", "-c", "sleep 600 & wait"]) as shell:
        wait_for(shell.children, shell)
        tree = [shell, *shell.children()]
        with pytest.raises(TimeoutError), peers.suspended(shell.pid):
            wait_for(lambda: all(process.status() == psutil.STATUS_STOPPED for process in tree))
            raise TimeoutError
        assert all(process.status() != psutil.STATUS_STOPPED for process in tree)


def test_it_does_not_suspend_itself(monkeypatch):
    monkeypatch.setattr(psutil.Process, "suspend", lambda _: pytest.fail("it was suspended"))
    with pytest.raises(peers.RaceError, match="this script too"), peers.suspended(os.getpid()):
        pass
