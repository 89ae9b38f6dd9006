"""benchmarks/peers.py: its arithmetic, a turn on a tiny model, and how it suspends a server."""

import argparse
import os

import psutil
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from support.pictures import ROOT
from support.processes import started, wait_for
from support.rest import CHAT, body, running_gateway
from support.stack import running_llm

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "benchmarks")
    import least_time
    import peers


def cells(name, figures, prompt_tokens=(10, 10, 10), least=None):
    """The table's cells after the workload's name, for rounds with these figures of each server."""
    rounds = [list(map(peers.Turn, each, ([count] for count in prompt_tokens))) for each in figures]
    return peers.cells(peers.WORKLOADS[name], rounds, least)


def test_a_ratio_is_the_median_of_the_rounds_and_above_one_where_the_last_server_is_worse():
    figures = [(1, 4, 4), (2, 1, 1), (5, 200, 400)]  # The first's ratio of medians is 2.
    assert cells("prefill", figures) == ["2.00 s", "4.00", "4.00", "4.00× (0.50–80.00)", "1.00× (1.00–2.00)", ""]
    assert cells("decode_1", figures)[::3] == ["2.00 tokens/s", "0.25× (0.01–2.00)"]


def test_unequal_work_has_no_ratio():
    expected = ["1,234 requests/min", "1.00", "0.250", "unequal prompt tokens", "4.00× (4.00–4.00)", ""]
    assert cells("captions", [(1234, 1, 0.25)] * 2, (10, 11, 11)) == expected


def small_config():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    vision = sizes | {"image_size": 32, "patch_size": 4}
    text = sizes | {"hidden_size": 24, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 99, "pad_token_id": 0}
    return transformers.Idefics3Config(vision_config=vision, text_config=text, scale_factor=2)


def test_the_operations_are_those_that_torch_counts():
    config = small_config()
    model = transformers.Idefics3ForConditionalGeneration._from_config(config, attn_implementation="eager")

    def counted(work):
        with FlopCounterMode(display=False) as counter:
            work()
        return counter.get_total_flops()

    vision, text = model.model.vision_model, model.model.text_model
    tile = counted(lambda: model.model.connector(vision(torch.zeros(1, 3, 32, 32)).last_hidden_state))
    assert least_time.tile_flops(config) == tile
    cache = text(torch.zeros(3, 7, dtype=torch.long), use_cache=True).past_key_values
    step = counted(lambda: model.lm_head(text(torch.zeros(3, 1, dtype=torch.long), None, None, cache)[0]))
    assert least_time.decoder_work(config, 3, 1, 7)[0] == pytest.approx(step, abs=3 * 8)  # Its rotary angles.


def test_the_limit_is_the_slower_of_arithmetic_and_memory():
    flops, size_bytes = least_time.decoder_work(small_config(), 1, 10, 0)
    for peaks in [(flops / 2, size_bytes), (flops, size_bytes / 2)]:
        assert cells("prefill", [(8, 1)], least=least_time.LeastTime(small_config(), *peaks))[-1] == "2.00 (25%)"


def test_a_server_is_a_name_a_url_and_perhaps_a_pid():
    assert peers.read_server("a b=http://127.0.0.1:1/v1/,23") == ("a b", "http://127.0.0.1:1", 23)
    assert peers.read_server("a=http://127.0.0.1:1") == ("a", "http://127.0.0.1:1", None)
    with pytest.raises(argparse.ArgumentTypeError, match="NAME=URL"):
        peers.read_server("a=http://127.0.0.1:1,0")


def test_a_seed_decides_the_prompts_and_none_repeats():
    def contents(seed):
        prompts = peers.Prompts(seed)
        return [str(part) for _ in range(2) for part in (prompts.story(8), prompts.image())]

    assert contents(0) == contents(0)
    assert len({*contents(0), *contents(1)}) == 8


async def test_a_turn_counts_the_workloads_prompt_tokens_but_not_the_warm_ups(tiny_vlm):
    async with running_llm(tiny_vlm) as llm, running_gateway(llm.address) as http:
        server = peers.Server("", str(http.base_url))
        turn = await server.take_turn(peers.WORKLOADS["first_token"], seed=0)
        parts = [peers.Prompts(0).image(), peers.text("Describe this image.")]
        one = await http.post(CHAT, json=body(*parts))
    assert turn.figure > 0 and turn.prompt_tokens == 3 * [one.json()["usage"]["prompt_tokens"]]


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
