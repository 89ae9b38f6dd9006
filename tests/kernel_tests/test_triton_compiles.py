"""Every Triton kernel compiles for the cards that run it, with the Triton that torch brings. It needs no GPU."""

import ast
import importlib.metadata
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PINS = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if line[:1].isalpha())
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())

# As `Requires-Dist` says in each release's CUDA wheels. The CPU wheel names none.
TRITON_OF_TORCH = {"2.13.0": "3.7.1"}
TENSOR_MEMORY_COLUMNS = 512


def kernels_in_source():
    """The @triton.jit functions of all packages, but for those that another of them calls."""
    functions = {}
    for package in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        for path in (ROOT / package).rglob("*.py"):
            if "triton" not in (source := path.read_text()):
                continue
            module = ".".join(path.relative_to((ROOT / package).parent).with_suffix("").parts)
            for node in ast.walk(ast.parse(source)):
                decorators = (ast.unparse(each).partition("(")[0] for each in getattr(node, "decorator_list", ()))
                if {"triton.jit", "jit"} & set(decorators):
                    functions[f"{module}.{node.name}"] = node
    calls = (node for function in functions.values() for node in ast.walk(function) if isinstance(node, ast.Call))
    called = {ast.unparse(call.func) for call in calls}
    return {name for name in functions if not any(name.endswith(f".{callee}") for callee in called)}


def test_triton_is_pinned_with_torch_and_only_for_make():
    assert PINS["triton"] == TRITON_OF_TORCH.get(PINS["torch"]), "pin the Triton that this torch's CUDA wheels require"
    assert not any(each.startswith("triton") for each in PROJECT["project"]["dependencies"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "shared_kib"),
    [("80", 99), ("90", 227), ("100 --once", 227), ("120 --once", 99)],
    ids=["ampere", "hopper", "blackwell", "consumer-blackwell"],
)
def test_triton_kernels_compile(options, shared_kib):
    """Consumer cards of Ampere and Ada, which have the least shared memory, get the code that sm_80 does."""
    pytest.importorskip("triton")
    if importlib.metadata.version("torch").partition("+")[0] == PINS["torch"]:
        assert importlib.metadata.version("triton") == PINS["triton"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # With the tests' support.
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), *options.split()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    built = [json.loads(line) for line in result.stdout.splitlines()]

    assert {each["kernel"] for each in built} == kernels_in_source(), "launch each in support/triton_launches.py"
    assert all(each["cubin_bytes"] for each in built)
    assert [each for each in built if each["shared_bytes"] > shared_kib * 1024] == []
    assert [each for each in built if each["tensor_memory_columns"] > TENSOR_MEMORY_COLUMNS] == []
    if "--once" not in options:
        for kernel in ("quantized.multiply", "quantized.widen"):
            encodings = {each["encoding"] for each in built if each["kernel"].endswith(kernel)}
            assert encodings == {"uint4", "uint8", "e2m1", "e4m3"}
