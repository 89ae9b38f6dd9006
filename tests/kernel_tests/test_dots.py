"""The matmuls and the attention of `--activations`, on this CPU's instruction and on the twins of the others."""

import logging
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

pytest.importorskip("numba")

from support.backends import TWIN
from support.dots import ARM, PRINT_AND_EXIT, assembly, emulated, tile_program
from triptych_kernels import CannotLoad, Heads, Run, rounding, select_kernels
from triptych_kernels.cpu import dot_choice, linear, target
from triptych_kernels.cpu.backend import CpuKernels
from triptych_kernels.cpu.dot_dense import FEWEST_TOKENS, RoundedAttention, plan_rounded
from triptych_kernels.cpu.dot_strips import pack_rounded
from triptych_kernels.cpu.dots import DOTS
from triptych_kernels.cpu.memory import Arena
from triptych_kernels.reference import ACTIVATIONS

FEATURES = ["avx512vnni", "avx512bw", "avxvnni", "avx2", "dotprod", "avx512bf16", "bf16"]
OWN = [feature for feature in FEATURES if target.has(feature)]
TWINS = [name for name in FEATURES if name not in OWN and (DOTS[name].lanes == 16) == (target.STRIP == 32)]


def dots(twins):
    return [
        *(pytest.param(DOTS[name], id=name, marks=[pytest.mark.slow] if name != OWN[0] else []) for name in OWN),
        *(pytest.param(emulated(name), id=f"twin-{name}", marks=pytest.mark.slow) for name in twins),
    ]


every_dot = pytest.mark.parametrize("dot", dots(TWINS))
# Attention takes seconds to compile for each. These have both types, both zero points, and the widest registers.
some_dots = pytest.mark.parametrize("dot", dots(name for name in TWINS if name in ("avx512vnni", *ARM)))


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(linear, "blas_is_faster", lambda *_: False)


def error(actual, expected):
    """That of the worst row, as a share of its norm."""
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


def assert_rounded_alike(actual, expected):
    """A number halfway between two codes may be rounded either way, so a few rows may differ a little."""
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 1e-5 and errors.max() < 5e-3


@every_dot
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 70, 330), (5, 1, 2), (17, 96, 66), (301, 600, 100)])
@pytest.mark.parametrize("activation", ["none", "swiglu"])
def test_a_layer_is_its_rounded_product(dot, rows, inputs, outputs, activation):
    weight, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(rows, inputs)
    term = torch.randn(rows, outputs)
    layer = CpuKernels(dot=dot).linear(weight, bias, activation)
    sums = rounding.rounded_product(x, weight, dot.rounding) + bias
    assert_rounded_alike(layer(x), ACTIVATIONS[activation](sums))
    expected = ACTIVATIONS[activation](sums + term)
    assert_rounded_alike(layer(x, torch.ones_like(expected), term), expected + 1)


@every_dot
def test_a_row_depends_neither_on_its_batch_nor_on_the_threads(dot):
    weight, x = torch.randn(300, 200), torch.randn(333, 200)
    layers = [linear.PackedLinear(weight, None, "none", Arena(), threads, dot=dot) for threads in (1, 2, 3, 7, 64)]
    alone = torch.cat([layers[0](row[None]) for row in x])
    assert all(torch.equal(layer(x[:rows]), alone[:rows]) for layer in layers for rows in (2, 50, 333))


@every_dot
def test_no_sum_overflows_where_inputs_are_the_weights_themselves(dot):
    """After the rotation, these rows have equal codes, one large pair, or one large code."""
    rotated = torch.cat([torch.ones(1, 32), torch.eye(32), torch.eye(16).repeat_interleave(2, 1), torch.randn(200, 32)])
    weight = torch.cat([rotated, -rotated]) @ rounding._rotation().T
    assert error(CpuKernels(dot=dot).linear(weight)(weight), weight @ weight.T) < 0.02


@every_dot
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, torch.tensor(-1).int().view(torch.float32)])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(dot, bad):
    layer, x = CpuKernels(dot=dot).linear(torch.randn(40, 70)), torch.randn(72, 70)
    x[70] = 0
    expected = layer(x)
    x.diagonal().fill_(bad)
    assert not layer(x)[:70].isfinite().any()
    assert torch.equal(layer(x)[70:], expected[70:]) and not expected[70].any()


@every_dot
def test_an_outlier_costs_only_its_group_and_rows_may_be_of_any_size(dot):
    weight, x = torch.randn(64, 1024), torch.randn(5, 1024)
    x[:, 5] = 30
    weight[:, 5] = 0
    x *= torch.logspace(-12, 12, 5)[:, None]
    assert error(CpuKernels(dot=dot).linear(weight)(x).double(), x.double() @ weight.double().T) < 0.02


@every_dot
def test_the_check_at_the_start_passes(dot):
    dot_choice.check(dot)


@pytest.mark.slow
def test_the_check_at_the_start_stops_an_instruction_that_is_wrong(monkeypatch):
    monkeypatch.setattr(target, "has", lambda feature: feature == "dotprod")
    monkeypatch.setitem(DOTS, "dotprod", DOTS["dotprod"]._replace(weight_zero=128))
    monkeypatch.setattr(linear, "dot_task_function", lambda _, compiled=linear.dot_task_function: compiled(twin))
    twin = emulated("dotprod")
    with pytest.raises(CannotLoad, match="--activations int8 gives wrong results with this CPU's sdot"):
        select_kernels("cpu", "auto", None, activations="int8")


@pytest.mark.parametrize(
    ("features", "name", "chosen"),
    [
        ("avx2 avx512bw avx512vnni avxvnni avx512bf16", "int8", "avx512vnni"),
        ("avx2 avx512bw avx512vnni avxvnni avx512bf16", "bfloat16", "avx512bf16"),
        ("avx2 avx512bw", "int8", "avx512bw"),
        ("avx2 avxvnni", "int8", "avxvnni"),
        ("neon dotprod bf16", "int8", "dotprod"),
        ("neon dotprod bf16", "bfloat16", "bf16"),
    ],
)
def test_the_fastest_instruction_is_chosen_and_a_slow_one_is_reported(monkeypatch, caplog, features, name, chosen):
    monkeypatch.setattr(target, "has", features.split().__contains__)
    for stubbed in ("check", "trial_layer", "blas_is_faster"):
        monkeypatch.setattr(dot_choice, stubbed, lambda *_: None)
    monkeypatch.setattr(dot_choice, "race", lambda *_: [1.0, 2.0])
    assert dot_choice.choose_dot(name) is DOTS[chosen]
    dot_choice.try_out.__wrapped__(DOTS[chosen])
    assert caplog.records[-1].levelno == logging.WARNING and "0.50 times the speed" in caplog.text


@pytest.mark.parametrize("name", ["int8", "bfloat16"])
def test_without_the_instruction_nothing_is_rounded_and_a_warning_says_so(monkeypatch, caplog, name):
    weight, x = torch.randn(8, 40), torch.randn(3, 40)
    expected = CpuKernels().linear(weight)(x)
    monkeypatch.setattr(target, "has", lambda feature: False)
    assert torch.equal(select_kernels("cpu", "auto", None, activations=name).linear(weight)(x), expected)
    assert f"--activations {name} has no effect: this CPU does not have" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["none", "swiglu"])
def test_large_matmuls_in_bfloat16_go_to_torch_where_it_wins(monkeypatch, activation):
    monkeypatch.setattr(linear, "blas_is_faster", lambda *_: True)
    monkeypatch.setattr(linear, "dot_task_function", lambda dot: 0)
    weight, bias, x = torch.randn(100, 40), torch.randn(100), torch.randn(linear.LARGE_ROWS, 40)
    expected = TWIN.linear(weight, bias, activation)(x)
    assert 1e-4 < error(CpuKernels(dot=DOTS["bf16"]).linear(weight, bias, activation)(x), expected) < 0.02


@pytest.mark.slow
@some_dots
@pytest.mark.parametrize(
    ("heads", "rotates"), [(Heads(2, 2, 64), False), (Heads(4, 2, 72), True), (Heads(1, 1, 128), False)]
)
def test_attention_is_near_the_exact_one(dot, heads, rotates):
    """Keys have a large mean, as a bias gives them."""
    runs = [Run(601, padding=7), Run(5), Run(300, padding=60), Run(256)]
    qkv = torch.randn(1162, heads.qkv_width)
    angles = torch.rand(1162, heads.dim // 2) * 6
    rotation = torch.hstack([angles.cos(), angles.sin()]) if rotates else None
    qkv[:, heads.query_width : -heads.kv * heads.dim] += 0 if rotates else 20
    expected = TWIN.plan_dense(runs, heads)(qkv, rotation)
    assert error(RoundedAttention(runs, heads, 2, dot)(qkv, rotation), expected) < 0.05


@pytest.mark.slow
@some_dots
def test_a_runs_attention_does_not_depend_on_the_others(dot):
    heads, lengths = Heads(2, 1, 64), [FEWEST_TOKENS, 9, 40, FEWEST_TOKENS + 1, FEWEST_TOKENS, FEWEST_TOKENS]
    parts = [torch.randn(length, heads.qkv_width) for length in lengths]
    parts[-2][3, heads.query_width] = parts[-1][300, -1] = torch.nan  # A key and a value.
    together = CpuKernels(dot=dot).plan_dense([*map(Run, lengths)], heads)(torch.cat(parts)).split(lengths)
    for part, own in zip(parts[:-2], together, strict=False):
        assert torch.equal(own, plan_rounded([Run(len(part))], heads, 1, dot)(part))
    errors = [
        error(own, TWIN.plan_dense([Run(len(own))], heads)(part)) for part, own in zip(parts, together, strict=True)
    ]
    assert errors[0] > 1e-4 > errors[1]
    assert together[-2].isnan().any(1).all() and together[-1].isnan().any(1).all()


@pytest.mark.slow
@pytest.mark.skipif(target.STRIP == 32, reason="the tests above have these shapes")
def test_twins_with_the_shapes_of_avx512():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "", __file__, "-k", "twin-avx512"]
    result = subprocess.run(command, env=os.environ | {"_TRIPTYCH_WIDE_TILES": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]


def compiled_tile(dot, rows):
    weight, x = torch.randn(2 * target.STRIP, 64), torch.randn(rows, 64)
    program = tile_program(dot, x, pack_rounded(weight, dot, False, Arena()))
    return assembly(program, dot), rounding.rounded_product(x, weight, dot.rounding)


@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES)
def test_a_tile_compiles_to_its_instruction_at_its_width(feature):
    dot = DOTS[feature]
    register = {4: r"v\d+\.4s", 8: "%ymm", 16: "%zmm"}[dot.lanes]
    code, _ = compiled_tile(dot, 1)
    assert len(re.findall(rf"\b{dot.mnemonic}\b.*{register}", code)) >= 8 * target.STRIP // dot.lanes


@pytest.mark.slow
@pytest.mark.parametrize("feature", ARM)
@pytest.mark.parametrize("rows", [1, target.TILE_ROWS])
def test_arms_own_code_gives_the_rounded_product_under_qemu(tmp_path, feature, rows):
    tools = ["aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64"]
    if not all(map(shutil.which, tools)):
        pytest.skip("it needs qemu-user and binutils-aarch64-linux-gnu")
    code, expected = compiled_tile(DOTS[feature], rows)
    (tmp_path / "tile.s").write_text(f"{PRINT_AND_EXIT}{code}")
    subprocess.run([tools[0], "-march=armv8.6-a", "tile.s", "-o", "tile.o"], cwd=tmp_path, check=True)
    subprocess.run([tools[1], "tile.o", "-o", "tile"], cwd=tmp_path, check=True)
    printed = subprocess.run([tools[2], "-cpu", "max", "tile"], cwd=tmp_path, check=True, capture_output=True).stdout
    assert_rounded_alike(torch.frombuffer(bytearray(printed), dtype=torch.float32).view(rows, -1), expected)
