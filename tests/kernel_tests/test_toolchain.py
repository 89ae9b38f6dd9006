"""What a machine is told that cannot build Triton's launcher. Triton really tries, against a stub of libcuda."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.made_up_cards import CU126, H100, V100, pretend
from triptych_kernels import CannotLoad
from triptych_kernels.selection import check_cards

nvidia = pytest.importorskip("triton.backends.nvidia.driver")

pytestmark = pytest.mark.slow

PYTHON = "python{}.{}".format(*sys.version_info)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """An H100 and an empty cache. It gives the folder of a libcuda that has no functions."""
    pretend(monkeypatch, CU126, 535, [H100])
    write_libcuda(tmp_path, [])
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path
    nvidia.libcuda_dirs.cache_clear()
    nvidia.library_dirs.cache_clear()


def write_libcuda(folder, functions):
    source = "".join(f"int {name}(void) {{ return 0; }}\n" for name in functions)
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)


def hide_python_headers(monkeypatch, folder):
    paths = sysconfig.get_paths() | {"include": str(folder)}
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: paths)


def test_no_compiler(machine, monkeypatch):
    monkeypatch.setenv("PATH", str(machine))
    with pytest.raises(CannotLoad, match=r"needs a C compiler to run .* `apt install gcc libc6-dev`"):
        check_cards([0])
    hide_python_headers(monkeypatch, machine)
    with pytest.raises(
        CannotLoad, match=f"`apt install gcc libc6-dev {PYTHON}-dev` or `dnf install gcc {PYTHON}-devel`"
    ):
        check_cards([0])


def test_no_python_headers(machine, monkeypatch):
    hide_python_headers(monkeypatch, machine)
    with pytest.raises(CannotLoad, match=f"needs {machine}/Python.h to run .* `apt install {PYTHON}-dev`"):
        check_cards([0])


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-cc", "CC is 'no-such-cc'"), ("false", "libc6-dev")])
def test_a_compiler_that_does_not_work(machine, monkeypatch, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(CannotLoad, match=cause):
        check_cards([0])


def test_no_libcuda(machine, monkeypatch):
    monkeypatch.delenv("TRITON_LIBCUDA_PATH")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.setattr(subprocess, "check_output", lambda _: b"")  # Of ldconfig.
    with pytest.raises(CannotLoad, match="TRITON_LIBCUDA_PATH"):
        check_cards([0])


def test_a_card_before_ampere_needs_no_compiler(machine, monkeypatch):
    monkeypatch.setenv("PATH", str(machine))
    pretend(monkeypatch, CU126, 535, [V100, H100])
    check_cards([0])
    with pytest.raises(CannotLoad, match="C compiler"):
        check_cards([0, 1])


def test_a_launcher_that_does_not_load(machine, monkeypatch):
    compiler = machine / "cc"
    compiler.write_text('#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\necho > "$2"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    with pytest.raises(CannotLoad, match=r"cannot load the launcher .* noexec"):
        check_cards([0])


def test_a_whole_toolchain_passes(machine, monkeypatch):
    """In a process of its own, which may keep the stub loaded."""
    names = set(re.findall(r"CUDAAPI (cu\w+?)(?:_v\d)?\(", Path(nvidia.include_dirs[0], "cuda.h").read_text()))
    write_libcuda(machine, [name + suffix for name in names for suffix in ("", "_v2")])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(machine))
    script = "from triptych_kernels.cuda.toolchain import check_toolchain; check_toolchain()"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert list(machine.glob("cache/*/cuda_utils*.so"))
