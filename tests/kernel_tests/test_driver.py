"""The verdict on a build of torch, for made-up cards and drivers."""

import sys
from unittest.mock import Mock

import pytest
import torch

from support.made_up_cards import B200, CPU_BUILD, CU126, CU130, H100, L4, T4, V100, Card, pretend
from triptych_kernels.driver import read_driver, why_unusable
from triptych_kernels.torch_builds import TorchBuild, published_builds

pynvml = pytest.importorskip("pynvml")


@pytest.mark.parametrize(
    ("build", "driver", "card"),
    [(CU126, 535, V100), (CU126, 535, H100), (CU126, 580, L4), (CU130, 580, T4), (CU130, 580, B200)],
)
def test_a_build_that_suits_card_and_driver_needs_no_nvml(monkeypatch, build, driver, card):
    pretend(monkeypatch, build, driver, [card])
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert why_unusable() is None


@pytest.mark.parametrize(
    ("build", "driver", "card", "fault", "tag"),
    [
        (CU130, 535, V100, "CUDA 13.0 has no code for that card and needs driver 580 or newer. Install torch", "cu126"),
        (CU130, 580, V100, "CUDA 13.0 has no code for that card. Install torch", "cu126"),
        (CU130, 535, H100, "CUDA 13.0 needs driver 580 or newer. Install torch", "cu126"),
        (CU126, 580, B200, "CUDA 12.6 has no code for that card. Install torch", "cu130"),
        (CU126, 570, B200, "CUDA 12.6 has no code for that card. Install driver 580 or newer, and torch", "cu130"),
        (CU130, 470, V100, "Install driver 525 or newer, and torch", "cu126"),
        (CPU_BUILD, 580, V100, "the CPU has no CUDA. Install torch", "cu126"),
        (CPU_BUILD, 580, H100, "the CPU has no CUDA. Install torch", "cu130"),
    ],
)
def test_the_build_to_install_is_named(monkeypatch, build, driver, card, fault, tag):
    pretend(monkeypatch, build, driver, [card])
    line = why_unusable()
    assert line.startswith(f"cannot use {card.name} ") and f"on driver {driver}.1: torch 2.13.0 for " in line
    assert fault in line and "`--device cpu`" in line and "\n" not in line
    assert f"-m pip install torch==2.13.0+{tag} --index-url https://" in line
    assert f"/{tag}` or `make run TORCH={tag}`" in line


@pytest.mark.parametrize(
    ("build", "driver", "cards", "remedy"),
    [
        (CU130, 570, [B200], "Install driver 580 or newer."),
        (CU126, 470, [V100], "Install driver 525 or newer."),
        (CU130, 470, [Card("Tesla K80", (3, 7))], "No published build"),
        (CU130, 580, [V100, B200], "choose among them with CUDA_VISIBLE_DEVICES"),
    ],
)
def test_where_no_other_build_would_help(monkeypatch, build, driver, cards, remedy):
    pretend(monkeypatch, build, driver, cards)
    line = why_unusable(range(len(cards)))
    assert remedy in line and "pip" not in line


def test_only_the_cards_asked_for_count_and_in_cudas_order(monkeypatch):
    pretend(monkeypatch, CU130, 580, [V100, H100], cuda_sees=[H100, V100])
    assert why_unusable([0]) is None and why_unusable([2]) is None
    assert "cannot use Tesla V100" in why_unusable([0, 1])


def test_forward_compatibility_lets_an_old_driver_pass(monkeypatch):
    pretend(monkeypatch, CU130, 535, [H100], cuda_sees=[H100])
    assert why_unusable() is None


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        ("", ""),
        ("-1", ""),
        ("NoDevFiles", ""),
        ("2, 0", "H100 V100"),
        ("1,7,0", "T4"),
        ("GPU-1a", "T4"),
        ("MIG-f", "H100"),
    ],
)
def test_hidden_cards_are_not_there(monkeypatch, visible, names):
    pretend(monkeypatch, CPU_BUILD, 535, [V100, T4, H100._replace(uses_mig=True)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [card.name.split()[1] for card in read_driver().cards] == names.split()
    assert (why_unusable() is None) == (not names)


def test_another_jobs_card_is_not_there(monkeypatch):
    pretend(monkeypatch, CPU_BUILD, 535, [V100._replace(is_allowed=False)])
    assert read_driver() == ("535.1", (12, 2), []) and why_unusable() is None


@pytest.mark.parametrize(("uses_mig", "hint"), [(False, "NVIDIA_DRIVER_CAPABILITIES"), (True, "create an instance")])
def test_torchs_reason_is_passed_on_if_cuda_does_not_start(monkeypatch, recwarn, uses_mig, hint):
    complaint = "Error 802: system not yet initialized (Triggered internally at CUDAFunctions.cpp:109.)"
    pretend(monkeypatch, CU130, 580, [H100._replace(uses_mig=uses_mig)], cuda_sees=[], complaint=complaint)
    line = why_unusable()
    assert "CUDA does not start (Error 802: system not yet initialized). " in line and hint in line and not recwarn


def test_a_card_that_torch_counts_but_cannot_open(monkeypatch):
    """With PYTORCH_NVML_BASED_CUDA_CHECK, torch calls CUDA available without having started it."""
    pretend(monkeypatch, CU130, 535, [H100], cuda_sees=[H100])
    monkeypatch.setattr(torch.cuda, "get_device_properties", Mock(side_effect=RuntimeError("The driver is too old")))
    assert "needs driver 580" in why_unusable()


@pytest.mark.parametrize("code", ["LIBRARY_NOT_FOUND", "DRIVER_NOT_LOADED", "LIB_RM_VERSION_MISMATCH"])
def test_of_drivers_that_do_not_answer_only_a_mismatched_one_is_a_fault(monkeypatch, code):
    pretend(monkeypatch, CU130, 580, [H100], cuda_sees=[])
    monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{code}"))))
    assert "reboot" in why_unusable() if "MISMATCH" in code else why_unusable() is None


@pytest.mark.parametrize(
    ("architecture", "runs_on"),
    [("sm_86", [86, 89]), ("sm_90a", [90]), ("sm_100f", [100, 103]), ("compute_90", [90, 100, 103, 120])],
)
def test_the_cards_that_run_machine_code_and_ptx(architecture, runs_on):
    build = TorchBuild("2.13.0", (13, 0), [architecture])
    assert [card for card in (80, 86, 89, 90, 100, 103, 120) if build.has_code_for(divmod(card, 10))] == runs_on


@pytest.mark.parametrize("processor", ["x86_64", "aarch64"])
def test_the_published_builds_are_those_in_torchs_own_table(monkeypatch, processor):
    if not (table := getattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", None)) or processor not in table["13.0"]:
        pytest.skip("this torch has no such table")
    monkeypatch.setattr("platform.machine", lambda: processor)
    for build in published_builds(""):
        assert set(build.architectures) == {f"sm_{each}" for each in table["{}.{}".format(*build.cuda)][processor]}
