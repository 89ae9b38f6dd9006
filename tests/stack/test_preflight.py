"""What `serve` and `llm` refuse before they download any weights. The cards are made up."""

import json
import math
import os
import shlex
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

from support.mock_hub import hub_in_use
from support.plans import AWQ, LLAMA_VISION_11B, LLAMA_VISION_90B, QWEN2_7B, RELEASES
from support.processes import TRIPTYCH, run
from triptych_cli import flags, lineup, main, preflight, services
from triptych_cli.members import members_of
from triptych_common.cpus import most_memory_bytes
from triptych_common.errors import StartupError
from triptych_common.settings import GIB
from triptych_llm.serving.capacity.planning import machine
from triptych_llm.serving.capacity.planning.model import ModelOutline

MODEL = "maker/model"


def sent_weights(hub):
    return any(name.endswith(".safetensors") for name in hub.sent_bytes)


@pytest.fixture
def hub(tiny_llama, tmp_path, monkeypatch):
    """Its weights are tiny, whatever its config says."""
    with hub_in_use(tiny_llama, tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def start(hub, monkeypatch):
    """Fetches as `serve` does, on cards of these sizes in GiB. It gives the refusal, or None once weights came."""
    monkeypatch.setattr(preflight, "check_apart", preflight.check)  # Another process would not see the cards.

    def fetch(config, line="", cards=(), cpu_gib=math.inf, major=9):
        def properties(index):
            return SimpleNamespace(name="Made-up", total_memory=int(cards[index] * GIB), major=major, minor=0)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(machine, "most_memory_bytes", lambda: cpu_gib * GIB)
        hub.files["config.json"] = json.dumps(config).encode()
        hub.commit = f"{int(hub.commit, 16) + 1:x}"
        try:
            members_of(flags.read_launch(main.parse(["serve", MODEL, *shlex.split(line)]), lineup.faults).models)
        except StartupError as error:
            assert not sent_weights(hub) and "\n" not in str(error)
            return str(error)
        assert sent_weights(hub)
        return None

    return fetch


def test_llama_90b_is_fetched_only_for_enough_cards(start):
    assert start(LLAMA_VISION_90B, "-tp 2", cards=[80] * 8).endswith("the smallest that would fit is -tp 4")
    assert start(LLAMA_VISION_90B, "-tp 8", cards=[80] * 8) is None


@pytest.mark.parametrize(
    ("config", "line", "machine", "cause"),
    [
        (QWEN2_7B, "", {"cards": [12]}, "is -tp 2, but this machine has 1 card"),
        (QWEN2_7B, "", {"cards": [15]}, "may use 13.5 GiB of 15 GiB"),
        (QWEN2_7B, "--dtype float32", {"cards": [24]}, "do not fit"),
        (QWEN2_7B, "-tp 2", {"cards": [24, 6]}, "on cuda:1 (Made-up)"),
        (QWEN2_7B, "-tp 3", {"cards": [24] * 3}, "may be 1, 2, 4, 28"),
        (QWEN2_7B, "-tp 4", {"cards": [24] * 2}, "needs 4 cards on this machine"),
        (QWEN2_7B, "-tp 2 --device cuda:1", {"cards": [24] * 2}, "cuda:1 to cuda:2, but torch sees 2"),
        (QWEN2_7B, "--device cuda", {}, "torch sees 0 CUDA devices"),
        (QWEN2_7B, "--dtype bfloat16", {"cards": [32], "major": 7}, "has no bfloat16"),
        (QWEN2_7B, "--max-model-len 40000", {"cards": [24]}, "more than the model's 32768 positions"),
        (QWEN2_7B, "-tp 2", {"cpu_gib": 12}, "on the CPU, which has 12 GiB; the smallest that would fit is -tp 2 with"),
        (LLAMA_VISION_11B, "", {"cards": [21]}, "do not fit"),
        (RELEASES["Gemma-4-E2B"], "", {"cards": [16], "major": 7}, "take 15.39 GiB"),  # In float32, but for its tables.
        (LLAMA_VISION_11B, "--encoder-device cuda:1", {"cards": [24, 1]}, "another --encoder-device"),
    ],
)
def test_what_cannot_start_fetches_no_weights(start, config, line, machine, cause):
    assert cause in start(config, line, **machine)


@pytest.mark.parametrize(
    ("config", "line", "machine"),
    [
        (QWEN2_7B, "", {"cards": [15.8]}),  # The weights alone fit, if little else.
        (QWEN2_7B, "--kv-cache-memory 1MiB", {"cards": [15]}),
        (QWEN2_7B, "--quantization int8", {"cards": [12]}),
        (QWEN2_7B | AWQ, "", {"cards": [8]}),
        (QWEN2_7B, "-tp 2 --nnodes 2", {"cpu_gib": 12}),
        (QWEN2_7B | {"dtype": "float32"}, "", {"cpu_gib": 16}),  # Its values may be exact in 16 bits.
        (QWEN2_7B | {"pad_token_id": 10**6}, "", {"cards": [24]}),  # Only transformers minds.
        (LLAMA_VISION_11B, "--encoder-device cpu", {"cards": [21]}),
        (RELEASES["Qwen3-30B-A3B"] | AWQ, "", {"cards": [24]}),
    ],
)
def test_what_might_run_is_not_refused(start, config, line, machine):
    assert start(config, line, **machine) is None


def test_models_on_one_card_must_fit_together(start):
    assert "other models' weights take 14.19 GiB there" in start(QWEN2_7B, "maker/other", cards=[24])


def test_the_llm_service_checks_too(hub, monkeypatch):
    hub.files["config.json"] = json.dumps(QWEN2_7B).encode()
    monkeypatch.setattr(machine, "most_memory_bytes", lambda: 8 * GIB)
    monkeypatch.setattr(services, "configure_process", lambda *_: None)
    monkeypatch.setattr(services, "unwind_on_signals", lambda: None)
    with pytest.raises(StartupError, match="do not fit"):
        services.llm(main.parse(["llm", MODEL, "--port", "0", "--device", "cpu"]))
    assert not sent_weights(hub)


def test_a_small_model_at_hand_is_not_counted(tiny_llama, monkeypatch):
    monkeypatch.setattr(preflight, "check_apart", None)
    monkeypatch.setattr(ModelOutline, "_parameters", None)
    (member,) = members_of(flags.read_launch(main.parse(["serve", str(tiny_llama)]), lineup.faults).models)
    preflight.check([member.deployment])


def test_a_check_that_breaks_refuses_nothing(monkeypatch, caplog):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    preflight.check_apart([])
    assert "cannot check before the download" in caplog.text


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        ({}, 72),
        ({"memory.max": 4 * GIB, "memory.swap.max": "max"}, 12),
        ({"pod/memory.max": 4 * GIB, "pod/app/memory.max": "max", "pod/app/memory.swap.max": 0}, 4),
        ({"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.memsw.limit_in_bytes": 5 * GIB}, 5),
        ({"memory/memory.limit_in_bytes": 1 << 62}, 72),
    ],
)
def test_the_memory_of_a_machine_and_its_cgroups(tmp_path, files, gib):
    assert most_memory_bytes(tmp_path) == math.inf
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()} | {
        "proc/meminfo": f"MemTotal: {64 << 20} kB\nSwapTotal: {8 << 20} kB\nHugePages_Total: 0",
        "proc/self/cgroup": "4:memory:/docker/1\n0::/pod/app",
    }
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(value))
    assert most_memory_bytes(tmp_path) == gib * GIB


@pytest.mark.slow
def test_serve_says_it_in_one_line_and_imports_no_torch(hub, tmp_path):
    hub.files["config.json"] = json.dumps(QWEN2_7B | {"intermediate_size": 1 << 30}).encode()
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    python, *module = TRIPTYCH
    result = run([python, "-X", "importtime", *module, "serve", MODEL, "--port", 0, "--device", "cpu"], env=environment)
    imports = [line.rpartition("|")[2].strip() for line in result.stderr.splitlines() if line.startswith("import time")]
    (said,) = (line for line in result.stderr.splitlines() if not line.startswith("import time"))
    assert result.returncode == 1 and said.startswith(f"triptych: the weights of {MODEL} do not fit")
    assert "triptych_cli.members" in imports and "torch" not in imports and not sent_weights(hub)
