"""What only the CPU backend promises."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.backends import TWIN, assert_close, make_kernels
from triptych_kernels import Heads, PagedBatch

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return make_kernels("cpu")


def test_a_tokens_matmul_does_not_depend_on_its_batch(kernels):
    layer, x = kernels.linear(torch.randn(100, 200).bfloat16(), None, "swiglu"), torch.randn(53, 200)
    alone = torch.cat([layer(row[None]) for row in x])
    kernels.share_cores(True)
    together = layer(x)
    kernels.share_cores(False)
    assert torch.equal(together, alone)
    for rows in range(2, 21):  # Each way of cutting a few rows into tiles.
        assert torch.equal(layer(x[:rows]), alone[:rows])


@pytest.mark.parametrize("window", [600, 300, 21])
def test_attention_does_not_depend_on_how_a_prompt_is_split(kernels, window):
    heads, qkv, rotation = Heads(3, 1, 32), torch.randn(600, 160), torch.rand(600, 32)

    def attend(cuts):
        cache, results = kernels.new_cache(38, heads), []
        for start, end in zip([0, *cuts], [*cuts, 600], strict=True):
            plan = kernels.plan(PagedBatch.build([(start, end - start, range(38))], 16).windowed(window), heads)
            results.append(plan.attend(plan.rotate_and_store(qkv[start:end], rotation[start:end], cache), cache))
        return torch.cat(results)

    assert torch.equal(attend([]), attend([7, 9, 250, 251, 257, 599]))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("activation", ["none", "gelu_tanh", "swiglu"])
def test_large_matmuls_go_to_blas_where_it_wins(kernels, monkeypatch, stored, activation):
    from triptych_kernels.cpu import linear, matmul

    monkeypatch.setattr(linear, "blas_is_faster", lambda *_: True)
    monkeypatch.delattr(matmul, "multiply")
    weight, bias, x = (torch.randn(100, 40) / 6).to(stored), torch.randn(100), torch.randn(linear.LARGE_ROWS, 40)
    layer, expected = kernels.linear(weight, bias, activation), TWIN.linear(weight, bias, activation)(x)
    assert_close(layer(x), expected, torch.float32)
    assert_close(layer(x, add_to=torch.ones_like(expected)), expected + 1, torch.float32)


def test_the_choice_of_blas_is_made_as_a_weight_loads(kernels, monkeypatch):
    from triptych_kernels.cpu import linear

    layer = kernels.linear(torch.ones(4, 8))
    monkeypatch.delattr(linear, "blas_is_faster")
    assert layer(torch.ones(linear.LARGE_ROWS, 8)).eq(8).all()


def test_an_activations_memory_is_used_again_only_when_its_last_view_is_gone(kernels):
    from triptych_kernels.cpu.memory import activations

    view = torch.from_numpy(activations(5000, 3000)[:9])[:2]
    address, other = view.data_ptr(), activations(5000, 3000)
    assert other.ctypes.data != address
    del view
    assert activations(5000, 3000).ctypes.data == address


def test_a_wrong_shape_is_refused_and_not_read(kernels):
    with pytest.raises(ValueError, match="inputs"):
        kernels.linear(torch.ones(4, 8))(torch.ones(1, 7))


@pytest.mark.slow
@pytest.mark.parametrize("variable", [{"_TRIPTYCH_WIDE_TILES": "1"}, AVX2, {"NUMBA_CPU_NAME": "generic"}], ids=str)
def test_twins_when_compiled_for_another_cpu(kernels, variable):
    """AVX-512's tile shapes, an AVX2 CPU, and one with only the architecture's baseline instructions."""
    host = torch.backends.cpu.get_cpu_capability()
    if (host != "AVX512") if variable is AVX2 else (host == "AVX512" and "_TRIPTYCH_WIDE_TILES" in variable):
        pytest.skip("that is this CPU, or one that it cannot stand in for")
    twins = Path(__file__).with_name("test_twins.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(twins), "-k", "cpu"]
    result = subprocess.run(command, env=os.environ | variable, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]


PRINT_FLOAT_TASK = """
import numpy as np
from triptych_kernels.cpu import matmul, target

matmul.native = lambda *signature: print(target.native(*signature)._library.get_asm_str()) or exit()
matmul.task_function(matmul.float_task, np.int16)
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="it compiles for this CPU's features")
@pytest.mark.parametrize("cpu", ["skylake-avx512", "znver4"])
def test_with_avx512_a_float_tile_stays_in_its_registers(tmp_path, cpu):
    variables = {"NUMBA_CPU_NAME": cpu, "NUMBA_CACHE_DIR": str(tmp_path)}  # Code from the disk has no assembly.
    code = subprocess.check_output([sys.executable, "-c", PRINT_FLOAT_TASK], env=os.environ | variables, text=True)
    tiles = dict(re.findall(r"^(weights_\w+):(.*?)^\.Lfunc_end", code, re.MULTILINE | re.DOTALL))
    assert "%zmm" in tiles["weights_int16_False_12_2"]
    assert not [name for name, body in tiles.items() if re.search(r"%zmm\d+, -?\d*\(%rsp\)", body)]
