"""`triptych doctor`."""

import contextlib
import io
import shlex
import shutil
import sys

import pytest

from support import decoders
from support.adapters import read_adapters, write_adapter
from support.broken_kernels import FaultyBackend
from support.families import every
from support.made_up_cards import CU130, V100, pretend
from support.plans import AWQ, QWEN2_7B, RELEASES, config_folder
from support.quantized import quantize
from triptych_cli import doctor, main
from triptych_cli.doctor import diagnosis
from triptych_cli.doctor.model_checks import ModelChecks
from triptych_common.errors import StartupError
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.settings import GIB, LlmSettings
from triptych_kernels import CannotLoad, Heads
from triptych_kernels.checks.attention import AttentionCheck
from triptych_kernels.checks.isolation import Workers
from triptych_llm.serving.capacity.planning.machine import Gpu, Machine
from triptych_llm.serving.capacity.planning.model import ModelOutline


def run_doctor(line=""):
    """What it prints, and the error with which it then exits."""
    error = None
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            doctor.run(main.parse(["doctor", *shlex.split(line)]))
        except StartupError as raised:
            error = str(raised)
    return output.getvalue(), error


def lines(report, start):
    return [" ".join(line.split()[1:]) for line in report.splitlines() if line.split()[0] == start]


def model_checks(folder, adapters=(), **settings):
    return ModelChecks(ModelOutline(Checkpoint("", folder), adapters), LlmSettings(**settings))


def with_real_weights(folder):
    checks = model_checks(folder)
    checks._weights = decoders.open_folder(folder)[2]
    checks._weights.check_all_read = lambda names: None  # A recorder reads only the first expert.
    return checks


@pytest.mark.slow
def test_a_sound_cpu_passes():
    report, error = run_doctor("--device cpu")
    assert error is None and lines(report, "backend")[0].startswith("cpu kernels in float32")
    assert any(line.startswith("fused loop") for line in lines(report, "ok")) and "no problems found" in report


@pytest.mark.slow
def test_wrong_and_crashing_kernels_are_reported_without_secrets_and_the_rest_still_run(tiny, monkeypatch, tmp_path):
    monkeypatch.setattr(diagnosis, "Backend", FaultyBackend)
    monkeypatch.setenv("HF_TOKEN", "hf_not_for_others")
    monkeypatch.setenv("HOME", str(tmp_path))
    report, error = run_doctor(f"{tiny('qwen3.5-text')} --device cpu")
    failed = lines(report, "FAILED")
    assert error == f"found {len(failed)} problems"
    assert any(line.startswith("RMS norm") and "where 0.0002 is allowed" in line for line in failed)
    assert any(line.startswith("head") and line.endswith("Segmentation fault") for line in failed)
    assert any(line.endswith("RuntimeError: no *** at https://***@proxy in ~/x") for line in failed)
    assert {line.split()[0] for line in failed} == {"RMS", "sigmoid", "head", "fused"}
    assert "  ok" in report.partition("Segmentation fault")[2] and "hf_not_for_others" not in report


@pytest.mark.slow
def test_a_model_is_checked_without_its_weights_and_with_its_flags(tiny, tmp_path):
    folder = shutil.copytree(tiny("whisper"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    report, error = run_doctor(f"{folder} --device cpu --kv-cache-dtype float16 --quantization int8 -tp 2")
    assert error is None and lines(report, "memory")[0].startswith("it fits")
    passed = lines(report, "ok")
    assert {line.split()[0] for line in passed} == {
        "attention",
        "cross-attention",
        "encoder",
        "layer",
        "linear",
        "sampling",
    }
    assert all("--quantization int8" in line for line in passed if line.startswith("linear"))
    assert len(lines(report, "rank")) == 2 and "with a KV cache of float16" in report


def test_a_card_that_torch_cannot_use_is_reported_with_the_build_to_install(monkeypatch):
    pretend(monkeypatch, CU130, 535, [V100])
    report, error = run_doctor()
    assert error == "found 1 problem" and lines(report, "driver") == ["535.1, for CUDA 12.2"]
    assert lines(report, "card") == ["Tesla V100, compute capability 7.0"]
    assert "cannot use Tesla V100" in report and "cu126" in report


def test_a_missing_compiler_and_a_torch_that_does_not_import_are_reported(monkeypatch):
    def check_cards(numbers):
        raise CannotLoad("Triton needs a C compiler")

    monkeypatch.setattr(diagnosis, "check_cards", check_cards)
    report, error = run_doctor()
    assert error and lines(report, "libraries") and lines(report, "FAILED") == ["Triton needs a C compiler"]
    monkeypatch.setitem(sys.modules, diagnosis.__name__, None)
    report, error = run_doctor()
    assert error and "ModuleNotFoundError" in lines(report, "FAILED")[0]


def test_a_model_that_does_not_fit_the_card_is_a_problem_and_its_kernels_are_still_checked(monkeypatch, tmp_path):
    checked = []
    monkeypatch.setattr(diagnosis, "check_cards", lambda numbers: None)
    monkeypatch.setattr(diagnosis, "this_machine", lambda with_cards: Machine([Gpu("V100", 16 * GIB, (7, 0))] * 2, GIB))
    monkeypatch.setattr(Workers, "call", lambda *_: "a backend")
    monkeypatch.setattr(diagnosis, "verify_apart", lambda _, checks: checked.extend(checks) or [])
    folder = config_folder(tmp_path, QWEN2_7B | {"num_hidden_layers": 2})
    report, error = run_doctor(f"{folder} --gpu-memory-utilization 0.25")
    assert error and "do not fit" in lines(report, "FAILED")[0] and checked

    checked.clear()
    report, error = run_doctor(f"{folder} -tp 2")
    assert error is None and lines(report, "memory")[0].startswith("it fits")
    attention = [(backend.device, check) for backend, check in checked if check.kernel == "attention"]
    assert attention == [(device, AttentionCheck(Heads(14, 2, 128))) for device in ("cuda:0", "cuda:1")]
    assert "fused loop" not in {check.kernel for _, check in checked}


@pytest.mark.parametrize("family", every(chats=None, quick=["llama"]))
def test_the_config_alone_names_the_kernels_that_the_weights_do(tiny, family):
    outlined, real = model_checks(tiny(family)), with_real_weights(tiny(family))
    assert outlined.of_rank(0, on_cpu=True) == real.of_rank(0, on_cpu=True)
    if outlined._model.family.tower:
        assert outlined.of_encoder() == real.of_encoder() != []


@pytest.mark.slow
@pytest.mark.parametrize("format", ["awq", "fp8-block", "nvfp4", "w4a16"])
def test_so_it_does_for_quantized_weights(tiny, tmp_path, format):
    folder = quantize(tiny("llama"), tmp_path, format).folder
    outlined, real = (list(map(str, each(folder).of_rank(0, False))) for each in (model_checks, with_real_weights))
    assert outlined == real and any("groups of" in each for each in real)


@pytest.mark.slow
def test_real_models_have_their_own_kernels(tmp_path):
    def described(config, **settings):
        checks = model_checks(config_folder(tmp_path, config), **settings).of_rank(0, on_cpu=False)
        return {f"{check.kernel} {check}" for check in checks}

    assert "attention 32 heads of 128, 16 KV, window of 1024, two-way images" in described(RELEASES["Gemma-3-27B"])
    assert "Gated DeltaNet 16 heads of 128 by 128, 16 key heads" in described(RELEASES["Qwen3.5-0.8B"])
    few_layers = RELEASES["Qwen3-30B-A3B"] | AWQ | {"num_hidden_layers": 1}
    experts = "experts 8 of 128, 2048 wide and 384 within, uint4 in groups of 128, swiglu"
    assert {experts, "linear 2048 to 128, bfloat16"} < described(few_layers, tensor_parallel_size=2)
    assert described(QWEN2_7B, enable_lora=True) - described(QWEN2_7B) == {
        f"adapters {shape}, rank 16" for shape in ("3584 to 4608", "3584 to 3584", "3584 to 37888", "18944 to 3584")
    }


@pytest.mark.slow
def test_given_adapters_are_checked_at_their_own_shapes(tiny_llama, tmp_path):
    adapters = read_adapters(tiny_llama, tuned=write_adapter(tiny_llama, tmp_path))
    checks = model_checks(tiny_llama, adapters).of_rank(0, on_cpu=True)
    assert {len(check.outputs) for check in checks if check.kernel == "adapters"} == {1, 2, 3}
    assert next(check for check in checks if check.kernel == "fused loop").adapted
