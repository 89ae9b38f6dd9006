"""Which build of torch `make` installs. pip and nvidia-smi are scripts that only record or recite."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
V100 = "7.0, 535.183.01"
PIP = """
echo "$@" >> pip.log
case "$*" in
  list*) printf '%s\\n' numpy==2.0 nvidia-cudnn-cu13==9 torch==2.13.0 triton==3.7.1 tritonclient==2 ;;
  index*/typo | install*/unreachable) exit 1 ;;
esac
"""


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def make(tmp_path):
    """Runs `make run` where nvidia-smi prints `cards`, and gives what pip was told to install and uninstall."""
    for name in ("Makefile", "constraints.txt", "pyproject.toml"):
        shutil.copy2(ROOT / name, tmp_path)
    write_script(tmp_path / ".venv/bin/pip", PIP)
    write_script(tmp_path / ".venv/bin/triptych", "")

    def run(*variables, cards="No devices were found", succeeds=True):
        write_script(tmp_path / "bin/nvidia-smi", f"echo '{cards}'")
        log = tmp_path / "pip.log"
        log.write_text("")
        environment = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        result = subprocess.run(["make", "run", *variables], cwd=tmp_path, env=environment, capture_output=True)
        assert (result.returncode == 0) == succeeds, result.stderr
        lines = (line.replace(" -c constraints.txt", "") for line in log.read_text().splitlines())
        return [line for line in lines if line.startswith(("install", "uninstall"))]

    return run


@pytest.mark.parametrize(
    ("cards", "is_old"),
    [
        ("No devices were found", False),
        ("Failed to initialize NVML: Driver/library version mismatch", False),
        (V100, True),
        ("7.0, 580.65.06", True),
        ("7.5, 580.65.06", False),
        ("9.0, 535.183.01", True),
        ("9.0, 580.65.06\n7.0, 580.65.06", True),
        ("12.0, 570.86.10", False),  # CUDA 12.6 has no code for it, so it needs a new driver.
    ],
)
def test_a_new_environment_gets_the_build_for_its_cards(make, cards, is_old):
    *_, torch, package = make(cards=cards)
    assert torch.endswith("/cu126") if is_old else torch == "install torch"
    assert package == "install -e ."


def test_a_choice_is_kept_until_another_replaces_it(make):
    assert make("TORCH=cpu", cards=V100)[-2].endswith("/cpu")
    assert make(cards=V100) == make("TORCH=cpu") == []
    assert make("TORCH_INDEX_URL=http://mirror.test/cu126") == [
        "uninstall -y torch nvidia-cudnn-cu13==9 triton==3.7.1",
        "install torch --index-url http://mirror.test/cu126",
        "install -e .",
    ]
    assert make("TORCH_INDEX_URL=")[1:] == ["install torch", "install -e ."]


def test_without_a_choice_no_torch_is_removed(make):
    assert make() == ["install torch", "install -e ."]


def test_a_failed_change_leaves_no_environment_without_torch(make):
    make()
    assert make("TORCH=typo", succeeds=False) == make() == []
    make("TORCH=unreachable", succeeds=False)
    assert make() == ["install torch", "install -e ."]
