"""The commands stop before the download where this torch cannot use a card that is there."""

import os
import shlex
import subprocess
from unittest.mock import Mock

import pytest
import torch

from support.made_up_cards import CU130, H100, V100, pretend
from support.mock_hub import hub_in_use
from support.processes import TRIPTYCH, run
from triptych_cli import flags, lineup, main, preflight, services
from triptych_cli.members import members_of
from triptych_common.errors import StartupError
from triptych_kernels import selection

MODEL = "maker/model"

# A V100 on driver 535, for the real nvidia-ml-py to find. 3 is "not supported".
NVML_SOURCE = """
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "535.183.01"); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12020; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { *card = card; return 0; }
int nvmlDeviceGetMigMode(void *card, unsigned *now, unsigned *next) { return 3; }
int nvmlDeviceGetName(void *card, char *text, unsigned size) { strcpy(text, "Tesla V100"); return 0; }
int nvmlDeviceGetUUID(void *card, char *text, unsigned size) { strcpy(text, "GPU-0"); return 0; }
int nvmlDeviceGetCudaComputeCapability(void *card, int *major, int *minor) { *major = 7; *minor = 0; return 0; }
"""


class Fetched(Exception):
    """A service has got as far as its weights."""


@pytest.fixture
def hub(tiny_vlm, tmp_path, monkeypatch):
    with hub_in_use(tiny_vlm, tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def start(hub, monkeypatch):
    """Gives a command's refusal, or None if it comes to the download."""
    monkeypatch.setattr(preflight, "check_apart", preflight.check)  # Another process would not see the cards.
    monkeypatch.setattr(services, "configure_process", Mock())
    monkeypatch.setattr(services, "unwind_on_signals", Mock())
    monkeypatch.setattr(selection, "uses_triton", lambda _: False)
    for module in ("triptych_common.models.hub", "triptych_cli.members"):
        monkeypatch.setattr(f"{module}.download_weights", Mock(side_effect=Fetched))

    def run_command(line):
        command, *options = shlex.split(line)
        arguments = main.parse([command, MODEL, "--port", "0", *options])
        with pytest.raises((StartupError, Fetched)) as caught:
            if command == "serve":
                members_of(flags.read_launch(arguments, lineup.faults).models)
            else:
                getattr(services, command)(arguments)
        return str(caught.value) or None

    return run_command


@pytest.mark.parametrize(
    "line",
    [
        *("serve", "serve --device cuda", "serve --device cpu --encoder-device cuda", "encoder", "llm --device cuda"),
        "llm -tp 2 --nnodes 2 --node-rank 1",
    ],
)
def test_a_v100_on_driver_535_with_pypis_torch(start, monkeypatch, line):
    pretend(monkeypatch, CU130, 535, [V100])
    assert "torch==2.13.0+cu126" in start(line)


@pytest.mark.parametrize("command", ["serve", "encoder", "llm"])
def test_the_cpu_needs_no_cuda(start, monkeypatch, command):
    pretend(monkeypatch, CU130, 535, [V100])
    monkeypatch.setattr(torch.cuda, "is_available", Mock(return_value=False))
    assert start(f"{command} --device cpu") is None and not torch.cuda.is_available.called


def test_every_ranks_card_is_checked(start, monkeypatch):
    pretend(monkeypatch, CU130, 580, [H100, V100])
    assert start("llm") is None
    assert start("llm -tp 2").startswith("cannot use Tesla V100")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA's own answer would decide")
def test_serve_says_it_in_one_line(hub, tmp_path):
    compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(compiler, input=NVML_SOURCE, text=True, check=True)
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    environment |= {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    result = run([*TRIPTYCH, "serve", MODEL, "--port", 0], env=environment)
    (said,) = result.stderr.splitlines()
    assert said.startswith("triptych: cannot use Tesla V100 (compute capability 7.0) on driver 535.183.01: torch ")
    assert result.returncode == 1 and not any(name.endswith(".safetensors") for name in hub.sent_bytes)
